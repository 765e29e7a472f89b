#include "kernels/sm90/kernels.h"
#include "kernels/select/kernel.h"
#include "kernels/sm90/select/launch.h"
#include "src/base/dtype.h"

namespace attn::select {
namespace {

constexpr int32_t kPriority = 100;

void supports(const Problem& problem, Reasons& reasons) {
  if (problem.by_blocks) reasons.emplace_back("it has no scores of blocks");
  if (problem.q_dtype != ATTN_DTYPE_E4M3)
    reasons.push_back(text("q_dtype is ", dtype_name(problem.q_dtype), ", not e4m3"));
  if (problem.row_format != ATTN_ROW_PACKED_132) reasons.emplace_back("row_format is not 132");
  if (problem.heads != 32 && problem.heads != 64)
    reasons.push_back(text("q_heads is ", problem.heads, ", not 32 or 64"));
  if (problem.page_size.value % sm90::kWarpKeys != 0)
    reasons.push_back(text("page_size is ", problem.page_size.value, ", not a multiple of 16"));
}

Tiling tiling(const Device& device, const Problem& problem) {
  return {sm90::kMaxSets * sm90::kSetRows / problem.heads, sm90::kTileKeys, device.multiprocessors};
}

#if ATTN_WITH_SM90
constexpr Routine<RunParams> kScore{nullptr, {"", sm90::load_score}, {"", sm90::launch_score}};
#else
constexpr Routine<RunParams> kScore{};
#endif

}  // namespace

constinit const SelectKernel kSm90Kernel{
    {"sm90_select", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports,
    [](const Device&) { return ATTN_WITH_SM90 != 0; },
    tiling,
    kScore};

}  // namespace attn::select
