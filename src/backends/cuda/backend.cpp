// The CUDA backend. Its calls only enqueue kernels.
#include "src/backends/cuda/presence.h"
#include "src/backends/platform.h"

#include "src/base/build.h"
#include "src/base/cuda/driver.h"
#include "src/base/cuda/runtime.h"
#include "src/base/error.h"

#include <array>

namespace attn {
namespace {

class CudaExecutor final : public Executor {
 public:
  explicit CudaExecutor(int32_t index) : index_(index) {}

  void load(const std::function<void()>& loads) const override {
    const cuda::DeviceScope scope(index_);
    loads();
  }

  void launch(const Launches& launches, uint64_t*& /*status*/, void* stream) const override {
    const cuda::DeviceScope scope(index_);
    launches(stream);
    // The runtime is linked statically, so its last error is this library's own.
    cuda::check(cudaGetLastError(), "launching a kernel");
  }

  void download(void* to, const void* from, uint64_t bytes, void* stream) const override {
    const cuda::DeviceScope scope(index_);
    auto* queue = static_cast<cudaStream_t>(stream);
    const auto check = [](cudaError_t result) {
      if (result != cudaSuccess) cudaGetLastError();  // A later launch must not inherit it.
      cuda::check(result, "copying to the host");
    };
    // Waiting would ruin the caller's graph.
    cudaStreamCaptureStatus capturing = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(queue, &capturing));
    if (capturing != cudaStreamCaptureStatusNone) {
      fail(ATTN_ERROR_INVALID, "stream is capturing a graph: call this after the graph has run");
    }
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue));
    check(cudaStreamSynchronize(queue));
  }

 private:
  int32_t index_;
};

int32_t count(std::string& why) {
  int devices = 0;
  const cudaError_t result = cudaGetDeviceCount(&devices);
  if (result == cudaSuccess && devices > 0) return devices;
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (result != cudaErrorInsufficientDriver) {
    why = text("CUDA finds no device: ", cudaGetErrorString(result));
  } else if (driver == 0) {
    why = "no NVIDIA driver is installed";
  } else {
    why = text("the NVIDIA driver serves CUDA ", driver / 1000, ".", driver % 1000 / 10,
               ", but this build of libattn needs CUDA ", CUDART_VERSION / 1000,
               ": install driver ", CUDART_VERSION >= 13000 ? 580 : 525, " or later");
  }
  return 0;
}

Device describe(int32_t index, int32_t /*threads*/) {
  // cudaGetDeviceProperties would take milliseconds.
  CUdevice handle = 0;
  std::array<char, sizeof(attn_device_info::name)> name{};
  cuda::check(cuda::driver().device(&handle, index), "querying the device");
  cuda::check(cuda::driver().device_name(name.data(), name.size() - 1, handle),
              "naming the device");
  const int32_t arch = cuda::compute_capability(index);
  return {
      .type = ATTN_DEVICE_CUDA,
      .index = index,
      .arch = arch,
      .multiprocessors = cuda::device_attribute(index, cudaDevAttrMultiProcessorCount),
      .shared_memory_bytes = cuda::device_attribute(index, cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .gigabytes_per_second = cuda::device_attribute(index, cudaDevAttrMemoryClockRate) / 1000 *
                              cuda::device_attribute(index, cudaDevAttrGlobalMemoryBusWidth) / 4000,
      .name = name.data(),
      .architecture = text("sm_", arch)};
}

std::unique_ptr<Executor> open(const Device& device, int32_t /*threads*/) {
  if (device.arch < 80) {
    fail(ATTN_ERROR_UNSUPPORTED, device.name, " is ", device.architecture,
         ", but libattn needs sm_80 or later");
  }
  if (cuda_code_for(device.arch) == 0) {
    fail(ATTN_ERROR_UNSUPPORTED, "this build of libattn has no code for ", device.name, " (",
         device.architecture, "): build it again with ATTN_CUDA_ARCHITECTURES=", device.arch);
  }
  return std::make_unique<CudaExecutor>(device.index);
}

}  // namespace

const Platform kCudaPlatform{ATTN_DEVICE_CUDA, cuda::is_present, count, describe, open};

}  // namespace attn
