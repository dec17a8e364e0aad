# Libraries that play NVIDIA's, under the same file names. They are never installed.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${stand_ins})
set(CMAKE_C_VISIBILITY_PRESET default)
# The sanitizers cannot follow a fiber. The stand-ins have traps of their own.
add_compile_options(-O3 -fno-sanitize=all)
add_link_options(-fno-sanitize=all)
# LeakSanitizer can crash on the thread-local storage that a library gets when it is opened late.
add_compile_options(-ftls-model=initial-exec)
link_libraries(onward_internal onward_cuda_headers m)

add_library(stand_in_driver SHARED device.c fiber.c grid.c memory.c streams.c warp.c
            ${PROJECT_SOURCE_DIR}/core/base/dtype.c)
target_link_libraries(stand_in_driver PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(stand_in_driver PRIVATE LINKER:-Bsymbolic)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

onward_embed(twin_source tests/cuda/stand_ins/primitives.cuh tests/cuda/stand_ins/machine.h)
add_library(stand_in_nvrtc SHARED nvrtc.c)
target_link_libraries(stand_in_nvrtc PRIVATE stand_in_driver twin_source PkgConfig::ONWARD_LIBRARIES)
target_compile_definitions(stand_in_nvrtc PRIVATE HOST_COMPILER="${CMAKE_C_COMPILER}")
set_target_properties(stand_in_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)

add_library(stand_in_cublas SHARED cublas.c product.c)
target_link_libraries(stand_in_cublas PRIVATE stand_in_driver)
set_target_properties(stand_in_cublas PROPERTIES OUTPUT_NAME cublasLt SOVERSION 13)

if(ONWARD_NCCL_HEADERS)
  add_library(stand_in_nccl SHARED nccl.c)
  target_include_directories(stand_in_nccl SYSTEM PRIVATE ${ONWARD_NCCL_HEADERS})
  target_link_libraries(stand_in_nccl PRIVATE stand_in_driver)
  set_target_properties(stand_in_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
endif()
