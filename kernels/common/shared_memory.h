// The shared memory that a launch asks for, on CUDA and HIP.
#pragma once

#include "src/base/gpu.h"

namespace attn {

extern __shared__ float4 dynamic_shared[];

}  // namespace attn
