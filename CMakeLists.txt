cmake_minimum_required(VERSION 3.25)
project(checked_nccl VERSION 0.1.0 LANGUAGES C CXX)

option(CHECKED_NCCL_TORCH "Build the c10d backend and its Python module" ON)
option(CHECKED_NCCL_TESTS "Build the tests of the torch-free layers" OFF)
option(CHECKED_NCCL_FUZZ "Build the libFuzzer target (needs Clang)" OFF)
option(CHECKED_NCCL_WERROR "Treat warnings as errors" OFF)
set(CHECKED_NCCL_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "checked_nccl runs on Linux only, as NCCL does.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CHECKED_NCCL_WERROR)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized) # False in GCC 12's own headers.
  if(CHECKED_NCCL_SANITIZE STREQUAL "thread")
    add_compile_options(-Wno-tsan) # Asio has fences, which nothing of ours relies on.
  endif()
endif()
if(CHECKED_NCCL_SANITIZE)
  add_compile_options(-fsanitize=${CHECKED_NCCL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CHECKED_NCCL_SANITIZE})
endif()
if(CHECKED_NCCL_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
if(CHECKED_NCCL_TORCH)
  include(third_party/torch.cmake)
endif()
include(third_party/headers.cmake)

function(add_layer name)
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(checked_nccl_${name} STATIC ${sources})
  target_include_directories(checked_nccl_${name} PUBLIC src)
  target_link_libraries(checked_nccl_${name} PUBLIC ${ARGN})
endfunction()

add_layer(core third_party_headers)
add_layer(transport checked_nccl_core Threads::Threads)
add_layer(runtime checked_nccl_transport)

if(CHECKED_NCCL_TORCH)
  add_layer(c10d checked_nccl_runtime third_party_torch)
  # Parsing torch's headers takes most of the time, so this does it twice and not once a file.
  set_target_properties(checked_nccl_c10d PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)

  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  file(GLOB sources CONFIGURE_DEPENDS src/python/*.cpp src/python/*.c)
  Python_add_library(_C MODULE WITH_SOABI ${sources})
  target_link_libraries(_C PRIVATE checked_nccl_c10d third_party_torch_python)
  # `import torch` has loaded its libraries by the time that this module is, wherever they are.
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

  file(WRITE ${CMAKE_BINARY_DIR}/built_for.txt "${TORCH_VERSION}\n")
  install(TARGETS _C DESTINATION checked_nccl)
  install(FILES ${CMAKE_BINARY_DIR}/built_for.txt DESTINATION checked_nccl)
endif()

if(CHECKED_NCCL_TESTS OR CHECKED_NCCL_FUZZ)
  enable_testing()
  add_subdirectory(test/cpp)
endif()
