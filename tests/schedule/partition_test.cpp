// Properties of the partition, over random plans, tilings and batches.
#include <algorithm>
#include <map>
#include <vector>

#include "kernels/schedule/rules.h"

#include "tests/schedule/batches.h"

#include <cmocka.h>

namespace attn {
namespace {

// A schedule, spelt out for each (query token, query head).
struct Outcome : Call {
  struct Row {
    std::vector<Range> keys;
    int direct_writes = 0;
    int partial_writes = 0;
    int merges = 0;
    int merged_partials = 0;
  };

  const Batch& batch;
  const Workspace& ws = params.workspace;
  std::vector<Row> rows;
  std::map<int32_t, Row*> partial_owners;
  std::vector<int64_t> team_keys;

  explicit Outcome(const Batch& b)
      : Call(b), batch(b), rows(static_cast<size_t>(b.q_offsets.back()) * b.problem.q_heads) {
    schedule_on_host(params);
    read_items();
    read_merges();
  }

  Row& row(int q_begin, int kv_head, int packed) {
    const QueryRow query = query_row(batch.problem, q_begin, kv_head, packed);
    return rows.at(static_cast<size_t>(query.token) * batch.problem.q_heads + query.head);
  }

  void read_item(const Item& item, int h) {
    for (int i = 0; i < item.row_count; ++i) {
      Row& target = row(item.q_begin, item.head_begin + h, item.row_begin + i);
      if (!item.keys.empty()) target.keys.push_back(item.keys);
      ++(item.partial < 0 ? target.direct_writes : target.partial_writes);
      if (item.partial < 0) continue;
      const int32_t partial = item.partial + h * item.partial_head_stride + i;
      assert_true(partial < ws.partial_rows);
      assert_true(partial_owners.emplace(partial, &target).second);
    }
  }

  void read_items() {
    const Header& header = *ws.header;
    assert_true(header.decode_teams <=
                most_decode_teams(batch.problem, ws, batch.q_offsets.back()));
    for (int t = 0; t < header.decode_teams; ++t) {
      team_keys.push_back(0);
      assert_true(ws.team_items[t].end <= layout.max_decode_items());
      for (int i = ws.team_items[t].begin; i < ws.team_items[t].end; ++i) {
        assert_true(ws.decode_items[i].row_count <= ws.decode.rows);
        team_keys.back() += ws.decode_items[i].keys.size();
        for (int h = 0; h < ws.team_size; ++h) read_item(ws.decode_items[i], h);
      }
    }
    assert_true(header.prefill_items <= layout.max_prefill_items());
    for (int w = 0; w < header.prefill_items * batch.problem.kv_heads; ++w) {
      const PrefillWork work = prefill_work(header.prefill_items, header.section_heads, w);
      const Item& item = ws.prefill_items[work.item];
      const int workers = header.prefill_pairs != 0 ? 2 : 1;
      assert_true(item.row_count <= workers * ws.prefill.rows);
      for (int i = 0; i < workers; ++i) read_item(half_of(item, i, ws.prefill.rows), work.head);
    }
  }

