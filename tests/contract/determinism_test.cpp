// The same inputs give the same bits, and with batch invariance so does the same request.
#include "src/verify/random_case.h"

#include "tests/contract/test.h"

#include <cfenv>

namespace attn::test {
namespace {

std::vector<uint8_t> bits_of(const Layer& layer, int32_t first_token, int32_t tokens) {
  std::vector<uint8_t> bits = layer.out.bits(first_token, tokens);
  if (!layer.lse) return bits;
  const std::vector<uint8_t> lse = layer.lse.bits(first_token, tokens);
  bits.insert(bits.end(), lse.begin(), lse.end());
  return bits;
}

ATTN_TEST(same_inputs_give_the_same_bits) {
  for (int seed = 0; seed < repetitions(target, 30, 12); ++seed) {
    const Case c =
        random_case(target, seed % 2 == 0 ? ATTN_PHASE_DECODE : ATTN_PHASE_PREFILL, 500 + seed);
    variant(std::format("seed {}", seed), [&] {
      Layer layer(target, c);
      layer.step();
      const std::vector<uint8_t> first = bits_of(layer, 0, layer.num_tokens);
      for (int repeat = 0; repeat < 3; ++repeat) {
        device_fill(target.device(), layer.args.workspace, repeat * 0x55,
                    layer.args.workspace_bytes);
        layer.poison_outputs();
        layer.step();
        expect(bits_of(layer, 0, layer.num_tokens) == first, "the bits changed\n" + describe(c));
      }
    });
  }
}

ATTN_TEST(rounding_mode_of_the_program_changes_no_bits) {
  Case c{.requests = {{1, 700}, {40, 90}}};
  c.plan.out_dtype = ATTN_DTYPE_F32;
  Layer layer(target, c);
  layer.step();
  const std::vector<uint8_t> usual = bits_of(layer, 0, layer.num_tokens);
  const attn_plan_desc desc = plan_desc_of(c);
  for (const int mode : {FE_UPWARD, FE_DOWNWARD}) {
    attn_plan* plan = nullptr;
    std::fesetround(mode);
    require(attn_plan_create(target.backend(), &desc, &plan));
    layer.plan.reset(plan, attn_plan_destroy);
    layer.step();
    expect(std::fegetround() == mode, "the library changed the rounding mode");
    std::fesetround(FE_TONEAREST);
    expect(bits_of(layer, 0, layer.num_tokens) == usual, "the bits changed");
  }
}

// Prefill has less work than workers, or more, and runs alone or beside decode.
ATTN_TEST(one_schedule_serves_many_runs) {
  for (const int32_t prompts : {1, 150}) {
    for (const int32_t decodes : {0, 1}) {
      Case c{.requests = std::vector<Request>(prompts, {20, 30})};
      c.requests.push_back({decodes, 700});
      variant(std::format("{} prompts and {} decodes", prompts, decodes), [&] {
        Layer layer(target, c);
        layer.step();
        for (int repeat = 0; repeat < 2; ++repeat) {
          layer.poison_outputs();
          target.finish([&] { require(layer.run(target.stream())); });
          layer.download_outputs();
          expect_right(layer, {.effort = 0.25});
        }
      });
    }
  }
}

// Each request runs alone in a plan that just fits it, and then among others in a roomy one, at
// another place, in other pages and with prefix hints.
void expect_invariant(Target& target, Case c, std::vector<Request> requests) {
  c.plan.batch_invariant = 1;
  c.multiprocessors = 132;
  for (size_t r = 0; r < requests.size(); ++r) requests[r].seed = r + 1;

  Case crowd = c;
  crowd.requests = requests;
  crowd.requests.insert(crowd.requests.begin(), {{1, 600}, {1, 700}, {70, 200}});
  crowd.requests.resize(crowd.requests.size() + 40, {1, 33});
  crowd.prefixes = {{2, 512}};
  crowd.plan.shared_prefixes = 1;
  crowd.plan.max_requests = 300;
  crowd.plan.max_tokens = crowd.plan.max_query_len = 2048;
  crowd.plan.max_kv_len = 1 << 17;
  crowd.layout.rows_before = 3;
  expect_right(target, crowd, [&](Layer& together) {
    for (size_t r = 0; r < requests.size(); ++r) {
      c.requests = {requests[r]};
      Layer alone(target, c);
      alone.step();
      const int32_t q_len = requests[r].q_len;
      expect(bits_of(alone, 0, q_len) == bits_of(together, together.q_begins[r + 3], q_len),
             std::format("request {}:{} has other bits alone", q_len, requests[r].kv_len));
    }
  });
}

ATTN_TEST(invariant_requests_ignore_their_batch) {
  expect_invariant(target, {},
                   {{1, 1}, {1, 300}, {1, 9000}, {4, 2500}, {16, 900}, {30, 4000}, {260, 700}});
}

ATTN_TEST(invariance_holds_with_other_features) {
  const std::vector<Request> requests{{1, 1500}, {3, 700}, {40, 300}};
  Case windowed{.name = "window and sinks", .sinks = ATTN_DTYPE_F32};
  windowed.plan.dim_qk = 64;
  windowed.plan.window = 400;
  expect_invariant(target, windowed, requests);

  Case fp8{.name = "FP8 cache"};
  fp8.plan.kv_dtype = target.fp8();
  expect_invariant(target, fp8, requests);
  fp8.name = "FP8 arithmetic";
  fp8.plan.q_dtype = target.fp8();
  expect_invariant(target, fp8, requests);

  Case sparse{.name = "sparse"};
  sparse.plan.top_k = 8;
  sparse.plan.block_size = 64;
  expect_invariant(target, sparse, requests);
  sparse.name = "sparse prompts";
  sparse.plan.block_size = 128;
  expect_invariant(target, sparse, {{127, 700}, {128, 700}, {200, 1500}});

  Case mla{.name = "MLA"};
  use_mla(mla, 16);
  expect_invariant(target, mla, {{1, 1500}, {3, 700}});
}

}  // namespace
}  // namespace attn::test
