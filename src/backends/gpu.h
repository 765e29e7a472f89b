// gpu::load, gpu::launch and gpu::launch_dependent, for kernels that both CUDA and HIP compile.
#pragma once

#ifdef __HIPCC__
#include "src/backends/hip/runtime.h"
#else
#include "src/backends/cuda/runtime.h"
#endif

namespace attn {

#ifdef __HIPCC__
namespace gpu = hip;
#else
namespace gpu = cuda;
#endif

}  // namespace attn