  void read_merges() {
    assert_true(ws.header->merges <= layout.max_merges());
    for (int m = 0; m < ws.header->merges; ++m) {
      const Merge& merge = ws.merges[m];
      assert_true(merge.head_count * merge.row_count <= ws.header->merge_rows);
      for (int n = 0; n < merge.head_count * merge.row_count; ++n) {
        const int h = n / merge.row_count;
        const int i = n % merge.row_count;
        Row& target = row(merge.q_begin, merge.head_begin + h, merge.row_begin + i);
        ++target.merges;
        for (const Splits& from : {merge.own, merge.prefix}) {
          for (int s = 0; s < from.count; ++s, ++target.merged_partials) {
            const int32_t partial = from.first + s * from.split_stride + h * from.head_stride + i;
            assert_int_equal(partial_owners.count(partial), 1);
            assert_ptr_equal(partial_owners.extract(partial).mapped(), &target);
          }
        }
      }
    }
  }
};

// The keys that must be covered, straight from the contract.
Range needed_keys(const Problem& p, int position, int kv_len) {
  const Range keys{p.window > 0 ? std::max(0, position - p.window + 1) : 0,
                   p.causal ? position + 1 : kv_len};
  return p.sparse() && !keys.empty() ? Range{0, p.top_k * p.block_size.value} : keys;
}

void expect_covered_once(Outcome::Row& row, Range needed) {
  assert_int_equal(row.direct_writes + row.merges, 1);
  assert_int_equal(row.partial_writes, row.merged_partials);
  std::ranges::sort(row.keys, {}, &Range::begin);
  int covered = 0;
  for (size_t i = 0; i < row.keys.size(); ++i) {
    assert_true(i == 0 || row.keys[i - 1].end <= row.keys[i].begin);
    covered += intersection(row.keys[i], needed).size();
  }
  assert_int_equal(covered, std::max(needed.size(), 0));
}

void every_row_and_key_is_covered_once_within_the_workspace(void**) {
  for (unsigned seed = 0; seed < 1500; ++seed) {
    Dice dice(seed);
    const Batch b = random_batch(dice, {2, 12, 90});
    Outcome outcome(b);
    for (size_t r = 0; r < b.kv_lens.size(); ++r) {
      for (int token = b.q_offsets[r]; token < b.q_offsets[r + 1]; ++token) {
        const Range needed =
            needed_keys(b.problem, b.kv_lens[r] - b.q_offsets[r + 1] + token, b.kv_lens[r]);
        for (int head = 0; head < b.problem.q_heads; ++head) {
          expect_covered_once(outcome.rows[token * b.problem.q_heads + head], needed);
        }
      }
    }
  }
}

void a_skewed_batch_gives_every_team_the_same_load(void**) {
  Batch b = plain_batch(8, 4, 132);
  for (const int kv_len : {65536, 9001, 9001, 2500, 700, 700, 90}) b.add(1, kv_len);
  const Outcome outcome(b);
  assert_int_equal(outcome.team_keys.size(), 16);
  assert_true(std::ranges::max(outcome.team_keys) < 87528 / 16 * 102 / 100);
}

void a_uniform_batch_that_fills_the_teams_is_not_split(void**) {
  Batch b = plain_batch(1, 16, 132);
  for (int r = 0; r < 256; ++r) b.add(1, 2048);
  assert_int_equal(Outcome(b).ws.header->merges, 0);
}

void a_short_chunk_over_a_long_context_fills_the_workers(void**) {
  Batch b = plain_batch(8, 4, 132);
  b.prefill = {128, 128, 132};
  b.add(64, 32768);
  assert_int_equal(Outcome(b).ws.header->prefill_items * 8, 128);
}

void prefill_beside_a_few_decodes_takes_one_head_at_a_time(void**) {
  Batch b = plain_batch(8, 4, 132);
  b.prefill = {128, 128, 132};
  b.decode.key_nanoseconds = b.prefill.key_nanoseconds = 10;
  b.add(64, 64);
  assert_int_equal(Outcome(b).ws.header->section_heads, 8);
  for (const int kv_len : {9000, 3000}) b.add(1, kv_len);
  assert_int_equal(Outcome(b).ws.header->section_heads, 1);
}

using Requests = std::initializer_list<std::pair<int, int>>;

Batch on_hopper(int rows, Requests requests, int group = 4) {
  Batch b = plain_batch(8 / group, group, 132);
  b.prefill = {.rows = rows, .keys = 128, .workers = 132, .pair_percent = 3};
  for (const auto& [q_len, kv_len] : requests) b.add(q_len, kv_len);
  return b;
}

bool pairs_up(const Batch& b) { return Outcome(b).ws.header->prefill_pairs != 0; }

bool pairs_up(int rows, Requests requests, int window = 0) {
  Batch b = on_hopper(rows, requests);
  b.problem.window = window;
  return pairs_up(b);
}

void workers_pair_up_where_both_have_rows_and_see_the_same_keys(void**) {
  for (const int rows : {128, 192}) {
    // The shapes of tests/contract/pairs_test.cpp.
    assert_true(pairs_up(rows, {{60, 3001}, {1, 130}, {50, 2500}}));
    assert_true(pairs_up(rows, {{60, 3001}, {1, 130}, {50, 2500}}, 2222));
    assert_true(pairs_up(rows, {{2880, 5001}, {10, 40}}));

    assert_false(pairs_up(rows, {{32, 8192}, {32, 8192}}));
    assert_false(pairs_up(rows, {{384, 384}}));
    assert_false(pairs_up(rows, {{2880, 5001}}, 512));
  }
}

// More shapes of tests/contract/pairs_test.cpp.
void workers_pair_up_on_prefixes_shards_and_mla_prefill(void**) {
  Batch shared = on_hopper(128, {});
  for (int r = 0; r < 60; ++r) shared.add(1, 2530);
  shared.problem.shared_prefixes = true;
  assert_false(pairs_up(shared));
  shared.prefix_offsets = {0, 60};
  shared.prefix_lens = {2500};
  assert_true(pairs_up(shared));
  for (int r = 0; r < 17; ++r) shared.add(3, 3100);
  shared.prefix_offsets.push_back(77);
  shared.prefix_lens.push_back(3001);
  shared.add(50, 2500);
  assert_true(pairs_up(shared));
  shared.problem.shard = {Divisor(2), Divisor(1), 1};
  assert_true(pairs_up(shared));

  Batch sharded = on_hopper(128, {{60, 9001}, {1, 130}, {50, 7500}, {60, 100}});
  for (const int interleave : {1, 72}) {
    for (const int rank : {0, 1, 2}) {
      for (const int window : {0, 6666}) {
        sharded.problem.shard = {Divisor(3), Divisor(interleave), rank};
        sharded.problem.window = window;
        assert_true(pairs_up(sharded));
      }
    }
  }

  assert_true(pairs_up(on_hopper(128, {{250, 4001}, {1, 130}, {200, 3500}}, 1)));
}

void some_plans_never_pair_up(void**) {
  const auto pairs_with = [](void (*change)(Batch&)) {
    Batch b = plain_batch(16, 1, 132);
    b.problem.causal = false;
    b.prefill = {.rows = 128, .keys = 128, .workers = 132, .pair_percent = 3};
    b.add(512, 512);
    change(b);
    return pairs_up(b);
  };
  assert_true(pairs_with([](Batch&) {}));
  assert_false(pairs_with([](Batch& b) { b.prefill.workers = 7; }));
  assert_false(pairs_with([](Batch& b) { b.problem.batch_invariant = true; }));
  assert_false(pairs_with([](Batch& b) { b.problem.window_right = 1; }));
  assert_false(pairs_with([](Batch& b) {
    b.problem.chunked = true;
    b.problem.chunk_size = Divisor(128);
  }));
}

void decode_leaves_prefill_the_workers_that_memory_cannot_feed(void**) {
  Batch b = plain_batch(8, 4, 132);
  b.prefill = {128, 128, 132};
  b.decode.key_nanoseconds = b.prefill.key_nanoseconds = 10;
  b.decode.saturating_workers = 98;
  for (int i = 0; i < 48; i++) b.add(1, 9000);
  assert_int_equal(Outcome(b).ws.header->decode_teams, 16);
  b.add(64, 64);
  assert_int_equal(Outcome(b).ws.header->decode_teams, 12);
}

// Every request is as long as the plan allows, so the batch needs all that any batch can.
void an_invariant_plan_has_just_the_partial_rows_that_it_can_need(void**) {
  for (const int kv_len : {512, 1535, 1536, 8192, 65535, 65536}) {
    for (const int window : {0, 1532, 1533, 5000}) {
      for (const int q_len : {1, 4}) {
        Batch b = plain_batch(2, 4, 132);
        b.problem.batch_invariant = true;
        b.problem.window = window;
        for (int r = 0; r < 5; ++r) b.add(q_len, kv_len);
        const Outcome outcome(b);
        int written = 0;
        for (const Outcome::Row& row : outcome.rows) written += row.partial_writes;
        assert_int_equal(outcome.ws.partial_rows, written);
      }
    }
  }
}

void divisors_are_exact(void**) {
  Dice dice(1);
  for (int i = 0; i < 100000; ++i) {
    const Divisor d(dice.between(1, dice.among({9, 1000, INT32_MAX - 1})));
    const int n = dice.one_in(4) ? INT32_MAX : dice.between(0, INT32_MAX - 1);
    assert_int_equal(d.quotient(n), n / d.value);
  }
}

}  // namespace
}  // namespace attn

int main() {
  using namespace attn;
  const CMUnitTest tests[] = {
      cmocka_unit_test(every_row_and_key_is_covered_once_within_the_workspace),
      cmocka_unit_test(a_skewed_batch_gives_every_team_the_same_load),
      cmocka_unit_test(a_uniform_batch_that_fills_the_teams_is_not_split),
      cmocka_unit_test(a_short_chunk_over_a_long_context_fills_the_workers),
      cmocka_unit_test(prefill_beside_a_few_decodes_takes_one_head_at_a_time),
      cmocka_unit_test(workers_pair_up_where_both_have_rows_and_see_the_same_keys),
      cmocka_unit_test(workers_pair_up_on_prefixes_shards_and_mla_prefill),
      cmocka_unit_test(some_plans_never_pair_up),
      cmocka_unit_test(decode_leaves_prefill_the_workers_that_memory_cannot_feed),
      cmocka_unit_test(an_invariant_plan_has_just_the_partial_rows_that_it_can_need),
      cmocka_unit_test(divisors_are_exact),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
