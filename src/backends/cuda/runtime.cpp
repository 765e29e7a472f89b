#include "src/backends/cuda/runtime.h"

#include "src/backends/cuda/driver.h"
#include "src/core/build.h"
#include "src/core/error.h"

#include <mutex>

namespace attn::cuda {
namespace {

// Code built for an older architecture has no dependency wait, even when a newer card runs it.
bool code_can_wait() {
  int device = 0;
  int major = 0;
  int minor = 0;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "device query");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "device query");
  return cuda_code_for(major * 10 + minor) >= 90;
}

}  // namespace

void check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  fail(ATTN_ERROR_DEVICE, what, " failed: ", cudaGetErrorString(result), " (",
       cudaGetErrorName(result), ")");
}

void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  find_in_driver<decltype(cuGetErrorName)>("cuGetErrorName")(result, &name);
  fail(ATTN_ERROR_DEVICE, what, " failed: ", name != nullptr ? name : "unknown CUDA driver error");
}

void detail::load(const void* kernel, size_t smem_bytes) {
  // Plans may share a kernel and differ in shared memory, so its limit only ever rises.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int bytes = static_cast<int>(smem_bytes);
  if (bytes <= attributes.maxDynamicSharedSizeBytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory limit");
}

void detail::launch(const void* kernel, dim3 grid, dim3 block, size_t smem_bytes, void* stream,
                    bool dependent, void** args) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid,
                                  .blockDim = block,
                                  .dynamicSmemBytes = smem_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = &overlap,
                                  .numAttrs = dependent && code_can_wait() ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, args), "launching a kernel");
}

void encode_tensor_map(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* base,
                       const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill) {
  static auto* const encode =
      find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  check(encode(map, dtype, rank, base, dims, strides, box, element_strides, interleave, swizzle,
               promotion, fill),
        "encoding a tensor map");
}

}  // namespace attn::cuda
