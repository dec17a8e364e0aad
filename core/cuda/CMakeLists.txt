target_sources(onward_objects PRIVATE absent.c)
