attn_host_sources(attn_cpu attend.cpp cores.cpp finish.cpp instruction_set.cpp kernels.cpp
                  recur/recur.cpp select.cpp thread_pool.cpp)

# Compiles the tile arithmetic for one instruction set.
function(attn_tile_math name table)
  attn_host_sources(attn_cpu_${name} simd/tile_math.cpp)
  target_compile_definitions(attn_cpu_${name} PRIVATE ATTN_SIMD=${name} ATTN_SIMD_MATH=${table})
endfunction()

# The same through Highway, whose target must turn out to be one of `targets`. Static dispatch needs
# only its headers.
function(attn_highway_tile_math name table targets)
  attn_tile_math(${name} ${table})
  target_include_directories(attn_cpu_${name} SYSTEM PRIVATE ${ATTN_HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(attn_cpu_${name} PRIVATE "ATTN_SIMD_TARGETS=(${targets})"
                             HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES HWY_IS_DEBUG_BUILD=0)
  target_compile_options(attn_cpu_${name} PRIVATE ${ARGN})
endfunction()

attn_tile_math(plain kPlainMath)

option(ATTN_HIGHWAY "Use Highway's headers, if found, for AVX2, AVX-512 and NEON" ON)
if(ATTN_HIGHWAY)
  find_path(ATTN_HIGHWAY_INCLUDE_DIR hwy/highway.h)
endif()

if(NOT ATTN_HIGHWAY OR NOT ATTN_HIGHWAY_INCLUDE_DIR)
  message(STATUS "libattn: no Highway, so the CPU backend is several times slower")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  attn_highway_tile_math(avx2 kAvx2Math HWY_AVX2 -march=x86-64-v3 -mtune=generic -mno-avx512f)
  attn_highway_tile_math(avx512 kAvx512Math "HWY_AVX2-1" -march=x86-64-v4 -mtune=generic)
  target_compile_definitions(attn_cpu PRIVATE ATTN_WITH_AVX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  attn_highway_tile_math(neon kNeonMath "HWY_NEON|HWY_NEON_WITHOUT_AES" -march=armv8-a)
  target_compile_definitions(attn_cpu PRIVATE ATTN_WITH_NEON)
endif()
