cmake_minimum_required(VERSION 3.25)
project(checked_nccl_example CXX)

find_package(checked_nccl 0.1 REQUIRED)

add_executable(mismatch mismatch.cpp)
target_link_libraries(mismatch PRIVATE checked_nccl::checked_nccl)
target_compile_options(mismatch PRIVATE -g1) # Gives the report its lines.

if(TARGET checked_nccl::nccl)
  add_executable(on_gpu on_gpu.cpp)
  target_link_libraries(on_gpu PRIVATE checked_nccl::nccl)
endif()
