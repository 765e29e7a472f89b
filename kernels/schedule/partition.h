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
  const float workers =
      static_cast<float>(ws.prefill.workers) * decode_time / (decode_time + prefill_time);
  return clamped(static_cast<int32_t>(ceilf(workers / static_cast<float>(ws.team_size))), 1,
                 ws.teams);
}

// `ledger` has room for the requests and prefixes. `tally` is shared by the block.
template <class Block>
ATTN_HD void partition(const Block& block, const ScheduleParams& p, Entry* ledger, Tally& tally) {
  const Workspace& ws = p.workspace;
  Header header{};
  header.signature = ws.signature;
  header.token_end = -1;
  header.section_heads = 1;
  header.num_requests = p.num_requests;
  header.q_offsets = p.q_offsets;
  header.masks = p.masks;

  if (block.thread() == 0) tally = {};
  block.sync();
  const int64_t token_end = p.q_offsets ? p.q_offsets[p.num_requests] : 0;
  for (int32_t r = block.thread(); r < p.num_requests; r += block.threads()) {
    ledger[r] = read_request(block, p, tally, r);
  }
  block.sync();

  // Unsound offsets may overlap, and then no capacity bounds the work.
  if (tally.unsound_offsets == 0 && token_end >= 0 && token_end <= p.problem.max_tokens) {
    const int32_t entries = enter_prefixes(block, p, ledger, tally);
    DecodePartition decode(p, ledger);
    PrefillPartition prefill(p, ledger, entries);
    decode.measure(block);
    if (tally.has_prefill != 0 || entries > p.num_requests) prefill.measure(block, tally);

    header.token_end = static_cast<int32_t>(token_end);
    header.decode_teams =
        decode.choose_share(decode_team_limit(ws, decode.nanoseconds(), prefill.nanoseconds()));
    if (!prefill.empty()) {
      const bool side_by_side = decode.nanoseconds() > 0 && prefill.nanoseconds() > 0;
      const int32_t taken = side_by_side ? header.decode_teams * ws.team_size : 0;
      header.prefill_items = prefill.place(block, greater(ws.prefill.workers - taken, 1));
      header.section_heads = prefill.section_heads();
      prefill.write_items(block, tally);
    }
    decode.write_items(block, tally);
    block.sync();
    header.merges = tally.merges;
    header.merge_rows = tally.merge_rows;
    header.merge_splits = tally.merge_splits;
  } else if (p.num_requests == 0 && block.thread() == 0) {
    report_fault(p.status, ATTN_FAULT_OFFSETS, 0);
  }
  if (block.thread() == 0) *ws.header = header;
}

}  // namespace attn
