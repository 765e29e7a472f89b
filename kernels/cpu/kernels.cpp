#include "kernels/cpu/kernels.h"

#include "kernels/cpu/attend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/thread_pool.h"
#include "src/base/error.h"

namespace attn {
namespace {

constexpr int32_t kPriority = 10;
constexpr int32_t kDecodeRows = 32;  // Longer queries go to the prefill kernel.

void supports_device(const Device& /*device*/, Reasons& /*reasons*/) {}

void supports_decode(const Device& /*device*/, const Problem& problem, Reasons& reasons) {
  const int32_t dim = greater(problem.dim_qk, problem.dim_v);
  if (dim > cpu::kMaxHeadSize) {
    reasons.push_back(text("head size ", dim, " is more than ", cpu::kMaxHeadSize));
  }
}

void supports_prefill(const Device& device, const Problem& problem, Reasons& reasons) {
  supports_decode(device, problem, reasons);
  if (problem.sparse()) reasons.emplace_back("top_k or extra_ratio is set");
}

// One task runs all the workers of a team, so each thread gets a team for all KV heads.
Tiling decode_tiling(const Device& device, const Problem& problem) {
  const int32_t group = problem.group.value;
  const int64_t workers = int64_t{device.multiprocessors} * problem.kv_heads;
  return {.rows = clamped(group, kDecodeRows, cpu::max_item_rows(problem)),
          .keys = cpu::kTileKeys,
          .workers = static_cast<int32_t>(lesser<int64_t>(workers, 1 << 16)),
          .max_query_len = greater(1, kDecodeRows / group)};
}

Tiling prefill_tiling(const Device& device, const Problem& problem) {
  return {.rows = cpu::max_item_rows(problem),
          .keys = cpu::kTileKeys,
          .workers = device.multiprocessors};
}

void load(const Device& /*device*/, const Problem& /*problem*/) { cpu::tile_math(); }

void launch_decode(const Device& /*device*/, const RunParams& params, void* queue) {
  const Workspace& workspace = params.workspace;
  if (!params.can_follow(*workspace.header)) return;
  const cpu::TileMath& math = cpu::tile_math();
  auto& pool = *static_cast<ThreadPool*>(queue);

  // With fewer teams than threads, the heads of a team are dealt to several tasks.
  const int32_t teams = workspace.header->decode_teams;
  if (teams == 0) return;
  const int64_t shares = clamped(pool.threads() / teams, 1, workspace.team_size);
  pool.for_each(teams * shares, [&](int64_t task, void* scratch) {
    const Range items = workspace.team_items[task / shares];
    const auto first = static_cast<int32_t>(task % shares * workspace.team_size / shares);
    const auto last = static_cast<int32_t>((task % shares + 1) * workspace.team_size / shares);
    for (int32_t index = items.begin; index < items.end; ++index) {
      const Item& item = workspace.decode_items[index];
      cpu::attend(params, item, {item.head_begin + first, item.head_begin + last}, math, scratch);
    }
  });
}

void launch_prefill(const Device& /*device*/, const RunParams& params, void* queue) {
  const Header& header = *params.workspace.header;
  if (!params.can_follow(header)) return;
  const cpu::TileMath& math = cpu::tile_math();
  auto& pool = *static_cast<ThreadPool*>(queue);

  const int64_t tasks = int64_t{header.prefill_items} * params.problem.kv_heads;
  pool.for_each(tasks, [&](int64_t task, void* scratch) {
    const PrefillWork work =
        prefill_work(header.prefill_items, header.section_heads, static_cast<int32_t>(task));
    cpu::attend(params, params.workspace.prefill_items[work.item], {work.head, work.head + 1}, math,
                scratch);
  });
}

template <auto kLaunch>
const KernelCode* code(const Device& /*device*/) {
  static constexpr KernelCode kCode{load, kLaunch};
  return &kCode;
}

}  // namespace

const AttentionKernel kCpuDecode{
    {"cpu_decode", ATTN_PHASE_DECODE, ATTN_DEVICE_CPU, kPriority, supports_device},
    supports_decode,
    decode_tiling,
    code<launch_decode>};
const AttentionKernel kCpuPrefill{
    {"cpu_prefill", ATTN_PHASE_PREFILL, ATTN_DEVICE_CPU, kPriority, supports_device},
    supports_prefill,
    prefill_tiling,
    code<launch_prefill>};

}  // namespace attn
