// Plans, tilings and batches for the schedule's tests, and a workspace to schedule them into.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "kernels/schedule/layout.h"
#include "kernels/schedule/schedule.h"

namespace attn {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool one_in(int n) { return between(1, n) == 1; }
  int among(std::initializer_list<int> options) {
    return options.begin()[between(0, static_cast<int>(options.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

struct Batch {
  Problem problem;
  Tiling decode;
  Tiling prefill;
  std::vector<int32_t> q_offsets{0};
  std::vector<int32_t> kv_lens;
  std::vector<int32_t> prefix_offsets;
  std::vector<int32_t> prefix_lens;

  void add(int q_len, int kv_len) {
    q_offsets.push_back(q_offsets.back() + q_len);
    kv_lens.push_back(kv_len);
    // As tight as capacities can be, which is where a bound would break.
    problem.max_requests = static_cast<int32_t>(kv_lens.size());
    problem.max_tokens = std::max(q_offsets.back(), 1);
    problem.max_query_len = std::max({problem.max_query_len, q_len, 1});
    problem.max_kv_len = std::max({problem.max_kv_len, kv_len, 1});
  }
};

inline Batch plain_batch(int kv_heads, int group, int workers) {
  Batch b;
  b.problem.kv_heads = kv_heads;
  b.problem.group = Divisor(group);
  b.problem.q_heads = kv_heads * group;
  b.problem.dim_qk = b.problem.dim_v = 8;
  b.problem.paged = b.problem.causal = true;
  b.decode = {16, 32, workers, std::max(1, 32 / group)};
  return b;
}

inline Batch random_batch(Dice& dice, std::initializer_list<int> most_requests) {
  const int workers = dice.among({1, 2, 7, 33, 132});
  Batch b = plain_batch(dice.among({1, 2, 3, 8, 12}), dice.among({1, 4, 7, 40}), workers);
  Problem& p = b.problem;
  p.causal = !dice.one_in(4);
  p.window = dice.one_in(4) ? dice.between(1, 700) : 0;
  p.batch_invariant = dice.one_in(5);
  p.shared_prefixes = dice.one_in(3);
  p.top_k = dice.one_in(8) ? dice.between(1, 20) : 0;
  p.block_size = Divisor(64);
  b.decode.rows = dice.among({16, 32, 256});
  b.decode.keys = dice.among({16, 32, 64});
  if (!p.sparse() && !dice.one_in(4)) {
    b.prefill = {dice.among({64, 128, 192}), dice.among({64, 80, 128}), workers};
    if (dice.one_in(2)) b.decode.key_nanoseconds = b.prefill.key_nanoseconds = 10;
    b.prefill.pair_percent = dice.among({0, 3, 500});
  }
  if (p.sparse() && dice.one_in(2))
    b.prefill = {.rows = kMaxQueryRows, .keys = 64, .workers = workers, .round_lists = 2048};
  const int longest_query = dice.among({1, 4, 60, 150});
  const int longest_kv = dice.among({3, 300, 5000, 200000});
  for (int r = dice.between(1, dice.among(most_requests)); r > 0; --r) {
    b.add(dice.one_in(3) ? dice.between(0, longest_query) : 1,
          dice.one_in(9) ? 0 : dice.between(0, longest_kv));
  }
  for (int r = dice.between(0, 1); p.shared_prefixes && r <= p.max_requests;
       r += dice.between(1, 9)) {
    if (!b.prefix_offsets.empty()) b.prefix_lens.push_back(dice.between(0, longest_kv));
    b.prefix_offsets.push_back(r);
  }
  return b;
}

// The arguments of attn_schedule for a batch, over a zeroed workspace of its own.
struct Call {
  WorkspaceLayout layout;
  std::vector<Item> memory;
  ScheduleParams params;

  explicit Call(const Batch& b)
      : layout(b.problem, b.decode, b.prefill),
        memory(layout.bytes() / sizeof(Item) + 1),
        params{b.problem, layout.at(memory.data()), static_cast<int32_t>(b.kv_lens.size())} {
    params.q_offsets = {b.q_offsets.data(), params.num_requests + 1};
    params.kv_lens = {b.kv_lens.data(), params.num_requests};
    params.num_prefixes = static_cast<int32_t>(b.prefix_lens.size());
    params.prefix_offsets = b.prefix_offsets.data();
    params.prefix_lens = b.prefix_lens.data();
  }
};

}  // namespace attn
