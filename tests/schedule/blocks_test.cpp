// Emulated GPU blocks must write the schedule that one host thread does.
#include <hip/hip_runtime.h>

#include <span>
#include <string>

#include "kernels/schedule/gpu_block.h"
#include "kernels/schedule/partition.h"
#include "tests/schedule/batches.h"

#include <cmocka.h>

namespace attn {
namespace {

// The ledger comes last in shared memory, where the emulator guards its end.
template <int kThreads>
void schedule_on_blocks(const ScheduleParams& p, uint32_t blocks) {
  struct Shared {
    Sums warp_sums[GpuBlock<kThreads>::kWarps];
    Tally tally;
  };
  const char* broken_rule =
      emulation::run(blocks, kThreads, sizeof(Shared) + Ledger::bytes(p), [&] {
        auto* const shared = reinterpret_cast<Shared*>(emulation::current_block().shared.data());
        partition(GpuBlock<kThreads>{shared->warp_sums}, p, shared + 1, shared->tally);
      });
  if (broken_rule != nullptr) fail_msg("%s", broken_rule);
}

template <class T>
std::string bytes_of(const T* values, int64_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

// All that a run reads.
std::vector<std::string> contents(const Call& call) {
  const Workspace& ws = call.params.workspace;
  const Header& h = *ws.header;
  std::vector<std::string> parts;
  for (const Merge& merge : std::span(ws.merges, h.merges)) parts.push_back(bytes_of(&merge, 1));
  std::ranges::sort(parts);  // Threads list merges in any order.
  for (const int32_t field :
       {h.token_end, h.section_heads, h.prefill_pairs, h.merge_rows, h.merge_splits}) {
    parts.push_back(std::to_string(field));
  }
  for (const Range& items : std::span(ws.team_items, h.decode_teams)) {
    parts.push_back(bytes_of(&items, 1) + bytes_of(ws.decode_items + items.begin, items.size()));
  }
  parts.push_back(bytes_of(ws.prefill_items, h.prefill_items));
  return parts;
}

std::vector<std::string> on_host(const Batch& batch) {
  const Call call(batch);
  schedule_on_host(call.params);
  return contents(call);
}

template <int kThreads>
std::vector<std::string> on_blocks(const Batch& batch, uint32_t blocks) {
  const Call call(batch);
  schedule_on_blocks<kThreads>(call.params, blocks);
  return contents(call);
}

void blocks_agree_with_the_host_on_random_batches(void**) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    Batch b = random_batch(dice, {12, 90, 700});
    b.problem.paged = !dice.one_in(5);
    if (on_blocks<128>(b, dice.among({1, 2, 4})) != on_host(b)) fail_msg("seed %u", seed);
  }
}

Batch serving_batch() {
  Batch b = plain_batch(8, 4, 132);
  b.prefill = {128, 128, 132};
  b.decode.key_nanoseconds = b.prefill.key_nanoseconds = 10;
  return b;
}

void blocks_agree_with_the_host_on_large_batches(void**) {
  Dice dice(0);
  for (const int requests : {512, 513, 1024, 4096}) {
    for (const int live_one_in : {1, 400}) {
      Batch b = serving_batch();
      for (int r = 0; r < requests; ++r) {
        const int q_len = dice.one_in(50) ? dice.between(1, 300) : 1;
        b.add(dice.one_in(live_one_in) ? q_len : 0, dice.between(0, 3000));
      }
      assert_true(on_blocks<512>(b, 17) == on_host(b));
    }
  }
}

void padding_requests_leave_the_schedule_as_it_was(void**) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    Batch b = random_batch(dice, {2, 12});
    // The same capacities for both, since they place the partial rows of prefill.
    Batch padded = b;
    while (padded.kv_lens.size() < 200) padded.add(0, 0);
    b.problem = padded.problem;
    if (on_host(b) != on_host(padded)) fail_msg("seed %u", seed);
  }
}

}  // namespace
}  // namespace attn

int main() {
  using namespace attn;
  const CMUnitTest tests[] = {
      cmocka_unit_test(blocks_agree_with_the_host_on_random_batches),
      cmocka_unit_test(blocks_agree_with_the_host_on_large_batches),
      cmocka_unit_test(padding_requests_leave_the_schedule_as_it_was),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
