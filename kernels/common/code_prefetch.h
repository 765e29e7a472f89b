// Brings a kernel's code into L2. In a model it has left the caches since the layer before, and
// each jump to a new part of it would wait for memory: some ten times before the first product.
//
// CUDA has no way to ask where code lies, but the driver leaves that in the constant bank, before
// the parameters. This is no documented interface, so the address is only ever prefetched, which
// cannot fault, and only on Hopper, under drivers that are known to leave it there.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "src/base/gpu.h"

namespace attn {

// Whether kernels may call own_code.
inline bool knows_code_address() {
#ifdef __HIPCC__
  return false;
#else
  static const bool kKnown = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version == 13000;
  }();
  return kKnown;
#endif
}

// `first_parameter` is the kernel's, and __grid_constant__.
ATTN_DEVICE const char* own_code([[maybe_unused]] const void* first_parameter) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
  constexpr int kWordsBefore = 31;
  return static_cast<const char* const*>(first_parameter)[-kWordsBefore];
#else
  return nullptr;
#endif
}

// A thread's number in its grid, with neighbours in different blocks.
ATTN_DEVICE int spread_thread() {
  return static_cast<int>(
      ((threadIdx.x * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
}

// All threads of a grid call it. `code` may be null. The default covers most kernels.
ATTN_DEVICE void prefetch_code(const char* code, int bytes = 160 << 10) {
  const int thread = spread_thread();
  constexpr int kLine = 128;
  // The next page may not be mapped, and a prefetch is slow to find that out.
  constexpr int kPage = 2 << 20;
  const auto room = kPage - static_cast<int>(reinterpret_cast<uintptr_t>(code) % kPage);
  prefetch_line(code + thread * kLine, code != nullptr && thread * kLine < lesser(bytes, room));
}

}  // namespace attn
