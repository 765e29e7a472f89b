# Every libattn.so can load the HIP module. ATTN_HIP builds the module itself.
option(ATTN_HIP "Build libattn_hip.so, for AMD GPUs" OFF)
set(ATTN_HIP_ARCHITECTURES "gfx90a;gfx942" CACHE STRING "gfx90a, gfx942, or both")

attn_host_sources(attn_backend_hip backend.cpp ../../base/hip/loader.cpp)

# attn_hip_module(<target> <language> <architectures> <file>...)
# Makes a module of the host code, the kernels that CUDA shares, and the given attention instances.
function(attn_hip_module target language architectures)
  set(sources src/backends/hip/module.cpp kernels/cache/cache.cu kernels/merge/merge.cu
              kernels/portable/launch.cpp kernels/schedule/finish.cu kernels/schedule/schedule.cu
              kernels/portable/recur/recur.cu kernels/portable/recur/schedule.cu
              kernels/portable/recur/chunks/launch.cpp
              kernels/portable/select/keep_best.cu kernels/portable/select/score.cu ${ARGN})
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
  add_library(${target} SHARED ${sources})
  list(JOIN architectures "," built)
  target_compile_definitions(${target} PRIVATE "ATTN_HIP_BUILT=\"${built}\"")
  # nvcc includes its runtime's header in every file, and the shared sources count on that.
  target_compile_options(${target} PRIVATE "SHELL:-include hip/hip_runtime.h")
  target_link_options(${target} PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL
                      LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME attn_hip)
endfunction()

if(NOT ATTN_HIP)
  return()
endif()

string(REGEX REPLACE "[, ]+" ";" CMAKE_HIP_ARCHITECTURES "${ATTN_HIP_ARCHITECTURES}")
if(NOT CMAKE_HIP_ARCHITECTURES MATCHES "^((gfx90a|gfx942);?)+$")
  message(FATAL_ERROR "ATTN_HIP_ARCHITECTURES is '${ATTN_HIP_ARCHITECTURES}', but must be gfx90a, "
                      "gfx942, or both.")
endif()
enable_language(HIP)
attn_hip_module(attn_hip HIP "${CMAKE_HIP_ARCHITECTURES}" kernels/portable/bf16.cu
                kernels/portable/f16.cu kernels/portable/recur/chunks/instances.cu)
# Hoisting constants out of the kernel's loop over items would spill scalar registers.
target_compile_options(attn_hip PRIVATE "SHELL:-mllvm -disable-machine-licm")
# A lambda that is not inlined would put the schedule's parameters on a stack.
target_compile_options(attn_hip PRIVATE "SHELL:-mllvm -inline-threshold=10000")
set_target_properties(attn_hip PROPERTIES HIP_STANDARD 20 HIP_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS attn_hip)
