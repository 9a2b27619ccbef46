cmake_minimum_required(VERSION 3.18...3.30)
project(moe_core LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(backends/moe_backends/cpu/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels backends/moe_backends/cpu/csrc/module.cpp)
target_link_libraries(_kernels PRIVATE moe_kernels)
if(APPLE)
  target_link_options(_kernels PRIVATE "LINKER:-undefined,dynamic_lookup")
endif()
install(TARGETS _kernels LIBRARY DESTINATION moe_backends/cpu)

# The shared-memory strategy needs Linux's futexes and files without names.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(comm moe_core/comm/csrc)
  nanobind_add_module(_channel NOMINSIZE ${comm}/module.cpp ${comm}/channel.cpp ${comm}/rows.cpp)
  # Sums then have the same bits as torch's.
  target_compile_options(_channel PRIVATE -ffp-contract=off)
  install(TARGETS _channel LIBRARY DESTINATION moe_core/comm)
endif()
