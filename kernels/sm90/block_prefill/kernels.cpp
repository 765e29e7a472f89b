// Block-sparse prefill on Hopper. Neighbouring tokens choose different blocks, so a kernel that
// takes a token at a time reads 32 or 64 KB for each pair of a token and a block, and has only one
// token's heads for the rows of its products. This one takes a block at a time, and moves 12 KB.
//
// A round has three launches. One sorts its pairs by block, one attends to each block for all
// tokens that chose it, and one merges each token's partial rows.
#include "kernels/sm90/kernels.h"

#include "kernels/sm90/block_prefill/round.h"
#include "src/base/build.h"
#include "src/base/dtype.h"

namespace attn {
namespace {

using namespace sm90::block_prefill;

constexpr int32_t kPriority = 100;

void supports(const Device& /*device*/, const Problem& problem, Reasons& reasons) {
  if (problem.top_k == 0) {
    reasons.emplace_back("top_k is not set");
    return;
  }
  supports_hopper_types(problem, reasons);
  supports_plain_lists(problem, reasons);
  if (is_fp8(problem.q_dtype)) reasons.emplace_back("q_dtype is FP8");
  if (problem.dim_qk != kDim || problem.dim_v != kDim)
    reasons.push_back(
        text("the head size is ", problem.dim_qk, "/", problem.dim_v, ", not ", kDim));
  if (problem.block_size.value != kBlockKeys)
    reasons.push_back(text("block_size is ", problem.block_size.value, ", not ", kBlockKeys));
  if (problem.top_k > kMaxTopK)
    reasons.push_back(text("top_k is ", problem.top_k, ", more than ", kMaxTopK));
  if (problem.group.value > kMaxGroup)
    reasons.push_back(text("a KV head has more than ", kMaxGroup, " query heads"));
  if (problem.packed()) reasons.emplace_back("row_format is set, and it reads plain rows");
  if (problem.general_scores()) reasons.emplace_back("it has no soft cap, ALiBi, trees or spans");
  if (problem.shard.size.value > 1) reasons.emplace_back("cp_size is more than 1");
}

Tiling tiling(const Device& device, const Problem& problem) {
  Round unused;
  return {.rows = kMaxQueryRows,
          .keys = kBlockKeys,
          .workers = device.multiprocessors,
          .round_lists = round_lists(problem),
          .scratch_bytes = carve(problem, 0, unused)};
}

#if ATTN_WITH_SM90

void load(const Device& /*device*/, const Problem& problem) {
  load_sort();
  load_attend(problem);
  load_merge();
}

void launch(const Device& /*device*/, const RunParams& p, void* stream) {
  Round round;
  carve(p.problem, std::bit_cast<uintptr_t>(p.workspace.scratch), round);
  round.tokens = lesser(p.num_tokens, p.problem.max_tokens);
  const int32_t lists = round.tokens * p.problem.kv_heads;
  const int32_t step = ceil_div(lists, ceil_div(lists, p.workspace.prefill.round_lists));
  for (int32_t first = 0; first < lists; first += step) {
    round.lists = {first, lesser(first + step, lists)};
    launch_sort(p, round, stream);
    launch_attend(p, round, stream);
    launch_merge(p, round, stream);
  }
}

constexpr KernelCode kCode{load, launch};
const KernelCode* code(const Device& /*device*/) { return &kCode; }

#else

const KernelCode* code(const Device& /*device*/) { return nullptr; }

#endif

}  // namespace

constinit const AttentionKernel kSm90BlockPrefill{
    {"sm90_block_prefill", ATTN_PHASE_PREFILL, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports,
    tiling,
    code};

}  // namespace attn
