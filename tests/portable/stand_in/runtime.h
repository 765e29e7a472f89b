// A stand-in for libamdhip64.so. Memory is the host's, and a stream does its work at once unless it
// is being captured. It refuses what the real one would, and a kernel that was not loaded first.
#pragma once

#include <cstddef>
#include <functional>

#include "tests/portable/fibers.h"

using dim3 = attn::emulation::Dim3;
using hipStream_t = struct Stream*;

enum hipError_t : int {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorOutOfMemory = 2,
  hipErrorInvalidDeviceFunction = 98,
  hipErrorInvalidDevice = 101,
  hipErrorInvalidHandle = 400,
  hipErrorLaunchFailure = 719,
  hipErrorStreamCaptureUnsupported = 900
};

enum hipStreamCaptureStatus : int { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
constexpr int hipMemcpyDefault = 4;

struct hipFuncAttributes {};

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  int multiProcessorCount;
  size_t sharedMemPerBlock;
  int warpSize;
};

// The stand-in's devices. The first runs the kernel's NVIDIA configuration, under an AMD name.
enum StandInDevice { kLanes32, kGfx90a, kGfx942, kUnserved, kStandInDevices };

#pragma GCC visibility push(default)
extern "C" {

const char* hipGetErrorString(hipError_t error);
hipError_t hipGetLastError();
hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
hipError_t hipGetDevice(int* device);
hipError_t hipSetDevice(int device);
hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* kernel);
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status);

// `work` returns the rule that the kernel broke, or NULL.
void stand_in_launch(const void* kernel, size_t shared_bytes, hipStream_t stream,
                     const std::function<const char*()>& work);

// Launches fail with `error` until this is called with hipSuccess.
void stand_in_refuse_launches(hipError_t error);
}
#pragma GCC visibility pop
