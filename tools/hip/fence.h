// HIP 5.2's headers call this function, which the device libraries of ROCm 6 no longer define.
#pragma once

#include <hip/hip_runtime.h>

extern "C" __device__ __forceinline__ void __atomic_work_item_fence(__cl_mem_fence_flags /*flags*/,
                                                                    __memory_order /*order*/,
                                                                    __memory_scope scope) {
  if (scope == __memory_scope_work_group) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  } else {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
  }
}
