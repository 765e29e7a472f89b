// Runs the portable kernel's source on emulated devices, against the float64 reference.
//
// usage: test_emulation [RANDOM_CASES [FIRST_SEED]]
#include <algorithm>
#include <cstdlib>

#include "src/verify/random_case.h"
#include "tests/portable/emulated_device.h"

namespace attn::test {
namespace {

struct Configuration {
  const char* name;
  StandInDevice device;
  int32_t shared_memory_bytes;
};

constexpr auto kConfigurations = std::to_array<Configuration>({
    {"32 lanes, 227 KB", kLanes32, 0},
    {"32 lanes, 99 KB", kLanes32, 99 << 10},
    {"32 lanes, 56 KB", kLanes32, 56 << 10},
    {"gfx90a", kGfx90a, 0},
    {"gfx942", kGfx942, 0},
});

int random_cases = 12;
int first_seed = 1;

// Every instance, in both phases, with whole and split items, and with tiles that end early.
void check_every_shape(Target& target) {
  for (const int32_t dim_qk : {64, 128, 192, 256, 320, 512, 576}) {
    for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
      Case c;
      c.plan.kv_heads = 1;
      c.plan.dim_qk = dim_qk;
      if (dim_qk == 192) use_mla_prefill(c);
      if (dim_qk == 320 || dim_qk == 576) use_mla(c, 4, dim_qk);
      c.plan.q_dtype = dtype;
      c.requests = {{1, 300}, {37, 70}, {7, 100}, {1, 0}};
      expect_right(target, c);
      if (dim_qk != 128 && dim_qk != 256) continue;
      c.plan.out_dtype = ATTN_DTYPE_F32;  // Which no plain instance writes.
      expect_right(target, c);
    }
  }
}

// The plain instances have their own masks and copies, and leave Q in two parts to the general
// ones.
void check_plain_options(Target& target) {
  const auto check = [&](const char* name, auto set) {
    Case c{.name = name, .requests = {{1, 200}, {3, 300}, {50, 180}}};
    c.plan.kv_heads = 1;
    set(c);
    expect_right(target, c);
  };
  check("window", [](Case& c) { c.plan.window = 130; });
  check("chunks", [](Case& c) { c.plan.chunk_size = 150; });
  check("no mask", [](Case& c) { c.plan.causal = 0; });
  check("int64 table", [](Case& c) { c.layout.index_dtype = ATTN_DTYPE_I64; });
  check("ragged", [](Case& c) { c.plan.page_size = 0; });
  check("K and V in one row", [](Case& c) { c.layout.kv = KvLayout::kPackedRows; });
  check("two parts", [](Case& c) { c.layout.rope_dim = 64; });
}

// A row's maximum rises every few steps, and grows past kModestLogit on the way.
void check_rising_logits(Target& target) {
  Case c{.requests = {{1, 600}, {20, 600}}, .multiprocessors = 1};
  c.plan.kv_heads = 1;
  c.plan.scale = 1;
  c.q = [](Element e) { return e.d == 0 ? (e.head + 1) / 8.0 : 0; };
  c.k = [](Element e) { return e.token - e.token % 150; };
  expect_right(target, c);
}

// With one key the output is V itself, which here holds every finite code.
void check_every_fp8_value(Target& target) {
  for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
    Case c;
    c.plan.q_heads = c.plan.kv_heads = 1;
    c.plan.dim_qk = 256;
    c.plan.q_dtype = dtype;
    c.plan.kv_dtype = target.fp8();
    c.plan.out_dtype = ATTN_DTYPE_F32;
    c.layout.scaling = Scaling::kNone;
    c.requests = {{1, 1}};
    c.v = [&](Element element) {
      const auto code = static_cast<uint8_t>(element.d);
      const double value = ref_load(&code, target.fp8(), 0);
      return std::isnan(value) ? 0 : value;
    };
    Layer layer(target, c);
    layer.step();
    assert_true(verify(layer).error == 0);
  }
}

// Q, K, V and the output in the device's own FP8, each with its scales.
void check_fp8_throughout(Target& target) {
  for (const Scaling scaling : {Scaling::kPerTensor, Scaling::kPerHead}) {
    Case c;
    c.plan.q_dtype = c.plan.kv_dtype = c.plan.out_dtype = target.fp8();
    c.layout.scaling = scaling;
    c.requests = {{70, 100}, {1, 200}};
    expect_right(target, c);
  }
}

