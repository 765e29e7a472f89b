#include "tests/portable/stand_in/runtime.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

using Work = std::function<const char*()>;
using Graph = std::vector<Work>;

struct Stream {
  int device;
  Graph* capture;
};

namespace {

constexpr std::array<hipDeviceProp_t, kStandInDevices> kDevices{{
    {"32-lane emulation", "gfx90a", 4, 227 << 10, 32},
    {"gfx90a emulation", "gfx90a:sramecc+:xnack-", 4, 64 << 10, 64},
    {"gfx942 emulation", "gfx942:sramecc+:xnack-", 4, 64 << 10, 64},
    {"Radeon", "gfx1100", 4, 64 << 10, 32},
}};

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local int captures = 0;

std::mutex mutex;  // Over the rest, and over the emulator.
std::set<std::pair<int, const void*>> loaded_kernels;
hipError_t refusal = hipSuccess;
const char* broken_rule = nullptr;

hipError_t failing(hipError_t error) { return last_error = error; }

bool exists(int device) { return device >= 0 && device < kStandInDevices; }

hipError_t enqueue(hipStream_t stream, const Work& work) {
  if (stream != nullptr && stream->capture != nullptr) {
    stream->capture->push_back(work);
  } else if (const std::scoped_lock lock(mutex); broken_rule == nullptr) {
    broken_rule = work();
  }
  return hipSuccess;
}

hipError_t check_launch(const void* kernel, size_t shared_bytes, hipStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (stream != nullptr && stream->device != current_device) return hipErrorInvalidHandle;
  if (shared_bytes > kDevices[current_device].sharedMemPerBlock) return hipErrorInvalidValue;
  return loaded_kernels.contains({current_device, kernel}) ? refusal
                                                           : hipErrorInvalidDeviceFunction;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* hipGetErrorString(hipError_t error) {
  switch (error) {
    case hipErrorLaunchFailure:
      return broken_rule;
    case hipErrorOutOfMemory:
      return "out of memory";
    case hipErrorInvalidDeviceFunction:
      return "the kernel was not loaded on this device";
    case hipErrorInvalidHandle:
      return "the stream belongs to another device";
    case hipErrorStreamCaptureUnsupported:
      return "not permitted during capture";
    default:
      return "invalid value";
  }
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

// ---- Devices and kernels ----

hipError_t hipGetDeviceCount(int* count) {
  *count = kStandInDevices;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  if (!exists(device)) return failing(hipErrorInvalidDevice);
  *properties = kDevices[device];
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (!exists(device)) return failing(hipErrorInvalidDevice);
  current_device = device;
  return hipSuccess;
}

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* kernel) {
  if (captures > 0) return failing(hipErrorStreamCaptureUnsupported);
  const std::scoped_lock lock(mutex);
  loaded_kernels.emplace(current_device, kernel);
  return hipSuccess;
}

void stand_in_launch(const void* kernel, size_t shared_bytes, hipStream_t stream,
                     const Work& work) {
  const hipError_t error = check_launch(kernel, shared_bytes, stream);
  if (error != hipSuccess) {
    failing(error);
  } else {
    enqueue(stream, work);
  }
}

void stand_in_refuse_launches(hipError_t error) {
  const std::scoped_lock lock(mutex);
  refusal = error;
}

// ---- Memory, streams and graphs, which only tests use ----

hipError_t hipMalloc(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) == 0 ? hipSuccess : failing(hipErrorOutOfMemory);
}

hipError_t hipFree(void* memory) {
  std::free(memory);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/,
                          hipStream_t stream) {
  return enqueue(stream, [=] {
    std::memcpy(to, from, bytes);
    return nullptr;
  });
}

hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] {
    std::memset(to, byte, bytes);
    return nullptr;
  });
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  *stream = new Stream{current_device, nullptr};
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t /*stream*/) {
  if (captures > 0) return failing(hipErrorStreamCaptureUnsupported);
  const std::scoped_lock lock(mutex);
  return broken_rule == nullptr ? hipSuccess : failing(hipErrorLaunchFailure);
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  const bool capturing = stream != nullptr && stream->capture != nullptr;
  *status = capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, int /*mode*/) {
  stream->capture = new Graph;
  ++captures;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, Graph** graph) {
  *graph = std::exchange(stream->capture, nullptr);
  --captures;
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t /*flags*/) {
  *executable = new Graph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(Graph* executable, hipStream_t stream) {
  for (const Work& work : *executable) enqueue(stream, work);
  return hipSuccess;
}

hipError_t hipGraphDestroy(Graph* graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(Graph* executable) { return hipGraphDestroy(executable); }
}
#pragma GCC visibility pop
