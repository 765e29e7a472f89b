// The rules that attn_recur shares with every operation: graphs, equal bits, faults and errors.
#include "tests/contract/late_copy.h"
#include "tests/contract/recur_fixture.h"

#include <cstring>

namespace attn::test {
namespace {

// ---- Graphs and bits ----

ATTN_TEST(one_graph_serves_every_batch) {
  constexpr int32_t kRequests = 5;
  const int32_t longest = target.emulated() ? 6 : 80;
  RecurCase c = target.is_gpu() && !target.emulated() ? RecurCase{} : small_case({});
  c.drafts = Drafts::kInColumns;
  c.layout = {.paged = true, .first_slot = 1};
  c.plan.max_draft_len = 3;
  c.plan.max_requests = kRequests;
  c.plan.max_tokens = kRequests * longest;
  RecurLayer layer(target, c);
  Graph graph(target, [&](void* stream) {
    const attn_status scheduled = layer.schedule(stream);
    return scheduled != ATTN_OK ? scheduled : layer.run(stream);
  });

  Random random(7);
  std::vector<int32_t> stored(kRequests, 1);  // The columns that each sequence's last step filled.
  for (int step = 0; step < repetitions(target, 40, 40); ++step) {
    std::vector<RecurRequest> requests;
    for (const int32_t sequence : random.permutation(kRequests)) {
      if (random.chance(0.3)) continue;
      RecurRequest request{.tokens = random.pick({1, 1, random.length(longest)}),
                           .is_new = random.chance(0.2),
                           .sequence = sequence};
      if (!request.is_new && random.chance(0.5)) {
        request.tokens = random.between(1, 3);
        request.accepted = random.between(1, stored[sequence]);
      }
      stored[sequence] = request.accepted > 0 ? request.tokens : 1;
      requests.push_back(request);
    }
    layer.load(requests);
    graph.replay();
    layer.download();
    expect_step_right(layer);
  }
}

// A model's heads, so that on a GPU many blocks race for each row of the convolution's state.
ATTN_TEST_THAT_RUNS(kUnsanitized, layers_share_a_schedule_and_run_back_to_back) {
  RecurCase c{.requests = std::vector<RecurRequest>(target.emulated() ? 2 : 9, {1})};
  if (target.is_gpu() && !target.emulated()) {
    c.plan.k_heads = 16;
    c.plan.v_heads = 32;
  }
  constexpr int kSteps = 6;
  RecurLayer slow(target, c);
  for (int step = 0; step < kSteps; ++step) {
    slow.upload();
    step_and_expect_right(slow);
  }
  RecurLayer fast(target, c);
  fast.args.workspace = slow.args.workspace;
  target.finish([&] {
    for (int step = 0; step < kSteps; ++step) require(fast.run(target.stream()));
  });
  fast.download();
  expect(fast.state.array().bytes() == slow.state.array().bytes(), "the states differ");
  expect(fast.out.array->bytes() == slow.out.array->bytes(), "the outputs differ");
}

ATTN_TEST(a_requests_bits_do_not_depend_on_its_batch) {
  RecurCase c{.requests = mixed_requests(target)};
  c.plan.batch_invariant = 1;
  RecurLayer together(target, c);
  together.step();
  for (const int32_t r : {0, 1, 6}) {
    RecurCase single = c;
    single.requests = {together.spec.requests[r]};
    single.plan.max_requests = 9;
    single.layout.paged = true;
    RecurLayer alone(target, single);
    alone.step();
    const int32_t tokens = single.requests[0].tokens;
    expect(alone.out.bits(0, tokens) == together.out.bits(together.first_row_of(r), tokens),
           std::format("request {}'s output differs", r));
    expect(alone.state.recurrent(alone.state.array().bytes(), alone.slot_of(r)) ==
               together.state.recurrent(together.state.array().bytes(), together.slot_of(r)),
           std::format("request {}'s state differs", r));
  }
}

void copy_late(Target& target, void* to, const void* from, uint64_t bytes) {
#ifdef ATTN_TEST_CUDA
  if (target.is_cuda()) {
    return expect(launch_late_copy(to, from, bytes, target.stream()), "the copy was not launched");
  }
#endif
  device_copy(target.device(), to, from, bytes);
}

// Each holds all ones until a kernel that lets its successor start early has filled it.
ATTN_TEST_THAT_RUNS(kUnsanitized, waits_for_its_arguments) {
  RecurCase c = small_case({{1}, {.tokens = 2, .accepted = 2}});
  c.drafts = Drafts::kInColumns;
  c.plan.max_draft_len = 2;
  RecurLayer layer(target, c);
  for (Array* array : {layer.slots.get(), layer.accepted.get(), layer.is_draft.get(),
                       layer.q.array.get(), layer.a.array.get(), layer.a_log.get(),
                       layer.dt_bias.get(), layer.conv_weight.get(), &layer.state.array()}) {
    layer.load(c.requests);
    Array contents(target, "late contents", array->dtype(), array->size());
    std::ranges::copy(array->bytes(), contents.host());
    contents.upload();
    char* from = nullptr;
    char* to = nullptr;
    uint64_t bytes = 0;
    contents.bind(from, bytes);
    array->bind(to, bytes);
    target.finish([&] {
      device_fill(target.device(), to, 0xFF, bytes);
      require(layer.schedule(target.stream()));
      copy_late(target, to, from, bytes);
      require(layer.run(target.stream()));
    });
    layer.download();
    expect_step_right(layer);
  }
}

// ---- Bad metadata ----

RecurCase three_drafts(Drafts drafts) {
  const RecurRequest draft{.tokens = 3, .accepted = 1};
  RecurCase c = small_case({draft, draft, draft});
  c.drafts = drafts;
  c.plan.max_draft_len = 3;
  return c;
}

// The request at fault changes no state, and the others stay right.
void expect_contained(Target& target, const char* name, RecurCase c, attn_fault_kind kind,
                      const std::function<void(RecurLayer&)>& spoil, int32_t request = 1) {
  variant(name, [&] {
    c.requests[request].at_fault = true;
    RecurLayer layer(target, c);
    spoil(layer);
    layer.upload();
    expect_fault(target, layer.try_step(), layer.status, kind, request);
    expect_step_right(layer);
  });
}

ATTN_TEST(reports_and_contains_bad_metadata) {
  const RecurCase plain = small_case({{1}, {3}, {2}});
  const auto set_slot = [](int32_t column, double slot) {
    return [=](RecurLayer& layer) { layer.slots->set(layer.slots_stride() + column, slot); };
  };
  expect_contained(target, "slot", plain, ATTN_FAULT_SLOT, set_slot(0, 3));
  RecurCase wide = plain;
  wide.index_dtype = ATTN_DTYPE_I64;
  expect_contained(target, "slot past 32 bits", wide, ATTN_FAULT_SLOT, set_slot(0, 0x1p32));
  expect_contained(target, "kv_len", plain, ATTN_FAULT_KV_LEN,
                   [](RecurLayer& layer) { layer.kv_lens->set(1, -1); });
  expect_contained(
      target, "offset", plain, ATTN_FAULT_OFFSETS,
      [](RecurLayer& layer) { layer.q_offsets->set(3, 7); }, 2);
  expect_contained(
      target, "short tensors", plain, ATTN_FAULT_OFFSETS,
      [](RecurLayer& layer) { layer.args.num_tokens = 5; }, 2);
  expect_contained(
      target, "short slots", plain, ATTN_FAULT_SLOT,
      [](RecurLayer& layer) { layer.args.num_requests = 2; }, 2);
  RecurCase limited = plain;
  limited.plan.max_query_len = 2;
  expect_contained(target, "query length", limited, ATTN_FAULT_QUERY_LEN, [](RecurLayer&) {});

  RecurCase drafts = three_drafts(Drafts::kInColumns);
  for (const int32_t accepted : {0, 4, INT32_MIN}) {
    expect_contained(target, "accepted", drafts, ATTN_FAULT_DRAFT,
                     [=](RecurLayer& layer) { layer.accepted->set(1, accepted); });
  }
  drafts.requests[1].accepted = 2;
  expect_contained(target, "accepted slot", drafts, ATTN_FAULT_SLOT, set_slot(1, 9));
  for (const Drafts kind : {Drafts::kInColumns, Drafts::kApart}) {
    RecurCase overlong = three_drafts(kind);
    overlong.requests[1] = {4};
    expect_contained(target, "long draft", overlong, ATTN_FAULT_DRAFT, [](RecurLayer& layer) {
      *layer.is_draft->host(1) = 1;
      if (layer.accepted) layer.accepted->set(1, 1);
    });
  }
}

ATTN_TEST(reports_a_bad_parent_or_column) {
  for (const int32_t parent : {-1, 2}) {
    RecurLayer tree(target, three_drafts(Drafts::kApart));
    tree.parents->set(3 + 2, parent);
    tree.upload();
    expect_fault(target, tree.try_step(), tree.status, ATTN_FAULT_DRAFT, 1);
  }
  RecurLayer columns(target, three_drafts(Drafts::kInColumns));
  columns.slots->set(columns.slots_stride() + 2, 9);
  columns.upload();
  expect_fault(target, columns.try_step(), columns.status, ATTN_FAULT_SLOT, 1);
}

ATTN_TEST(follows_only_its_own_schedule) {
  RecurLayer layer(target, small_case({{1}, {2}}));
  const auto expect_refusal = [&] {
    attn_status ran = ATTN_OK;
    target.finish([&] { ran = layer.run(target.stream()); });
    expect_fault(target, ran, layer.status, ATTN_FAULT_WORKSPACE, 0);
    layer.download();
    expect(layer.state.array().bytes() == layer.state_before, "the state was changed");
  };
  expect_refusal();
  RecurLayer other(target, small_case({{1}}));
  other.args.workspace = layer.args.workspace;
  other.step();
  expect_refusal();
}

// The guards around every buffer are checked when a test ends.
ATTN_TEST(survives_scrambled_metadata) {
  Random random(3);
  for (const Drafts drafts : {Drafts::kInColumns, Drafts::kApart}) {
    const RecurCase c = three_drafts(drafts);
    RecurLayer layer(target, c);
    for (int round = 0; round < repetitions(target, 40, 40); ++round) {
      layer.load(c.requests);
      for (const ArrayPtr& array :
           {layer.q_offsets, layer.kv_lens, layer.slots, layer.accepted, layer.parents}) {
        for (int64_t i = 0; array && i < array->size(); ++i) {
          if (!random.chance(0.15)) continue;
          array->set(i, random.pick({random.between(-2, 12), INT32_MIN, INT32_MAX}));
        }
      }
      layer.upload();
      const attn_status result = layer.try_step();
      expect(result == ATTN_OK || result == ATTN_ERROR_METADATA, attn_status_name(result));
    }
    layer.status.take();
    layer.state.array().poison();
    layer.load(c.requests);
    step_and_expect_right(layer);
  }
}

}  // namespace
}  // namespace attn::test
