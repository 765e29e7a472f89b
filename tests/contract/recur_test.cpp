// What attn_recur computes, and where it keeps its state.
#include "tests/contract/recur_fixture.h"

namespace attn::test {
namespace {

// With k along an axis, no convolution and beta 1/2, the state's first column goes from s to
// decay * s / 2 + v / 2. This pins the reference too, since the other tests trust it.
ATTN_TEST(follows_a_recurrence_worked_by_hand) {
  RecurCase c{.requests = {{3, true}}};
  c.plan = {sizeof c.plan, 1, 1, 8, 8, ATTN_DTYPE_F32};
  c.plan.scale = 2;
  RecurLayer layer(target, c);
  for (Array* weight : {layer.a_log.get(), layer.dt_bias.get()}) {
    weight->set(0, 0);
    weight->upload();
  }
  for (int32_t t = 0; t < 3; ++t) {
    for (int32_t d = 0; d < 8; ++d) {
      layer.q.set(t, 0, d, d == 0 ? 30 : d == 1 ? 40 : 0);
      layer.k.set(t, 0, d, d == 0 ? 70 : 0);
      layer.v.set(t, 0, d, 16 * d);
    }
    layer.a.set(t, 0, 0, 0);  // exp(-softplus(0)) is 1/2.
    layer.b.set(t, 0, 0, 0);
  }
  layer.upload();
  step_and_expect_right(layer);
  const std::array<double, 3> column = {8, 10, 10.5};
  for (int32_t t = 0; t < 3; ++t) {
    expect_near(layer.out.get(t, 0, 3), 3 * column[t] * 0.6 * 2, 1e-4, "an output");
  }
}

ATTN_TEST(serves_each_kind_of_layer_in_a_mixed_batch) {
  const RecurCase gdn{.name = "mixed", .requests = mixed_requests(target)};
  RecurCase bounded = as_kda(gdn);
  bounded.plan.gate_bound = 5;
  RecurCase convolved = gdn;
  convolved.plan.conv_width = 0;
  for (const RecurCase& c : {gdn, as_kda(gdn), bounded, convolved}) expect_right(target, c);
}

ATTN_TEST(takes_each_type_of_inputs_and_state) {
  for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32}) {
    for (const attn_dtype state_dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32}) {
      RecurCase c{.requests = {{1}, {5, true}, {2}}, .gate_dtype = dtype};
      c.plan.dtype = dtype;
      c.plan.state_dtype = state_dtype;
      expect_right(target, state_dtype == dtype ? as_kda(c) : c);
    }
  }
}

ATTN_TEST(takes_the_engines_layouts) {
  const std::array<std::pair<const char*, SlotLayout>, 4> layouts{{
      {"vLLM", {.paged = true, .first_slot = 1}},
      {"vLLM, transposed", {.paged = true, .channels_first = true, .first_slot = 1}},
      {"SGLang's GDN", {.channels_first = true}},
      {"SGLang's KDA", {}},
  }};
  for (const auto& [name, layout] : layouts) {
    const std::vector<RecurRequest> requests = {{1}, {4, true}, {.tokens = 1, .skipped = true}};
    expect_right(target, RecurCase{.name = name, .requests = requests, .layout = layout});
  }
}

ATTN_TEST(takes_any_head_sizes_and_strides) {
  for (const auto& [dim_k, dim_v] : {std::pair(8, 8), {96, 192}, {72, 40}, {5, 3}, {200, 17}}) {
    if (target.is_gpu() && dim_v % 8 != 0) continue;
    for (const Order order : {Order::kSlice, Order::kHeadMajor}) {
      RecurCase c{.requests = {{1}, {5, true}}, .fused = false, .order = order};
      c.plan = {sizeof c.plan, 3, 1, dim_k, dim_v, ATTN_DTYPE_F32};
      c.plan.conv_width = 4;
      c.plan.channel_gates = order == Order::kSlice ? 1 : 0;
      c.index_dtype = ATTN_DTYPE_I64;
      expect_right(target, c);
    }
  }
}

ATTN_TEST(clears_padding_rows_unless_it_keeps_them) {
  for (const bool keep : {false, true}) {
    for (RecurCase c : {small_case({{1}, {2}}), small_case({})}) {
      c.first_row = 2;
      c.padding_rows = 37;
      c.keep_padding = keep;
      expect_right(target, c);
    }
  }
}

