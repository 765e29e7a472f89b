// attn_merge.
#include <optional>

#include "tests/contract/test.h"

namespace attn::test {
namespace {

struct Result {
  Tensor out;
  Tensor lse;

  Result(Target& target, attn_dtype dtype, Shape shape, Order order)
      : out(target, "merge values", dtype, shape, order),
        lse(target, "merge lse", ATTN_DTYPE_F32, {shape.tokens, shape.heads, 1}, order) {}
};

void merge(Target& target, const std::vector<Result>& parts, const Result& whole,
           const ArrayPtr& sinks = nullptr) {
  std::vector<attn_partial> partials;
  for (const Result& part : parts) {
    attn_partial& partial = partials.emplace_back(sized<attn_partial>());
    partial.dtype = part.out.array->dtype();
    ATTN_BIND(partial, out, part.out);
    ATTN_BIND(partial, lse, part.lse);
    part.out.upload();
    part.lse.upload();
  }
  auto args = sized<attn_merge_args>();
  args.num_partials = static_cast<int32_t>(parts.size());
  args.partials = partials.data();
  args.num_tokens = whole.out.shape.tokens;
  args.heads = whole.out.shape.heads;
  args.dim = whole.out.shape.dim;
  args.out_dtype = whole.out.array->dtype();
  ATTN_BIND(args, out, whole.out);
  ATTN_BIND(args, lse, whole.lse);
  whole.out.bind_scales(args.out_scale, args.out_scale_bytes);
  if (sinks) {
    sinks->bind(args.sinks, args.sinks_bytes);
    args.sinks_dtype = sinks->dtype();
  }
  Graph(target, [&](void* stream) { return attn_merge(target.backend(), &args, stream); }).replay();
  whole.out.download();
  whole.lse.download();
}

// Each pair is a partial's value and LSE, and then the same for the result.
void expect_merges(Target& target, const std::vector<std::pair<double, double>>& given,
                   std::optional<double> sink, std::pair<double, double> want) {
  const Shape shape{1, 1, 8};
  std::vector<Result> parts;
  for (const auto& [value, lse] : given) {
    const Result& part = parts.emplace_back(target, ATTN_DTYPE_F32, shape, Order::kPacked);
    for (int32_t d = 0; d < shape.dim; ++d) part.out.set(0, 0, d, value);
    part.lse.set(0, 0, 0, lse);
  }
  const Result whole(target, ATTN_DTYPE_F32, shape, Order::kPacked);
  merge(target, parts, whole,
        sink ? std::make_shared<Array>(target, "sinks", ATTN_DTYPE_F32, std::vector{*sink})
             : nullptr);
  if (std::isnan(want.first)) {
    expect(std::isnan(whole.out.get(0, 0, 7)), "the merged value is not NaN");
    expect(std::isnan(whole.lse.get(0, 0)) == std::isnan(want.second), "the merged LSE is wrong");
    return;
  }
  expect_near(whole.out.get(0, 0, 7), want.first, 1e-5, "the merged value");
  expect_near(whole.lse.get(0, 0), want.second,
              1e-5 * std::max(1.0, std::min(std::fabs(want.second), 1e37)), "the merged LSE");
}

ATTN_TEST(partials_are_weighed_by_their_lse) {
  expect_merges(target, {{8, 0}, {4, std::log(3)}}, {}, {5, std::log(4)});
  expect_merges(target, {{8, 2.5}}, {}, {8, 2.5});
  expect_merges(target, {{8, 1e4}, {4, -1e4}}, {}, {8, 1e4});
  expect_merges(target, {{8, -2e30}, {4, -1e30}}, {}, {4, -1e30});
}

ATTN_TEST(infinite_lse_marks_an_empty_partial) {
  expect_merges(target, {{NAN, -INFINITY}, {6, 1}, {NAN, INFINITY}}, {}, {6, 1});
  expect_merges(target, {{NAN, -INFINITY}, {NAN, INFINITY}}, {}, {0, -INFINITY});
}

ATTN_TEST(sink_joins_the_denominator_once) {
  expect_merges(target, {{8, 0}, {4, std::log(3)}}, std::log(4), {2.5, std::log(8)});
  expect_merges(target, {{NAN, -INFINITY}}, 1.5, {0, 1.5});
}

ATTN_TEST(nan_in_a_partial_reaches_the_result) {
  for (const std::optional<double> sink : {std::optional<double>(), {1.5}}) {
    expect_merges(target, {{NAN, NAN}}, sink, {NAN, NAN});
    expect_merges(target, {{8, NAN}, {4, -INFINITY}}, sink, {NAN, NAN});
    expect_merges(target, {{8, NAN}, {4, 1000}}, sink, {NAN, NAN});
    expect_merges(target, {{8, 1}, {4, 2}, {6, 3}, {2, 0}, {NAN, NAN}}, sink, {NAN, NAN});
    expect_merges(target, {{NAN, -1000}, {4, 1000}}, sink, {NAN, 1000});
  }
}

// The merged values of one row, and after them its LSE.
std::vector<double> merged_row(const std::vector<Result>& parts, int32_t token, int32_t head,
                               const ArrayPtr& sinks) {
  std::vector<double> row(parts[0].out.shape.dim);
  double sum = sinks ? std::exp(sinks->get(head)) : 0;
  for (const Result& part : parts) {
    const double lse = part.lse.get(token, head);
    if (std::isinf(lse)) continue;
    sum += std::exp(lse);
    for (int32_t d = 0; d < std::ssize(row); ++d)
      row[d] += std::exp(lse) * part.out.get(token, head, d);
  }
  for (double& value : row) value = sum > 0 ? value / sum : 0;
  row.push_back(std::log(sum));
  return row;
}

Result random_partial(Target& target, Shape shape, Random& random) {
  Result part(target, random.pick({ATTN_DTYPE_F32, ATTN_DTYPE_BF16, ATTN_DTYPE_F16}), shape,
              random.pick({Order::kPacked, Order::kSlice, Order::kHeadMajor}));
  for (int32_t row = 0; row < shape.tokens * shape.heads; ++row) {
    const bool empty = random.chance(0.2);
    if (!empty) part.out.randomize(row / shape.heads, row % shape.heads, random.next());
    part.lse.set(row / shape.heads, row % shape.heads, 0,
                 empty ? random.pick({INFINITY, -INFINITY}) : 2 * random.normal());
  }
  return part;
}

void expect_random_merge(Target& target, Random random) {
  const Shape shape{random.length(20), random.pick({1, 3, 8}), random.pick({16, 64, 80, 128, 512})};
  std::vector<Result> parts;
  for (int n = random.pick({1, 2, 2, 2, 3, 4, 9, ATTN_MAX_PARTIALS}); n > 0; --n) {
    parts.push_back(random_partial(target, shape, random));
  }
  ArrayPtr sinks;
  if (random.chance(0.4)) {
    std::vector<double> values(shape.heads);
    for (double& value : values) value = 2 * random.normal();
    sinks = std::make_shared<Array>(target, "sinks", random.pick({ATTN_DTYPE_F32, ATTN_DTYPE_BF16}),
                                    values);
  }
  const auto dtype =
      random.pick<attn_dtype>({ATTN_DTYPE_F32, ATTN_DTYPE_BF16, ATTN_DTYPE_F16, target.fp8()});
  Result whole(target, dtype, shape, random.pick({Order::kPacked, Order::kSlice}));
  if (dtype == target.fp8()) whole.out.add_scales(target, Scaling::kPerHead, kFp8Spread, 1);
  if (random.chance(0.4)) whole = parts[random.next() % parts.size()];  // In place.

  std::vector<std::vector<double>> want;
  for (int32_t row = 0; row < shape.tokens * shape.heads; ++row) {
    want.push_back(merged_row(parts, row / shape.heads, row % shape.heads, sinks));
  }
  merge(target, parts, whole, sinks);
  for (int32_t row = 0; row < shape.tokens * shape.heads; ++row) {
    const int32_t token = row / shape.heads;
    const int32_t head = row % shape.heads;
    expect_row(whole.out, token, head, want[row], 1e-5, "out");
    expect_near(whole.lse.get(token, head), want[row].back(), 1e-5, "an LSE");
  }
  expect(whole.out.gaps_poisoned() && whole.lse.gaps_poisoned(), "memory between rows was written");
}

ATTN_TEST(random_merges) {
  for (int seed = 0; seed < repetitions(target, 60, 60); ++seed) {
    variant(std::format("seed {}", seed), [&] { expect_random_merge(target, Random(seed)); });
  }
}

}  // namespace
}  // namespace attn::test
