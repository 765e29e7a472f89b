// One row of attention's kernel registry.
#pragma once

#include "kernels/common/params.h"
#include "src/base/error.h"
#include "src/base/kernel.h"

namespace attn {

// The compiled side of a kernel. Failures throw attn::Error.
struct KernelCode {
  // Readies the instance that serves `problem`, on the current device and outside capture.
  void (*load)(const Device& device, const Problem& problem);
  // `queue` is a stream on a GPU, and the backend's thread pool on the CPU.
  void (*launch)(const Device& device, const RunParams& params, void* queue);
};

struct AttentionKernel : Kernel {
  void (*supports)(const Device& device, const Problem& problem, Reasons& reasons);
  Tiling (*tiling)(const Device& device, const Problem& problem);
  // NULL if this build has no code for the device.
  const KernelCode* (*code)(const Device& device);

  bool is_built(const Device& device) const { return code(device) != nullptr; }
};

// Part of every GPU kernel's `supports`, since all move rows 16 bytes at a time.
inline void supports_gpu_head_sizes(const Problem& problem, Reasons& reasons) {
  const auto supports_size = [&](const char* field, int32_t size, bool fp8) {
    if (size % (fp8 ? 16 : 8) == 0) return;
    reasons.push_back(
        text(field, " is ", size, ", but must be a multiple of ", fp8 ? "16 in FP8" : "8"));
  };
  supports_size("dim_qk", problem.dim_qk, is_fp8(problem.kv_dtype) || is_fp8(problem.q_dtype));
  supports_size("dim_v", problem.dim_v, is_fp8(problem.kv_dtype));
}

// Packed rows may hold values beyond the range of fp16.
inline void supports_gpu_row_format(const Problem& problem, Reasons& reasons) {
  if (problem.packed() && problem.q_dtype != ATTN_DTYPE_BF16)
    reasons.emplace_back("row_format is set, and with it q_dtype must be bf16");
}

}  // namespace attn
