# Writes OUTPUT, a C file that defines NAME_paths, NAME_texts and NAME_count for the files in PATHS,
# which are parted by commas.
string(REPLACE "," ";" paths "${PATHS}")
list(LENGTH paths count)
foreach(path ${paths})
  string(MAKE_C_IDENTIFIER ${path} array)
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  string(APPEND arrays "static const char ${array}[] = {${bytes}0};\n")
  string(APPEND names "\"${path}\", ")
  string(APPEND texts "${array}, ")
endforeach()
file(WRITE ${OUTPUT} "${arrays}
const char *const ${NAME}_paths[] = {${names}};
const char *const ${NAME}_texts[] = {${texts}};
const int ${NAME}_count = ${count};
")