// Key 0 outscores each other key by about `gap`.
Case with_one_large_logit(std::vector<Request> requests, double gap, double spread) {
  Case c{.requests = std::move(requests), .multiprocessors = 1};
  c.plan.kv_heads = 1;
  c.plan.dim_qk = 64;
  c.plan.q_dtype = ATTN_DTYPE_F16;
  c.plan.scale = 1;
  c.q = [](Element e) { return e.d == 0 ? 1 : 0; };
  c.k = [=](Element e) { return e.token == 0 ? gap : spread * Random(e.token).normal(); };
  return c;
}

// All of the output comes from weights that are below fp16's normal range, which gfx90a flushes.
void check_small_weights(Target& target) {
  for (const double gap : {11.0, 15.0}) {
    Case c = with_one_large_logit({{1, 300}, {20, 300}}, gap, 0.5);
    c.v = [](Element e) { return e.token == 0 ? 0 : 1000; };
    expect_right(target, c);
  }
}

// Each matrix instruction adds less than the last place of its sum.
void long_sums_are_not_truncated(void** /*state*/) {
  Target target(emulated(kLanes32));
  Case c = with_one_large_logit({{9, 200'000}}, 18.8, 0);
  c.plan.batch_invariant = 1;  // No splits.
  c.v = [](Element) { return 1; };
  expect_right(target, c);
}

// Most weights are 0.50027, which fp16 rounds up by almost 2^-11 of itself.
void check_largest_fp16_values(Target& target) {
  Case c{.requests = {{1, 600}, {7, 300}, {40, 40}}, .v = [](Element) { return 65504; }};
  c.plan.q_dtype = ATTN_DTYPE_F16;
  c.plan.scale = -std::log(0.50027F);
  c.q = [](Element e) { return e.d == 0 ? 1 : 0; };
  c.k = [](Element e) { return e.token % 16 == 0 ? 0 : -1; };
  expect_right(target, c);
}

// The product of the scales underflows.
void check_tiny_scales(Target& target) {
  for (const int32_t options : {0, 1}) {
    Case c{.requests = {{1, 70}, {20, 70}}};
    c.plan.q_dtype = target.fp8();
    c.plan.alibi = options;
    c.plan.softcap = static_cast<float>(30 * options);
    Layer layer(target, c);
    for (const ArrayPtr& scales : {layer.q.scales, layer.kv.k.scales}) {
      scales->set(0, 1e-25);
      scales->upload();
    }
    layer.step();
    expect_verified(layer);
  }
}

// Whole tiles and splits have only NaN scores.
void check_nan_shows(Target& target) {
  Case c{.requests = {{1, 600}, {20, 200}}};
  c.plan.kv_heads = 1;
  c.k = [](Element e) { return e.token >= 64 ? NAN : 1; };
  Layer layer(target, c);
  layer.step();
  for (int32_t token = 0; token < layer.num_tokens; ++token) {
    assert_true(std::isnan(layer.out.get(token, 1, 5)) && std::isnan(layer.lse.get(token, 1)));
  }
}

void check_random_cases(Target& target, uint64_t salt) {
  for (int i = first_seed; i < first_seed + random_cases; ++i) {
    const attn_phase phase = i % 2 == 0 ? ATTN_PHASE_DECODE : ATTN_PHASE_PREFILL;
    Case c = random_case(target, phase, Random::seed_of({salt, static_cast<uint64_t>(i)}));
    c.name = std::format("seed {}", i);
    expect_right(target, c);
  }
}

void test_configuration(void** state) {
  const auto& configuration = *static_cast<const Configuration*>(*state);
  Target target(emulated(configuration.device, configuration.shared_memory_bytes));
  check_every_shape(target);
  check_plain_options(target);
  check_rising_logits(target);
  check_every_fp8_value(target);
  check_fp8_throughout(target);
  check_small_weights(target);
  check_largest_fp16_values(target);
  check_tiny_scales(target);
  check_nan_shows(target);
  check_random_cases(target, &configuration - kConfigurations.data());
}

}  // namespace
}  // namespace attn::test

int main(int argc, char** argv) {
  using namespace attn::test;
  if (argc > 1) random_cases = static_cast<int>(std::strtol(argv[1], nullptr, 10));
  if (argc > 2) first_seed = static_cast<int>(std::strtol(argv[2], nullptr, 10));
  CMUnitTest tests[1 + kConfigurations.size()] = {cmocka_unit_test(long_sums_are_not_truncated)};
  std::ranges::transform(kConfigurations, tests + 1, [](const Configuration& configuration) {
    return CMUnitTest{.name = configuration.name,
                      .test_func = test_configuration,
                      .initial_state = const_cast<Configuration*>(&configuration)};
  });
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
