# The library for C++ programs, and its CMake package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(add_public_library target exported_name)
  add_library(${target} SHARED ${ARGN})
  add_library(checked_nccl::${exported_name} ALIAS ${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${exported_name}
                                             INSTALL_RPATH "$ORIGIN;${torch_libraries}")
  if(NOT SKBUILD)
    install(TARGETS ${target} EXPORT checked_nccl)
  endif()
endfunction()

add_public_library(checked_nccl checked_nccl api.cpp sites.cpp)
target_link_libraries(checked_nccl PRIVATE checked_nccl_c10d)
# A program must use the very torch that this was built for, so the package names that one.
get_target_property(torch_files third_party_torch INTERFACE_LINK_LIBRARIES)
target_link_libraries(checked_nccl INTERFACE ${torch_files})
target_include_directories(checked_nccl SYSTEM INTERFACE "$<BUILD_INTERFACE:${torch_includes}>")
target_compile_definitions(checked_nccl INTERFACE USE_DISTRIBUTED _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_compile_features(checked_nccl PUBLIC cxx_std_20)

include(${PROJECT_SOURCE_DIR}/third_party/backtrace.cmake)
target_link_libraries(checked_nccl PRIVATE third_party_backtrace)

if(CHECKED_NCCL_CUDA)
  include(${PROJECT_SOURCE_DIR}/third_party/cuda.cmake)
  add_public_library(checked_nccl_nccl nccl nccl.cpp)
  target_link_libraries(checked_nccl_nccl PUBLIC checked_nccl PRIVATE third_party_torch_cuda)
  target_include_directories(checked_nccl_nccl PRIVATE ${PROJECT_SOURCE_DIR}/src
                                                       ${CMAKE_BINARY_DIR}/generated)
  target_link_options(checked_nccl_nccl PRIVATE LINKER:--no-undefined)
endif()

if(NOT SKBUILD)
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/checked_nccl)
  write_basic_package_version_file(checked_nccl-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(EXPORT checked_nccl NAMESPACE checked_nccl:: DESTINATION ${package}
          FILE checked_nccl-targets.cmake)
  # CMake exports no include folder that lies in the source tree, as the torch in .venv does.
  file(CONFIGURE OUTPUT checked_nccl-config.cmake @ONLY CONTENT [[
include("${CMAKE_CURRENT_LIST_DIR}/checked_nccl-targets.cmake")
set_property(TARGET checked_nccl::checked_nccl APPEND
             PROPERTY INTERFACE_INCLUDE_DIRECTORIES "@torch_includes@")
]])
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/checked_nccl-config.cmake
                ${CMAKE_CURRENT_BINARY_DIR}/checked_nccl-config-version.cmake DESTINATION ${package})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endif()
