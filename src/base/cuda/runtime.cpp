#include "src/base/cuda/runtime.h"

#include "src/base/build.h"
#include "src/base/cuda/driver.h"
#include "src/base/error.h"

#include <mutex>

namespace attn::cuda {
namespace {

// Code built for an older architecture has none, even when a newer card runs it.
bool has_dependency_wait(int device) {
  thread_local int known_device = -1;
  thread_local bool answer = false;
  if (device != known_device) answer = cuda_code_for(compute_capability(device)) >= 90;
  known_device = device;
  return answer;
}

dim3 cluster_for(detail::Start start, dim3 grid) {
  if (start == detail::Start::kDependentInColumns) return {1, grid.y};
  if (start != detail::Start::kDependentInPairs) return {};
  if (grid.x % 2 == 0) return {2};
  if (grid.y % 2 == 0) return {1, 2};
  return {1, 1, grid.z % 2 == 0 ? 2U : 1U};
}

}  // namespace

void check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Or a later call would report it again.
  fail(ATTN_ERROR_DEVICE, what, " failed: ", cudaGetErrorString(result), " (",
       cudaGetErrorName(result), ")");
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

int device_attribute(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "querying the device");
  return value;
}

int compute_capability(int device) {
  return device_attribute(device, cudaDevAttrComputeCapabilityMajor) * 10 +
         device_attribute(device, cudaDevAttrComputeCapabilityMinor);
}

bool has_clusters() { return has_dependency_wait(current_device()); }

void detail::load(const void* kernel, size_t smem_bytes) {
  // Plans may share a kernel and differ in shared memory, so its limit only ever rises.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  // Kernels that want different splits of an SM's memory cannot overlap on it.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "setting a kernel's shared memory share");
  const int bytes = static_cast<int>(smem_bytes);
  if (bytes <= attributes.maxDynamicSharedSizeBytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory limit");
}

void detail::launch(const void* kernel, dim3 grid, dim3 block, size_t smem_bytes, void* stream,
                    Start start, void** args) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (start != Start::kInOrder && has_dependency_wait(current_device())) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (const dim3 cluster = cluster_for(start, grid); cluster.x * cluster.y * cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  const cudaLaunchConfig_t config{.gridDim = grid,
                                  .blockDim = block,
                                  .dynamicSmemBytes = smem_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, args), "launching a kernel");
}

void encode_tensor_map(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* base,
                       const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill) {
  check(driver().encode_tensor_map(map, dtype, rank, base, dims, strides, box, element_strides,
                                   interleave, swizzle, promotion, fill),
        "encoding a tensor map");
}

}  // namespace attn::cuda
