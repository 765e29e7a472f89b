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
  return {sm90::kMaxSets * sm90::kSetRows / problem.heads, sm90::kTileKeys, device.multiprocessors,
          /*group_cost=*/12};
}

void supports_blocks(const Problem& problem, Reasons& reasons) {
  if (!problem.by_blocks) {
    reasons.emplace_back("it has only scores of blocks");
    return;
  }
  if (problem.q_dtype != ATTN_DTYPE_BF16 || problem.kv_dtype != ATTN_DTYPE_BF16)
    reasons.emplace_back("q_dtype and kv_dtype are not both bf16");
  if (problem.dim != kMaxDim) reasons.push_back(text("dim is ", problem.dim, ", not 128"));
  const int32_t size = problem.span.value;
  if (size % sm90::kBlockStep != 0 || problem.page_size.value % size != 0)
    reasons.push_back(
        text("block_size is ", size, ", not a multiple of 64 that divides page_size"));
}

Tiling block_tiling(const Device& device, const Problem& problem) {
  // Where one warpgroup has all rows, two blocks fit on an SM, and one reads while the other
  // scores.
  const int32_t blocks = problem.max_query_len <= sm90::kGroupRows / problem.heads ? 2 : 1;
  return {sm90::kBlockRows / problem.heads, 1, blocks * device.multiprocessors, /*group_cost=*/3};
}

bool is_built(const Device& /*device*/) { return ATTN_WITH_SM90 != 0; }

#if ATTN_WITH_SM90
constexpr Routine<RunParams> kBlockScore{
    nullptr, {"", sm90::load_block_score}, {"", sm90::launch_block_score}};
constexpr Routine<RunParams> kScore{nullptr, {"", sm90::load_score}, {"", sm90::launch_score}};
#else
constexpr Routine<RunParams> kBlockScore{};
constexpr Routine<RunParams> kScore{};
#endif

}  // namespace

constinit const SelectKernel kSm90Kernel{
    {"sm90_select", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports,
    is_built,
    tiling,
    kScore};
constinit const SelectKernel kSm90BlockKernel{
    {"sm90_block_select", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports_blocks,
    is_built,
    block_tiling,
    kBlockScore};

}  // namespace attn::select
