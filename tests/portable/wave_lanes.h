// The size of the current emulated device's waves.
#pragma once

#include "src/base/hip/runtime.h"

namespace attn::emulation {

inline int wave_lanes() {
  int device = 0;
  hipDeviceProp_t properties{};
  hip::check(hipGetDevice(&device), "finding the current device");
  hip::check(hipGetDeviceProperties(&properties, device), "querying the device");
  return properties.warpSize;
}

}  // namespace attn::emulation
