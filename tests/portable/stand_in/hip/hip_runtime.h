// As much of HIP as the module uses, for a C++ compiler. Kernels run on the CPU, in fibers.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __HIPCC__ 1
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local  // Unlike static, it may follow extern.
// NOLINTEND(bugprone-reserved-identifier)

#include <utility>

#include "kernels/common/hd.h"
#include "tests/portable/fibers.h"
#include "tests/portable/stand_in/runtime.h"

#define threadIdx (attn::emulation::current_thread_index())
#define blockIdx (attn::emulation::current_block().index)
#define blockDim (attn::emulation::current_block().size)
#define gridDim (attn::emulation::current_block().grid)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

namespace attn {
// The array of kernels/common/shared_memory.h, which a GPU's linker would supply.
inline __shared__ float4 dynamic_shared[(64 << 10) / sizeof(float4)];
}  // namespace attn

// One fiber runs at a time.
template <class T>
T atomicAdd(T* x, T n) {
  return std::exchange(*x, *x + n);
}
template <class T>
T atomicMin(T* x, T n) {
  return std::exchange(*x, attn::lesser(*x, n));
}
template <class T>
T atomicMax(T* x, T n) {
  return std::exchange(*x, attn::greater(*x, n));
}

// NOLINTBEGIN(bugprone-reserved-identifier)
inline void __threadfence() {}
inline void __syncthreads() { attn::emulation::barrier(); }

template <class T>
T __shfl(T value, int lane, int width) {
  return attn::emulation::shuffle(value, lane, width);
}
template <class T>
T __shfl_xor(T value, int mask, int width) {
  return __shfl(value, static_cast<int>(attn::emulation::current_thread()) ^ mask, width);
}
// NOLINTEND(bugprone-reserved-identifier)

template <class... Params, class... Args>
void hipLaunchKernelGGL(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                        hipStream_t stream, const Args&... args) {
  stand_in_launch(reinterpret_cast<const void*>(kernel), shared_bytes, stream, [=] {
    return attn::emulation::run(grid, block, shared_bytes, [&] { kernel(args...); });
  });
}
