# A check of the kernels that needs no Python, so that it can be sanitized, emulated or run in qemu.
cmake_minimum_required(VERSION 3.18...3.30)
project(moe_check LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

option(MOE_EMULATE "Run the AVX-512, VNNI and AMX paths on an AVX2 CPU, through emulation.h" OFF)

add_subdirectory(../../../backends/moe_backends/cpu/csrc kernels)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE moe_kernels)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_link_libraries(check PRIVATE -fopenmp)
endif()

if(MOE_EMULATE)
  foreach(target kernels avx2_vnni avx512 avx512_vnni avx512_bf16 amx)
    target_compile_options(moe_${target} PRIVATE -mavx2 -mfma -mf16c -mno-avx512f -mno-avxvnni
                           -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/emulation.h)
  endforeach()
endif()
