set(helpers ${PROJECT_SOURCE_DIR}/test/cpp)
include_directories(${helpers})

add_executable(scale scale.cpp ${helpers}/simulation/simulator.cpp)
add_executable(detection detection.cpp)
target_link_libraries(scale PRIVATE checked_nccl_runtime)
target_link_libraries(detection PRIVATE checked_nccl_core)

if(CHECKED_NCCL_TORCH)
  find_package(benchmark REQUIRED)
  add_executable(fast_path fast_path.cpp ${helpers}/torch/allocations.cpp)
  target_link_libraries(fast_path PRIVATE checked_nccl_c10d benchmark::benchmark_main)
endif()
