// A NaN that a query sees reaches its result.
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

constexpr int32_t kKeys = 1100;

// Of the first request.
using RowTest = std::function<bool(int32_t query, int32_t head)>;

int32_t count_nans(const Tensor& out, int32_t token, int32_t head) {
  std::vector<double> row(out.shape.dim);
  out.read(token, head, row.data());
  return static_cast<int32_t>(std::ranges::count_if(row, [](double x) { return std::isnan(x); }));
}

// Runs the layer with NaN as the last value of one head of some tokens, and then puts them back.
void step_with_nan(Layer& layer, const Tensor& tensor, const std::vector<int32_t>& tokens,
                   int32_t head) {
  const std::vector<uint8_t> clean = tensor.array->bytes();
  for (const int32_t token : tokens) tensor.set(token, head, tensor.shape.dim - 1, NAN);
  tensor.upload();
  layer.step();
  std::ranges::copy(clean, tensor.array->host());
  tensor.upload();
}

// Those rows must be all NaN, and so must their LSEs. No other row may have any.
void expect_nan_rows(const Layer& layer, const char* where, const RowTest& sees_nan) {
  for (int32_t token = 0; token < layer.num_tokens; ++token) {
    for (int32_t head = 0; head < layer.desc.q_heads; ++head) {
      const bool wanted = token < layer.q_begins[1] && sees_nan(token, head);
      const int32_t nans = count_nans(layer.out, token, head);
      const double lse = layer.lse.get(token, head);
      expect(wanted ? nans == layer.desc.dim_v && std::isnan(lse) : nans == 0 && std::isfinite(lse),
             std::format(
                 "with NaN in {}, row {} of head {} has {} NaNs and LSE {:g}, but should {}be NaN",
                 where, token, head, nans, lse, wanted ? "" : "not "));
    }
  }
}

void expect_nan_shows(Layer& layer) {
  const int32_t q_len = layer.q_begins[1];
  const int32_t group = layer.desc.q_heads / layer.desc.kv_heads;
  step_with_nan(layer, layer.q, {q_len - 1}, 1);
  expect_nan_rows(layer, "Q", [&](int32_t i, int32_t head) { return i == q_len - 1 && head == 1; });

  for (const auto& [begin, end] :
       {std::pair{0, kKeys}, {64, kKeys}, {0, 1}, {700, 701}, {kKeys - 1, kKeys}}) {
    std::vector<int32_t> slots;
    for (int32_t key = begin; key < end; ++key) slots.push_back(layer.placements[0].slot(key));
    step_with_nan(layer, layer.kv.k, slots, 0);
    expect_nan_rows(
        layer, std::format("keys {} to {}", begin, end).c_str(),
        [&](int32_t i, int32_t head) { return head < group && begin <= kKeys - q_len + i; });
  }

  step_with_nan(layer, layer.kv.v, {layer.placements[0].slot(700)}, 0);
  for (int32_t token = 0; token < layer.num_tokens; ++token) {
    for (int32_t head = 0; head < layer.desc.q_heads; ++head) {
      const int32_t nans = count_nans(layer.out, token, head);
      expect((nans > 0) == (token < q_len && head < group),
             std::format("with NaN in V, row {} of head {} has {} NaNs", token, head, nans));
    }
  }
}

void expect_nan_shows(Target& target, attn_dtype q, attn_dtype kv) {
  for (const Case& path : every_path(kKeys)) {
    const Case c = with_types(path, q, kv, q);
    variant(c.name, [&] {
      Layer layer(target, c);
      expect_nan_shows(layer);
    });
  }
}

ATTN_TEST(shows_in_bf16) { expect_nan_shows(target, ATTN_DTYPE_BF16, ATTN_DTYPE_BF16); }

ATTN_TEST_THAT_RUNS(kUnsanitized, shows_in_fp16) {
  expect_nan_shows(target, ATTN_DTYPE_F16, ATTN_DTYPE_F16);
}

ATTN_TEST_THAT_RUNS(kUnsanitized, shows_with_an_fp8_cache) {
  expect_nan_shows(target, ATTN_DTYPE_BF16, target.fp8());
}

ATTN_TEST_THAT_RUNS(kUnsanitized, shows_in_fp8_throughout) {
  expect_nan_shows(target, target.fp8(), target.fp8());
}

ATTN_TEST(in_v_shows_under_a_sink_that_takes_all_the_weight) {
  for (Case c : every_path(kKeys)) {
    c.sinks = ATTN_DTYPE_F32;
    variant(c.name, [&] {
      Layer layer(target, c);
      layer.masks.sinks->set(0, 1000);
      layer.masks.sinks->upload();
      step_with_nan(layer, layer.kv.v, {layer.placements[0].slot(700)}, 0);
      expect(count_nans(layer.out, 0, 0) > 0, "the output has no NaN");
    });
  }
}

}  // namespace
}  // namespace attn::test
