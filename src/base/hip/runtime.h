// What kernel launchers need from HIP, in the form of src/base/cuda/runtime.h.
#pragma once

#include <hip/hip_runtime.h>

#include <tuple>

#include "src/base/error.h"

namespace attn::hip {

inline void check(hipError_t result, const char* what) {
  if (result == hipSuccess) return;
  fail(ATTN_ERROR_DEVICE, what, " failed: ", hipGetErrorString(result));
}

// Loads a kernel now rather than at its first launch, which may be captured. Any kernel may use all
// of the shared memory.
template <class... Params>
void load(void (*kernel)(Params...), size_t /*smem_bytes*/ = 0) {
  hipFuncAttributes attributes{};
  check(hipFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading a kernel");
}

template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t smem_bytes, void* stream,
            const std::type_identity_t<Params>&... args) {
  // The runtime is shared with the caller, whose last error is not this launch's.
  std::ignore = hipGetLastError();
  hipLaunchKernelGGL(kernel, grid, block, smem_bytes, static_cast<hipStream_t>(stream), args...);
  check(hipGetLastError(), "launching a kernel");
}

// HIP has no dependent launch.
template <class... Args>
void launch_dependent(const Args&... args) {
  launch(args...);
}

// Nor has it clusters.
inline bool has_clusters() { return false; }

template <class... Args>
void launch_in_pairs(const Args&... args) {
  launch(args...);
}

template <class... Args>
void launch_in_clusters(const Args&... args) {
  launch(args...);
}

}  // namespace attn::hip
