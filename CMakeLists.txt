cmake_minimum_required(VERSION 3.18)

file(STRINGS include/onward/onward.h version_line REGEX "define OW_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(onward VERSION ${version} LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
option(ONWARD_TESTS "Build the tests" ON)
option(ONWARD_SANITIZE "Build with ASan and UBSan" OFF)

include(cmake/options.cmake)
include(cmake/library.cmake)

foreach(folder core/cpu core/cuda cli examples bench)
  add_subdirectory(${folder})
endforeach()
if(ONWARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