ATTN_TEST(serves_many_requests) {
  RecurCase c = small_case({});
  c.plan.v_heads = 2;
  c.plan.k_heads = 1;
  c.plan.max_requests = 400;
  for (int32_t r = 0; r < 300; ++r) c.requests.push_back({r % 3, r % 5 == 0, r % 7 == 0});
  expect_right(target, c);
  if (target.emulated()) return;
  c.plan.dim_k = c.plan.dim_v = 128;  // Hopper has a kernel of its own for these.
  expect_right(target, c);
}

ATTN_TEST(continues_every_request_without_kv_lens) {
  RecurLayer layer(target, small_case({{1}, {3}}));
  layer.batch.kv_lens = nullptr;
  step_and_expect_right(layer);
}

ATTN_TEST(gives_the_same_results_for_a_prompt_cut_anywhere) {
  std::vector<int32_t> pieces = {1, 1, 2, 3, 1, 5};
  if (!target.emulated()) pieces.insert(pieces.end(), {63, 64, 65, 2, 130});
  int32_t length = 0;
  for (const int32_t piece : pieces) length += piece;
  const RecurCase gdn{.requests = {{length, true}}};
  for (const RecurCase& c : {gdn, as_kda(gdn)}) {
    RecurLayer whole(target, c);
    RecurLayer cut(target, c);
    step_and_expect_right(whole);
    int32_t done = 0;
    for (const int32_t piece : pieces) {
      cut.load({{piece, done == 0}});
      step_and_expect_right(cut);
      for (int32_t t = 0; t < piece; ++t, ++done) {
        double errors = 0;
        double squares = 0;
        for (int32_t i = 0; i < c.plan.v_heads * 128; ++i) {
          const double want = whole.out.get(done, i / 128, i % 128);
          errors += std::pow(cut.out.get(t, i / 128, i % 128) - want, 2);
          squares += want * want;
        }
        expect_near(std::sqrt(errors / squares), 0, 5e-3,
                    std::format("the change of token {}", done));
      }
    }
  }
}

// ---- Drafts ----

// Each step starts from what the one before it stored, beside requests that are no drafts.
ATTN_TEST(drafts_in_columns_start_from_the_accepted_token) {
  for (const attn_dtype dtype : {ATTN_DTYPE_F32, ATTN_DTYPE_BF16}) {
    RecurCase c{.requests = {{5, true}, {2, true}}, .drafts = Drafts::kInColumns};
    c.layout = {.paged = true, .channels_first = dtype == ATTN_DTYPE_BF16, .first_slot = 1};
    c.plan.state_dtype = dtype;
    c.plan.max_draft_len = 4;
    c.plan.max_requests = 3;
    c.plan.max_tokens = 12;
    RecurLayer layer(target, dtype == ATTN_DTYPE_F32 ? c : as_kda(c));
    step_and_expect_right(layer);
    const auto draft = [](int32_t tokens, int32_t accepted) {
      return RecurRequest{.tokens = tokens, .accepted = accepted};
    };
    const std::vector<std::vector<RecurRequest>> steps = {
        {draft(4, 1), {2}, {.tokens = 4, .skipped = true, .accepted = 1}},
        {draft(4, 4), draft(3, 1), {5, true}},
        {draft(1, 2), draft(4, 3), {1}},
        {draft(2, 1), draft(1, 4), draft(4, 1)}};
    for (const std::vector<RecurRequest>& requests : steps) {
      layer.load(requests);
      step_and_expect_right(layer);
    }
  }
}

ATTN_TEST(drafts_in_columns_store_nothing_in_a_skipped_slot) {
  RecurCase c = small_case({{.tokens = 3, .accepted = 1}});
  c.drafts = Drafts::kInColumns;
  c.plan.max_draft_len = 3;
  c.layout.first_slot = 1;
  RecurLayer all(target, c);
  all.args.is_draft = nullptr;
  step_and_expect_right(all);
  RecurLayer some(target, c);
  some.slots->set(1, 0);
  some.upload();
  some.step();
  Slots::Bytes expected = some.state_before;
  all.state.copy_recurrent(expected, all.slot_of(0, 0));
  all.state.copy_recurrent(expected, all.slot_of(0, 2));
  for (int32_t row = 0; row < 3; ++row) all.state.copy_history(expected, all.slot_of(0), row);
  expect(some.state.array().bytes() == expected, "the other columns differ, or a slot was touched");
  expect(some.out.bits(0, 3) == all.out.bits(0, 3), "the outputs differ");
}

