// Prompts that are long enough for a GPU to take in chunks, at the head size of real models.
#include "tests/contract/recur_fixture.h"

namespace attn::test {
namespace {

// Calls test(case) for Gated DeltaNet and for KDA.
void for_each_kind(const RecurCase& c, const std::function<void(const RecurCase&)>& test) {
  test(c);
  test(as_kda(c));
}

void expect_each_kind_right(Target& target, const RecurCase& base) {
  for_each_kind(base, [&](const RecurCase& c) { expect_right(target, c); });
}

RecurCase prompts(std::vector<RecurRequest> requests) {
  RecurCase c{.requests = std::move(requests)};
  c.plan.k_heads = 1;
  c.plan.v_heads = 2;
  return c;
}

ATTN_TEST(takes_any_lengths_in_a_mixed_batch) {
  RecurCase c = prompts({{1}, {64}, {65, true}, {0}, {.tokens = 70, .skipped = true}, {95}, {2}});
  c.first_row = 3;
  c.padding_rows = 5;
  expect_each_kind_right(target, c);
  const RecurLayer layer(target, c);
  auto desc = sized<attn_recur_desc>();
  require(attn_recur_plan_describe(layer.plan.get(), &desc));
  expect((desc.prefill_kernel != nullptr) == target.is_gpu(), "only a GPU has a prefill kernel");
  if (!target.emulated()) expect_right(target, prompts(std::vector<RecurRequest>(40, {81})));
}

// On Hopper a few prompts get several blocks for each head, and many get one.
ATTN_TEST_THAT_RUNS(kUnsanitized, gives_a_prompt_the_same_bits_among_few_and_many) {
  const int32_t tokens = target.emulated() ? 70 : 1000;
  RecurCase c = prompts({{tokens}, {1}, {tokens / 3, true}});
  c.plan.batch_invariant = 1;
  for_each_kind(c, [&](RecurCase kind) {
    expect_right(target, kind);
    RecurLayer few(target, kind);
    kind.requests.resize(target.emulated() ? 4 : 30, {64});
    RecurLayer many(target, kind);
    few.step();
    many.step();
    const int32_t rows = tokens + 1 + tokens / 3;
    expect(few.out.bits(0, rows) == many.out.bits(0, rows), "the outputs differ");
  });
}

ATTN_TEST(takes_each_type_and_layout) {
  RecurCase c = prompts({{70}});
  for (const auto& [dtype, state_dtype] : {std::pair{ATTN_DTYPE_F16, ATTN_DTYPE_F32},
                                           {ATTN_DTYPE_F16, ATTN_DTYPE_F16},
                                           {ATTN_DTYPE_BF16, ATTN_DTYPE_BF16}}) {
    c.plan.dtype = dtype;
    c.plan.state_dtype = state_dtype;
    c.layout = {.paged = !c.layout.paged, .channels_first = c.layout.paged, .first_slot = 1};
    expect_each_kind_right(target, c);
  }
  c.plan.conv_width = 0;
  c.fused = false;
  c.order = Order::kHeadMajor;
  expect_each_kind_right(target, c);
}

ATTN_TEST(leaves_a_long_draft_to_the_other_kernel) {
  RecurCase c = prompts({{.tokens = 65, .accepted = 2}, {66}});
  c.plan.v_heads = 1;
  c.plan.max_draft_len = 65;
  c.drafts = Drafts::kInColumns;
  expect_right(target, c);
}

ATTN_TEST(stays_right_with_extreme_gates) {
  struct Gates {
    const char* name;
    double bias, a_log, b;
  };
  for (const Gates& gates : {Gates{"no decay", -200, 0, 0},
                             {"decay of e^-20", 20, 0, 0},
                             {"decay to 0", 3000, 5, 0},
                             {"beta 1", -8, 0, 200},
                             {"beta near 0", -3, 0, -25},
                             {"beta 0", -5, 0, -200}}) {
    RecurCase c = prompts({{target.emulated() ? 64 : 300}});
    c.name = gates.name;
    c.requests[0].is_new = gates.b == -25;
    c.bias_mean = gates.bias;
    c.a_log_mean = gates.a_log;
    c.b_mean = gates.b;
    expect_each_kind_right(target, c);
  }
}

ATTN_TEST(takes_values_far_outside_the_range_of_fp16) {
  for (const double size : {1e-25, 1e-9, 1e7, 1e25}) {
    RecurCase c = prompts({{80, size < 1}});
    c.plan.conv_width = 0;
    RecurLayer layer(target, c);
    for (int32_t i = 0; i < 80 * 2 * 128; ++i) {
      const auto [token, head, d] = std::array{i / 256, i / 128 % 2, i % 128};
      layer.v.set(token, head, d, size * layer.v.get(token, head, d));
    }
    layer.upload();
    variant(std::format("size {:g}", size), [&] { step_and_expect_right(layer); });
  }
}

ATTN_TEST(passes_on_a_nan_only_to_what_depends_on_it) {
  constexpr int32_t kToken = 41;
  for (Tensor RecurLayer::* input :
       {&RecurLayer::q, &RecurLayer::k, &RecurLayer::v, &RecurLayer::a, &RecurLayer::b}) {
    for_each_kind(prompts({{66}}), [&](const RecurCase& c) {
      RecurLayer layer(target, c);
      (layer.*input).set(kToken, 0, 0, NAN);
      layer.upload();
      step_and_expect_right(layer);
      expect(std::isnan(layer.out.get(kToken, 0, 0)), "the NaN did not reach its token's output");
    });
  }
}

}  // namespace
}  // namespace attn::test
