// The ends of the range: tiny scales, the largest values, large FP8 logits and very long sums.
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

double noise(Element e, uint64_t tensor) {
  const auto place = static_cast<uint64_t>(e.token) << 32 | e.head << 16 | e.d;
  return Random(Random::seed_of({tensor, place})).normal();
}

void set_scale(const Tensor& tensor, double scale) {
  if (!tensor.scales) return;
  tensor.scales->set(0, scale);
  tensor.scales->upload();
}

// Dynamic quantisation of a batch of zeros gives such scales. The product of two may underflow.
void expect_tiny_scales_work(Target& target, Case c, bool zeros) {
  if (zeros) c.q = c.k = zero;
  variant(c.name + (zeros ? ", all zero" : ""), [&] {
    Layer layer(target, c);
    for (const double scale : {2e-15, 3e-19, 1e-25}) {
      variant(std::format("scales of {:g}", scale), [&] {
        set_scale(layer.q, scale);
        set_scale(layer.kv.k, scale);
        if (is_mla(c)) set_scale(layer.kv.v, scale);
        layer.step();
        expect_right(layer, {.effort = 0.02});
      });
    }
  });
}

ATTN_TEST_THAT_RUNS(kUnsanitized, tiny_fp8_scales_give_the_mean_of_v) {
  for (const Case& path : every_path(300)) {
    for (const attn_dtype q : {attn_dtype{ATTN_DTYPE_BF16}, target.fp8()}) {
      for (const bool zeros : {true, false}) {
        expect_tiny_scales_work(target, with_types(path, q, target.fp8()), zeros);
      }
    }
  }
}

// Beside each key of weight 1 are 15 whose weight, 0.50027, rounds up in fp16 by almost 2^-11 of
// itself. That must not carry the mean past the type's largest value.
ATTN_TEST(largest_fp16_values_stay_finite) {
  for (const Case& path : every_path(600)) {
    Case c = with_types(path, ATTN_DTYPE_F16, ATTN_DTYPE_F16);
    const int32_t last = c.plan.dim_qk - 1;
    c.plan.scale = -std::log(0.50027F);
    c.q = [=](Element e) { return e.d == last ? 1 : 0; };
    c.v = [](Element e) { return e.d % 2 == 0 ? 65504 : -65504; };
    c.k = [last, v = c.v](Element e) { return e.d < last ? v(e) : (e.token % 16 == 0 ? 0 : -1); };
    expect_right(target, c);
  }
}

// One value of each head puts all logits near `logit`, and the others spread them by about 1.
Case with_logits_near(Case c, double logit) {
  constexpr double kLarge = 192;
  c.layout.scaling = Scaling::kNone;
  c.plan.scale = static_cast<float>(std::fabs(logit) / (kLarge * kLarge));
  const int32_t last = c.plan.dim_qk - 1;
  const double spread = 1 / std::sqrt(c.plan.scale * std::sqrt(last));
  c.q = [=](Element e) { return e.d == last ? kLarge : spread * noise(e, 'q'); };
  c.k = [=](Element e) {
    return e.d == last ? std::copysign(kLarge, logit) : spread * noise(e, 'k');
  };
  return c;
}

// Only an FP8 Q allows an error that grows with the logits.
ATTN_TEST_THAT_RUNS(kUnsanitized, error_of_large_fp8_logits_is_bounded_by_their_size) {
  for (const Case& path : every_path(200)) {
    if (path.multiprocessors > 1 || path.plan.softcap > 0 || path.sinks != ATTN_DTYPE_DEFAULT)
      continue;
    for (const double logit : {100.0, -100.0, -1000.0}) {
      variant(std::format("logits near {:g}", logit), [&] {
        const Case large = with_logits_near(path, logit);
        expect_right(target, with_types(large, ATTN_DTYPE_BF16, target.fp8()));
        const Case c = with_types(large, target.fp8(), target.fp8());
        variant(c.name, [&] {
          Layer layer(target, c);
          layer.step();
          const Verdict verdict = verify(layer, {.detailed = false});
          expect_near(verdict.error, 0, verdict.tolerance + std::fabs(logit) / 1000, "the error");
        });
      });
    }
  }
}

// The first request's pages repeat up to a million keys. That leaves its output as it was.
void expect_right_when_repeated(Target& target, Case c) {
  constexpr int32_t kKeys = 1 << 20;
  c.requests.resize(1);
  c.plan.causal = 0;
  c.plan.max_kv_len = kKeys;
  Layer layer(target, c);
  const std::vector<int32_t>& pages = layer.placements[0].pages();
  std::vector<double> entries(kKeys / c.plan.page_size);
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = pages[i % pages.size()];
  const Array repeated(target, "repeated pages", ATTN_DTYPE_I32, entries);
  repeated.bind(layer.table->table.pages, layer.table->table.pages_bytes);
  layer.table->table.columns = repeated.size();
  layer.kv_lens->set(0, kKeys);
  layer.kv_lens->upload();
  layer.step();
  const double repeats = static_cast<double>(kKeys) / c.requests[0].kv_len;
  for (int32_t i = 0; i < layer.lse.array->size(); ++i) {
    layer.lse.array->set(i, layer.lse.array->get(i) - std::log(repeats));
  }
  expect_right(layer, {.effort = 0.2});
}

// Tensor cores truncate their sums, which adds up where the values share a sign.
ATTN_TEST_THAT_RUNS(kUnsanitized, values_of_mean_1_hold_over_a_million_keys) {
  for (const Case& path : every_path(1024)) {
    if (path.plan.alibi != 0 || path.plan.top_k > 0) continue;
    for (const attn_dtype dtype :
         std::array<attn_dtype, 3>{ATTN_DTYPE_F16, ATTN_DTYPE_BF16, target.fp8()}) {
      // The CPU has one instance for all sizes and types. Only MLA has its own sums for FP8.
      if (!target.is_gpu() && (path.plan.dim_qk != 64 || dtype != ATTN_DTYPE_F16)) continue;
      if (dtype == target.fp8() && !is_mla(path)) continue;
      Case c = with_types(path, dtype == target.fp8() ? ATTN_DTYPE_F16 : dtype, dtype);
      c.sinks = ATTN_DTYPE_DEFAULT;
      (is_mla(c) ? c.k : c.v) = [](Element e) { return 1 + noise(e, 'v'); };
      // Such a plan never splits prefill.
      c.plan.batch_invariant = c.multiprocessors == 1 && c.requests[0].q_len > 4 ? 1 : 0;
      variant(c.name, [&] { expect_right_when_repeated(target, c); });
    }
  }
}

}  // namespace
}  // namespace attn::test