ATTN_TEST(drafts_apart_follow_chains_and_trees) {
  RecurCase c{.requests = {{.tokens = 3, .accepted = 1},
                           {.tokens = 8, .accepted = 1, .parents = {-1, 0, 0, 1, 2, 3, 1, 5}},
                           {2},
                           {.tokens = 3, .is_new = true, .accepted = 1, .parents = {-1, 0, 0}},
                           {.tokens = 2, .skipped = true, .accepted = 1}},
              .drafts = Drafts::kApart,
              .layout = {.channels_first = true}};
  c.plan.max_draft_len = 8;
  expect_right(target, c);
  expect_right(target, as_kda(c));

  c.requests = {{.tokens = 4, .accepted = 1}};
  RecurLayer chain(target, c);
  chain.args.parents = nullptr;
  chain.args.is_draft = nullptr;
  step_and_expect_right(chain);
}

// ---- Ranges and accuracy ----

ATTN_TEST(passes_on_a_nan_only_to_what_depends_on_it) {
  for (Tensor RecurLayer::* input :
       {&RecurLayer::q, &RecurLayer::k, &RecurLayer::v, &RecurLayer::a, &RecurLayer::b}) {
    RecurLayer layer(target, small_case({{2}, {6}, {1}}));
    (layer.*input).set(3, 0, 0, NAN);
    layer.upload();
    step_and_expect_right(layer);
    expect(std::isnan(layer.out.get(3, 0, 0)), "the NaN did not reach its token's output");
  }
}

ATTN_TEST(stays_right_with_extreme_gates) {
  struct Gates {
    const char* name;
    double bias, a_log, b;
  };
  for (const Gates& gates : {Gates{"no decay", -200, 0, 0},
                             {"decay near 1", -14, 0, 0},
                             {"decay of e^-20", 20, 0, 0},
                             {"decay to 0", 3000, 5, 0},
                             {"beta 1", -3, 0, 200},
                             {"beta 0", -3, 0, -200}}) {
    RecurCase c = small_case({{target.emulated() ? 12 : 200}, {1}});
    c.name = gates.name;
    c.plan.dtype = ATTN_DTYPE_F32;
    c.bias_mean = gates.bias;
    c.a_log_mean = gates.a_log;
    c.b_mean = gates.b;
    expect_right(target, c);
    expect_right(target, as_kda(c));
    c.plan.gate_bound = 5;
    expect_right(target, as_kda(c));
  }
}

ATTN_TEST(gives_zeros_for_a_new_request_of_zeros) {
  RecurLayer layer(target, small_case({{2, true}}));
  std::fill_n(layer.q.array->host(), layer.q.array->bytes().size(), 0);
  layer.upload();
  step_and_expect_right(layer);
  expect_near(layer.out.get(1, 0, 0), 0, 0, "an output");
}

ATTN_TEST_THAT_RUNS(kUnsanitized, keeps_its_bound_over_131072_tokens) {
  // A real GPU gets a whole head of a model. The emulated one would take minutes.
  RecurCase c{.name = "usual gates", .requests = {{target.emulated() ? 1024 : 131072, true}}};
  c.plan.v_heads = c.plan.k_heads = 1;
  if (!target.is_gpu() || target.emulated()) c.plan.dim_k = 16;
  expect_right(target, c);

  c.name = "a memory as long as the prompt";
  c.bias_mean = -13;
  c.b_mean = -8;
  c.plan.dtype = ATTN_DTYPE_F16;
  c.plan.scale = 64;  // The first outputs would otherwise be subnormal.
  expect_right(target, c);

  c.name = "decay of e^-20 in some channels, and near 1 in the others";
  c.plan.dtype = ATTN_DTYPE_BF16;
  c.plan.channel_gates = 1;
  c.b_mean = 0;
  variant(c.name, [&] {
    RecurLayer layer(target, c);
    for (int32_t d = 0; d < c.plan.dim_k; d += 2) layer.dt_bias->set(d, 20);
    layer.dt_bias->upload();
    step_and_expect_right(layer);
  });
}

ATTN_TEST(is_right_in_random_cases) {
  const int cases = target.emulated() ? 40 : repetitions(target, 300, 80);
  for (int seed = 1; seed <= cases; ++seed) {
    expect_right(target, random_recur_case(seed, target.emulated() ? 8 : 100));
  }
}

}  // namespace
}  // namespace attn::test
