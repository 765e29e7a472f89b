// attn_schedule: turns a batch's lengths into the items of work.h. One function for host and
// device.
#pragma once

#include "kernels/schedule/decode_partition.h"
#include "kernels/schedule/prefill_partition.h"
#include "kernels/schedule/prefixes.h"

namespace attn {

// Decode is bound by memory and prefill by arithmetic, so where the kernels can run side by side,
// decode leaves prefill its share of the SMs. Prefill takes over the others as they come free.
ATTN_HD int32_t decode_team_limit(const Workspace& ws, float decode_time, float prefill_time) {
  if (decode_time == 0 || prefill_time == 0) return ws.teams;
  const float part = rough_ratio(decode_time, decode_time + prefill_time);
  const auto teams = static_cast<int32_t>(rintf(part * static_cast<float>(ws.teams)));
  const int32_t enough = divided(ws.decode.saturating_workers, ws.team_size);
  return clamped(teams, 1, enough > 0 ? lesser(enough, ws.teams) : ws.teams);
}

// Ragged K and V without offsets lie end to end. This finds each request's first row.
template <class Block>
ATTN_HD void pack_keys(const Block& block, const ScheduleParams& p, const Ledger& ledger,
                       const Tally& tally) {
  const int32_t requests = greater(tally.decodes.end, tally.prefills.end);
  if (requests == 0) return;
  const auto rows = [&](int32_t r) { return Sums{p.problem.shard.keys_before(ledger[r].kv_len)}; };
  block.scan({0, requests}, rows, [&](int32_t r, Sums& next) {
    ledger[r].kv_begin = static_cast<int32_t>(lesser<int64_t>(next.large, INT32_MAX));
    next += rows(r);
  });
}

// `ledger_memory` and `tally` are shared by the block's threads, and by no other block.
template <class Block>
ATTN_HD void partition(const Block& block, const ScheduleParams& p, void* ledger_memory,
                       Tally& tally) {
  const Ledger ledger(p, ledger_memory);
  const Workspace& ws = p.workspace;
  // A thread that seldom has items to write.
  const bool writes_header = thread_from_middle(block) == block.threads() - 1;
  Header header{.signature = ws.signature,
                .token_end = -1,
                .num_requests = p.num_requests,
                .q_offsets = p.q_offsets,
                .masks = p.masks};
  if (writes_header) tally = {};
  block.sync();
  int64_t token_end = 0;
  if (p.num_requests == 0 && p.q_offsets) token_end = p.q_offsets[0];
  enter_requests(block, p, ledger, tally);
  block.sync();

  // Unsound offsets may overlap, and then no capacity bounds the work.
  const bool bad_end = token_end < 0 || token_end > p.problem.max_tokens;
  if (tally.unsound_offsets != 0 || bad_end) {
    if (!writes_header || !block.leads()) return;
    *ws.header = header;
    if (bad_end) report_fault(p.status, ATTN_FAULT_OFFSETS, 0);
    block.publish();
    return;
  }
  if (!p.problem.paged && !p.kv_offsets) pack_keys(block, p, ledger, tally);
  const Range prefixes = enter_prefixes(block, p, ledger, tally);
  DecodePartition decode(p, ledger, tally.decodes);
  PrefillPartition prefill(p, ledger, hull(tally.prefills, prefixes));
  decode.measure(block, tally);
  prefill.measure(block, tally);

  const float decode_time = decode.nanoseconds();
  const int32_t teams =
      decode.deal(block, decode_team_limit(ws, decode_time, prefill.nanoseconds()));
  if (!prefill.empty()) {
    const bool side_by_side = decode_time > 0 && prefill.nanoseconds() > 0;
    const int32_t taken = side_by_side ? teams * ws.team_size : 0;
    header.prefill_items = prefill.place(block, greater(ws.prefill.workers - taken, 1));
    header.prefill_pairs = prefill.has_pairs() ? 1 : 0;
    // Decode's reads evict K and V from L2, so beside it prefill takes one head at a time.
    if (writes_header) header.section_heads = side_by_side ? 1 : prefill.section_heads();
    prefill.write_items(block, tally);
  }
  decode.write_items(block, tally);
  block.sync();
  if (!writes_header) return;
  header.token_end = p.num_requests > 0 ? tally.token_end : static_cast<int32_t>(token_end);
  header.decode_teams = teams;
  header.merges = tally.merges;
  header.merge_rows = tally.merge_rows;
  header.merge_splits = tally.merge_splits;
  if (block.leads()) *ws.header = header;
  block.publish();
}

}  // namespace attn
