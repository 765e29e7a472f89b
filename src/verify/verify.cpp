#include "src/verify/verify.h"

#include <algorithm>

namespace attn::test {
namespace {

constexpr double kProductsPerThread = 4e7;

struct Source {
  const KvStore& kv;
  const Placement& placement;
};

template <Tensor KvStore::* kSide>
void fetch(const void* context, int32_t position, int32_t head, double* row) {
  const auto& source = *static_cast<const Source*>(context);
  (source.kv.*kSide).read(source.placement.slot(position), head, row);
}

bool has_fp8_rounding(const attn_plan_desc& desc) {
  return ref_dtype_bytes(desc.q_dtype) == 1 || ref_dtype_bytes(desc.out_dtype) == 1;
}

// Too few roundings for their errors to average out: the contract has another measure for these.
bool is_tiny(const attn_plan_desc& desc, int32_t keys) {
  return keys < 8 || desc.q_heads * desc.dim_v < (has_fp8_rounding(desc) ? 256 : 64);
}

double tiny_error(const attn_plan_desc& desc, const std::vector<double>& out_scales, Comparison c) {
  for (size_t i = 0; i < c.got.size(); ++i) {  // An ulp is one of the stored value.
    const double scale = out_scales[i / desc.dim_v];
    c.got[i] /= scale;
    c.want[i] /= scale;
    c.magnitude[i] /= scale;
  }
  return ref_error_beyond_ulp(c.got.data(), c.want.data(), c.magnitude.data(), std::ssize(c.got),
                              desc.out_dtype);
}

// An error in the LSE is a relative error in the weights, so it has the bound of their arithmetic.
bool lse_agrees(attn_plan_desc desc, double got, double want) {
  desc.out_dtype = ATTN_DTYPE_F32;
  const double tolerance = ref_tolerance(&desc);
  if (std::isinf(want)) return got == want;
  return std::fabs(got - want) <= tolerance + 1e-5 * std::fabs(want);
}

// Every token if time allows. Otherwise a random share, with the first and last of each request.
std::vector<Comparison> compare_sample(const Layer& layer, double effort, int32_t ignored_request) {
  const std::vector<Request>& requests = layer.spec.requests;
  const double budget = effort * kProductsPerThread * host_threads() /
                        static_cast<double>(std::max<size_t>(requests.size(), 1));
  Random random(layer.spec.seed);
  std::vector<Comparison> chosen;
  for (int32_t r = 0; r < std::ssize(requests); ++r) {
    if (r == ignored_request) continue;
    const int32_t q_len = requests[r].q_len;
    const double share = budget / (reference_cost(layer.desc, requests[r]) * q_len);
    for (int32_t i = 0; i < q_len; ++i) {
      if (random.chance(share) || i == 0 || i == q_len - 1) chosen.push_back({r, i});
    }
  }
  parallel_for(std::ssize(chosen), [&](int64_t i) {
    attend(layer, chosen[i]);
    judge(layer, chosen[i]);
  });
  return chosen;
}

template <typename Test>
std::string rows_where(int32_t begin, int32_t end, int32_t heads, const char* what, Test test) {
  std::vector<int32_t> rows;
  for (int32_t token = begin; token < end; ++token) {
    int32_t head = 0;
    while (head < heads && !test(token, head)) ++head;
    if (head < heads) rows.push_back(token);
  }
  return rows.empty() ? "" : std::format("  {}: rows {}\n", what, ranges(rows));
}

// What can be checked in every row, with no reference.
std::string inspect_rows(const Layer& layer, int32_t ignored_request) {
  const Tensor& out = layer.out;
  const Tensor& lse = layer.lse;
  const int32_t heads = layer.desc.q_heads;
  std::vector<double> row(layer.desc.dim_v);
  const auto any_value = [&](int32_t token, int32_t head, auto test) {
    out.read(token, head, row.data());
    return std::any_of(row.begin(), row.end(), test);
  };
  const auto touched = [&](int32_t token, int32_t head) {
    return !out.poisoned(token, head) || (lse && !lse.poisoned(token, head));
  };
  const auto not_empty = [&](int32_t token, int32_t head) {
    return any_value(token, head, [](double x) { return x != 0; }) ||
           (lse && lse.get(token, head) != -INFINITY);
  };
  const auto not_finite = [&](int32_t token, int32_t head) {
    if (ignored_request >= 0 && token >= layer.q_begins[ignored_request] &&
        token < layer.q_begins[ignored_request + 1]) {
      return false;
    }
    return any_value(token, head, [](double x) { return !std::isfinite(x); }) ||
           (lse && !(lse.get(token, head) < INFINITY));
  };

  const int32_t first = layer.q_begins.front();
  const int32_t end = layer.q_begins.back();
  std::string problems = rows_where(first, end, heads, "NaN, infinite or unwritten", not_finite);
  problems += rows_where(0, first, heads, "written before the first offset", touched);
  problems += layer.spec.layout.keep_padding
                  ? rows_where(end, layer.num_tokens, heads, "kept padding was written", touched)
                  : rows_where(end, layer.num_tokens, heads, "padding is not 0, -inf", not_empty);
  if (!out.gaps_poisoned()) problems += "  memory between the rows of out was written\n";
  if (lse && !lse.gaps_poisoned()) problems += "  memory between the values of lse was written\n";
  return problems;
}

}  // namespace

void attend(const attn_plan_desc& desc, const ref_request& request, const std::vector<double>& q,
            Comparison& c) {
  c.want.resize(int64_t{desc.q_heads} * desc.dim_v);
  c.magnitude.resize(c.want.size());
  c.want_lse.resize(desc.q_heads);
  c.keys = ref_attend(&desc, &request, c.query, q.data(), c.want.data(), c.want_lse.data(),
                      c.magnitude.data());
}

void judge(const attn_plan_desc& desc, const std::vector<double>& out_scales, Comparison& c) {
  if (ref_dtype_bytes(desc.out_dtype) == 1) {  // FP8 stores saturate.
    const double largest = ref_round(desc.out_dtype, 1e30);
    for (size_t i = 0; i < c.want.size(); ++i) {
      const double limit = std::fabs(largest * out_scales[i / desc.dim_v]);
      c.want[i] = std::clamp(c.want[i], -limit, limit);
    }
  }
  c.error = is_tiny(desc, c.keys) ? tiny_error(desc, out_scales, c)
                                  : ref_error(c.got.data(), c.want.data(), std::ssize(c.got));
  for (int32_t head = 0; head < std::ssize(c.got_lse); ++head) {
    if (!lse_agrees(desc, c.got_lse[head], c.want_lse[head])) c.wrong_lse_heads.push_back(head);
  }
}

void attend(const Layer& layer, Comparison& c) {
  const attn_plan_desc& desc = layer.desc;
  const int32_t q_begin = layer.q_begins[c.request];
  std::vector<double> q(int64_t{desc.q_heads} * desc.dim_qk);
  for (int32_t head = 0; head < desc.q_heads; ++head) {
    layer.q.read(q_begin + c.query, head, &q[int64_t{head} * desc.dim_qk]);
  }
  const Source source{layer.kv, layer.placements[c.request]};
  ref_request request = layer.masks.reference(layer.spec.requests[c.request], c.request, q_begin);
  request.fetch_k = fetch<&KvStore::k>;
  request.fetch_v = fetch<&KvStore::v>;
  request.context = &source;
  const Source listed =
      layer.extra ? Source{layer.extra->kv, layer.extra->placements[c.request]} : source;
  request.listed_context = &listed;
  attend(desc, request, q, c);
}

void judge(const Layer& layer, Comparison& c) {
  const attn_plan_desc& desc = layer.desc;
  const int32_t token = layer.q_begins[c.request] + c.query;
  std::vector<double> out_scales;
  c.got.resize(int64_t{desc.q_heads} * desc.dim_v);
  for (int32_t head = 0; head < desc.q_heads; ++head) {
    out_scales.push_back(layer.out.scale(head));
    layer.out.read(token, head, &c.got[int64_t{head} * desc.dim_v]);
    if (layer.lse) c.got_lse.push_back(layer.lse.get(token, head));
  }
  judge(desc, out_scales, c);
}

double reference_cost(const attn_plan_desc& desc, const Request& request) {
  int64_t keys = request.kv_len - (desc.causal != 0 ? request.q_len / 2 : 0);
  for (const int64_t limit : {desc.window, desc.chunk_size, desc.top_k * desc.block_size}) {
    if (limit > 0 && (desc.causal != 0 || limit != desc.window)) keys = std::min(keys, limit);
  }
  if (desc.extra_ratio > 0) {
    keys = std::min(request.kv_len, desc.window) +
           (desc.top_k > 0 ? desc.top_k : request.kv_len / desc.extra_ratio);
  }
  const double per_key = (desc.q_heads + 2.0 * desc.kv_heads) * (desc.dim_qk + desc.dim_v);
  return static_cast<double>(std::max<int64_t>(keys, 1)) * per_key / desc.cp_size +
         20.0 * request.kv_len * desc.kv_heads;
}

Verdict verify(Layer& layer, const VerifyOptions& options) {
  Verdict verdict{.tolerance = ref_tolerance(&layer.desc)};
  const double effort = layer.target.sanitized() ? options.effort / 4 : options.effort;
  std::vector<Comparison> comparisons = compare_sample(layer, effort, options.ignored_request);
  const auto wrong = [&](const Comparison& c) { return c.wrong(verdict.tolerance); };
  if (options.detailed && std::any_of(comparisons.begin(), comparisons.end(), wrong)) {
    comparisons = compare_sample(layer, 8 * effort, options.ignored_request);
  }
  for (const Comparison& c : comparisons) verdict.error = std::max(verdict.error, c.error);
  if (layer.status.take().kind != ATTN_FAULT_NONE) {
    verdict.problems += std::format("  the status record says: {}\n", attn_last_error());
  }
  verdict.problems += layer.target.take_damage();
  verdict.problems += inspect_rows(layer, options.ignored_request);
  verdict.problems += picture(layer, comparisons, verdict.tolerance, options.detailed);
  return verdict;
}

}  // namespace attn::test
