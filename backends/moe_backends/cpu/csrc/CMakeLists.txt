# The kernels, without Python: the library `moe_kernels`.
include(CheckCXXCompilerFlag)

set(MOE_ONLY_PATHS "" CACHE STRING "Build only these paths beside the portable one; empty for all")
option(MOE_THIS_CPU_ONLY "On x86, build only the paths that this CPU would take" OFF)

add_library(moe_kernels STATIC
            backward.cpp block.cpp dense.cpp grouped.cpp layer.cpp paths.cpp route.cpp)
target_include_directories(moe_kernels PUBLIC . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # With other compilers, the runtime's few symbols are found in torch when the module loads.
  target_link_libraries(moe_kernels PUBLIC gomp)
  # A task's frames are larger than a stack's guard page.
  add_compile_options(-fstack-clash-protection)
  target_compile_options(moe_kernels PRIVATE -fstack-clash-protection)
endif()

# Compiles kernels.cpp for one instruction set, if the compiler knows it.
function(add_path name)
  cmake_parse_arguments(ARG "" "" "DEFINES;FLAGS" ${ARGN})
  if(ARG_FLAGS)
    list(GET ARG_FLAGS -1 newest_flag)
    check_cxx_compiler_flag(${newest_flag} MOE_COMPILER_HAS_${name})
    if(NOT MOE_COMPILER_HAS_${name} OR (MOE_ONLY_PATHS AND NOT name IN_LIST MOE_ONLY_PATHS))
      return()
    endif()
  endif()
  add_library(moe_${name} OBJECT kernels.cpp)
  target_compile_definitions(moe_${name} PRIVATE MOE_PATH=${name} ${ARG_DEFINES})
  # Fused operations are written out: if the compiler chose them, bits could differ between tiles.
  target_compile_options(moe_${name} PRIVATE -ffp-contract=off -falign-loops=32 ${ARG_FLAGS})
  target_sources(moe_kernels PRIVATE $<TARGET_OBJECTS:moe_${name}>)
  set(built "${built} MOE_BUILT(${name})" PARENT_SCOPE)
endfunction()

add_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  # Here it serves only CPUs without AVX2, and optimizing it fully takes half of the build.
  target_compile_options(moe_portable PRIVATE $<$<CONFIG:Release>:-O1>)
  if(MOE_THIS_CPU_ONLY)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
                    OUTPUT_VARIABLE macros)
    if(macros MATCHES __AMX_BF16__)
      set(MOE_ONLY_PATHS avx512 avx512_vnni avx512_bf16 amx)
    elseif(macros MATCHES __AVX512BW__)
      set(MOE_ONLY_PATHS avx512 avx512_vnni avx512_bf16)
    else()
      set(MOE_ONLY_PATHS avx2 avx2_vnni)
    endif()
    if(macros MATCHES __AVX2__)
      target_compile_options(moe_portable PRIVATE -O0)
    endif()
  endif()
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512dq -mavx512bw)
  add_path(avx2 DEFINES MOE_AVX2 FLAGS ${avx2})
  add_path(avx2_vnni DEFINES MOE_AVX2 MOE_INT8_DOT FLAGS ${avx2} -mavxvnni)
  add_path(avx512 DEFINES MOE_AVX512 FLAGS ${avx512})
  add_path(avx512_vnni DEFINES MOE_AVX512 MOE_INT8_DOT FLAGS ${avx512} -mavx512vnni)
  add_path(avx512_bf16 DEFINES MOE_AVX512 MOE_BF16_DOT FLAGS ${avx512} -mavx512bf16)
  add_path(amx DEFINES MOE_AVX512 MOE_INT8_DOT MOE_AMX
           FLAGS ${avx512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_path(neon_dot DEFINES MOE_INT8_DOT FLAGS -march=armv8.2-a+dotprod)
  add_path(neon_bf16 DEFINES MOE_BF16_DOT FLAGS -march=armv8.2-a+bf16)
  add_path(neon_i8mm DEFINES MOE_INT8_DOT MOE_I8MM FLAGS -march=armv8.2-a+dotprod+i8mm)
endif()

file(CONFIGURE OUTPUT built_paths.h CONTENT "#define MOE_BUILT_PATHS${built}\n")
