# The reduced build. It compiles copies of the lowerings whose tables have only the rows that
# ONWARD_OPERATORS names, and the linker then drops all that only the other rows led to.
string(REGEX MATCHALL "[^,; \n]+" wanted "${ONWARD_OPERATORS}")
set(unknown ${wanted})

get_target_property(sources onward_objects SOURCES)
set(lowerings ${sources})
list(FILTER lowerings INCLUDE REGEX "/core/onnx/lower/")
foreach(source ${lowerings})
  file(READ ${source} text)
  string(REGEX MATCHALL "ow_operator [a-z_]+\\[\\] = {[^;]*" tables "${text}")
  string(REGEX MATCHALL "{\"[^{}]*}," rows "${tables}")
  get_filename_component(family ${source} NAME_WE)
  string(TOUPPER OW_WITHOUT_${family} without)
  list(APPEND families_left_out ${without})
  foreach(row ${rows})
    string(REGEX MATCH "[A-Za-z0-9_.]+" name "${row}")
    list(REMOVE_ITEM unknown ${name})
    if(name IN_LIST wanted)
      list(REMOVE_ITEM families_left_out ${without})
    else()
      string(REPLACE "${row}" "" text "${text}")
    endif()
  endforeach()
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  set(copy ${PROJECT_BINARY_DIR}/reduced/${path})
  file(WRITE ${copy}.new "${text}")
  configure_file(${copy}.new ${copy} COPYONLY) # Leaves one that is the same untouched.
  set_property(SOURCE ${copy} PROPERTY COMPILE_OPTIONS -Wno-unused)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  list(REMOVE_ITEM sources ${source})
  list(APPEND sources ${copy})
endforeach()
set_property(TARGET onward_objects PROPERTY SOURCES ${sources})
if(unknown)
  message(WARNING "ONWARD_OPERATORS names operators that Onward does not have: ${unknown}")
endif()

# The table of kernels leaves out those that only one file of lowerings leads to.
set_property(SOURCE ${PROJECT_SOURCE_DIR}/core/cpu/kernels/kernels.c DIRECTORY core/cpu
             PROPERTY COMPILE_DEFINITIONS ${families_left_out})

# The kernels are not among these objects, and keep their speed.
target_compile_definitions(onward_objects PRIVATE OW_REDUCED)
target_compile_options(onward_objects PRIVATE -Os -ffunction-sections -fdata-sections
                       -fno-asynchronous-unwind-tables -fno-unwind-tables)
target_link_options(onward_shared PRIVATE LINKER:--gc-sections)
target_link_options(onward_static INTERFACE LINKER:--gc-sections)
