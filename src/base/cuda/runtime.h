// What kernel launchers need from CUDA. Everything acts on the current device, and failures throw
// attn::Error.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstddef>

namespace attn::cuda {

void check(cudaError_t result, const char* what);

int current_device();
int device_attribute(int device, cudaDeviceAttr attribute);
int compute_capability(int device);  // 90 for sm_90.

namespace detail {

void load(const void* kernel, size_t smem_bytes);
enum class Start { kInOrder, kDependent, kDependentInPairs, kDependentInColumns };
void launch(const void* kernel, dim3 grid, dim3 block, size_t smem_bytes, void* stream, Start start,
            void** args);

// Keeps an argument from deducing its type, so that it converts to the kernel's parameter.
template <class T>
struct Exactly {
  using Type = T;
};

template <class T>
void* address(const T& arg) {
  return const_cast<T*>(&arg);
}

}  // namespace detail

// Loads a kernel now rather than at its first launch, which may be captured, and allows it
// `smem_bytes` of dynamic shared memory.
template <class... Params>
void load(void (*kernel)(Params...), size_t smem_bytes = 0) {
  detail::load(reinterpret_cast<const void*>(kernel), smem_bytes);
}

template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t smem_bytes, void* stream,
            const typename detail::Exactly<Params>::Type&... args) {
  std::array<void*, sizeof...(Params)> pointers{detail::address(args)...};
  detail::launch(reinterpret_cast<const void*>(kernel), grid, block, smem_bytes, stream,
                 detail::Start::kInOrder, pointers.data());
}

// Where the device runs code built for sm_90 or later, the kernel may start before the previous one
// in the stream ends, and must call cudaGridDependencySynchronize(). Elsewhere this is launch().
template <class... Params>
void launch_dependent(void (*kernel)(Params...), dim3 grid, dim3 block, size_t smem_bytes,
                      void* stream, const typename detail::Exactly<Params>::Type&... args) {
  std::array<void*, sizeof...(Params)> pointers{detail::address(args)...};
  detail::launch(reinterpret_cast<const void*>(kernel), grid, block, smem_bytes, stream,
                 detail::Start::kDependent, pointers.data());
}

// launch_dependent for sm_90 code. Neighbours along the grid's first even dimension, if it has one,
// form clusters.
template <class... Params>
void launch_in_pairs(void (*kernel)(Params...), dim3 grid, dim3 block, size_t smem_bytes,
                     void* stream, const typename detail::Exactly<Params>::Type&... args) {
  std::array<void*, sizeof...(Params)> pointers{detail::address(args)...};
  detail::launch(reinterpret_cast<const void*>(kernel), grid, block, smem_bytes, stream,
                 detail::Start::kDependentInPairs, pointers.data());
}

// Whether the device runs code built for sm_90 or later.
bool has_clusters();

// launch_dependent, where the blocks along the grid's y form a cluster. Without has_clusters(),
// there is one of them.
template <class... Params>
void launch_in_clusters(void (*kernel)(Params...), dim3 grid, dim3 block, size_t smem_bytes,
                        void* stream, const typename detail::Exactly<Params>::Type&... args) {
  std::array<void*, sizeof...(Params)> pointers{detail::address(args)...};
  detail::launch(reinterpret_cast<const void*>(kernel), grid, block, smem_bytes, stream,
                 grid.y > 1 ? detail::Start::kDependentInColumns : detail::Start::kDependent,
                 pointers.data());
}

// The driver's cuTensorMapEncodeTiled.
void encode_tensor_map(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* base,
                       const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill);

}  // namespace attn::cuda
