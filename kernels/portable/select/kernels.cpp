#include "kernels/portable/select/launch.h"
#include "kernels/select/kernel.h"
#include "kernels/select/score.h"
#include "src/base/error.h"

namespace attn::select {
namespace {

constexpr int32_t kPriority = 10;

void supports_device(const Device& device, Reasons& reasons) {
  if (device.type == ATTN_DEVICE_CUDA && device.arch < 80)
    reasons.push_back(text("needs sm_80 or later, not ", device.architecture));
}

bool is_built(const Device& device) {
  return device.type == ATTN_DEVICE_CUDA ? cuda_code_for(device.arch) != 0
                                         : hip::has_code_for(device.architecture);
}

// A thread takes an entry, or 32 take a block.
Tiling tiling(const Device& device, const Problem& problem) {
  constexpr int32_t kBlocksPerMultiprocessor = 3;
  return {kMaxPlainRows / problem.heads, kScoreThreads / (problem.by_blocks ? 32 : 1),
          kBlocksPerMultiprocessor * device.multiprocessors, /*group_cost=*/1};
}

constexpr SelectKernel row(const char* name, attn_device_type type) {
  return {{name, ATTN_PHASE_DECODE, type, kPriority, supports_device},
          [](const Problem&, Reasons&) {},
          is_built,
          tiling,
          {.load_on_gpu = ATTN_GPU_FUNCTION(select::load_score),
           .launch_on_gpu = ATTN_GPU_FUNCTION(select::launch_score)}};
}

}  // namespace

constinit const SelectKernel kPortableKernel = row("portable_select", ATTN_DEVICE_CUDA);
constinit const SelectKernel kHipKernel = row("hip_select", ATTN_DEVICE_HIP);

}  // namespace attn::select
