#include "src/verify/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <span>
#include <vector>

namespace {

int32_t tree_index(const ref_request& request, int32_t position) {
  return request.tree_len > 0 ? position - (request.kv_len - request.tree_len) : -1;
}

bool has_tree_bit(const attn_plan_desc& plan, const ref_request& request, int64_t query,
                  int32_t t) {
  const int64_t words = (plan.max_tree_len + 31) / 32;
  return (request.tree_mask[query * words + t / 32] >> (t % 32) & 1U) != 0;
}

// Where a query's windows, chunks and ALiBi take a position to be.
int64_t placed(const attn_plan_desc& plan, const ref_request& request, int32_t query,
               int32_t position) {
  const int32_t t = tree_index(request, position);
  if (t < 0) return position;
  if (request.tree_positions != nullptr) return request.tree_positions[t];
  for (int32_t earlier = 0; earlier < t; ++earlier) {
    if (!has_tree_bit(plan, request, query, earlier)) --position;
  }
  return position;
}

// Without the places past its length.
std::span<const int32_t> list_of(const attn_plan_desc& plan, const ref_request& request,
                                 int64_t query, int32_t kv_head) {
  const int64_t list = query * plan.kv_heads + kv_head;
  const int32_t length = request.index_lens != nullptr ? request.index_lens[list] : plan.top_k;
  return {request.block_indices + list * plan.top_k,
          static_cast<size_t>(std::clamp(length, 0, plan.top_k))};
}

bool selected(const attn_plan_desc& plan, const ref_request& request, int64_t query,
              int32_t kv_head, int32_t j) {
  if (plan.top_k == 0 || plan.extra_ratio > 0) return true;
  if (plan.indices_are_slots != 0) return false;
  return std::ranges::count(list_of(plan, request, query, kv_head), j / plan.block_size) > 0;
}

struct Key {
  const void* context;
  int32_t number;
};

std::vector<Key> keys_seen(const attn_plan_desc& plan, const ref_request& request, int32_t query,
                           int32_t kv_head) {
  std::vector<Key> keys;
  for (int32_t j = 0; j < request.kv_len; ++j) {
    if (ref_sees(&plan, &request, query, kv_head, j) != 0) keys.push_back({request.context, j});
  }
  const int32_t p = request.kv_len - request.q_len + query;
  const bool slots = plan.indices_are_slots != 0;
  if (plan.extra_ratio > 0 ? p < 0 : !slots || request.kv_len == 0) return keys;
  const int32_t entries = slots ? INT32_MAX : (p + 1) / plan.extra_ratio;
  for (int32_t e = 0; plan.top_k == 0 && e < entries; ++e)
    keys.push_back({request.listed_context, e});
  for (const int32_t e : list_of(plan, request, query, kv_head)) {
    if (e >= 0 && e < entries) keys.push_back({request.listed_context, e});
  }
  return keys;
}

bool share_a_span(const ref_request& request, int32_t p, int32_t j) {
  for (int64_t s = 0; s < request.num_spans; ++s) {
    const int32_t* span = request.spans + 2 * s;
    if (span[0] <= std::min(p, j) && std::max(p, j) < span[1]) return true;
  }
  return false;
}

double dot(const double* a, const double* b, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

double score(const attn_plan_desc& plan, const ref_request& request, int64_t head, int32_t query,
             int32_t j, double product) {
  double x = plan.scale * product;
  if (plan.softcap > 0) x = plan.softcap * std::tanh(x / plan.softcap);
  if (plan.alibi == 0) return x;
  const int32_t p = request.kv_len - request.q_len + query;
  const int64_t distance = placed(plan, request, query, p) - placed(plan, request, query, j);
  return x - request.alibi_slopes[head] * static_cast<double>(std::abs(distance));
}

// Turns scores into probabilities, and returns their LSE.
double softmax(std::vector<double>& scores, double sink) {
  double top = sink;
  for (const double x : scores) top = std::max(top, x);
  if (top == -INFINITY) return top;
  double sum = std::exp(sink - top);
  for (double& x : scores) {
    x = std::exp(x - top);
    sum += x;
  }
  for (double& x : scores) x /= sum;
  return top + std::log(sum);
}

double relative(double squared_error, double squared_norm) {
  if (std::isnan(squared_error)) return INFINITY;
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

double tolerance_of(attn_dtype dtype) {
  if (dtype == ATTN_DTYPE_BF16) return 5e-3;
  if (dtype == ATTN_DTYPE_F16) return 1e-3;
  return dtype == ATTN_DTYPE_F32 ? 5e-5 : 5e-2;
}

}  // namespace

attn_plan_desc ref_with_defaults(const attn_plan_desc* plan) {
  attn_plan_desc full = *plan;
  const auto fill = [](int32_t& field, int32_t value) { field = field != 0 ? field : value; };
  fill(full.kv_heads, full.q_heads);
  fill(full.dim_v, full.dim_qk);
  fill(full.q_dtype, ATTN_DTYPE_BF16);
  fill(full.kv_dtype, full.row_format != ATTN_ROW_PLAIN ? ATTN_DTYPE_E4M3 : full.q_dtype);
  fill(full.out_dtype, ref_dtype_bytes(full.q_dtype) == 1 ? ATTN_DTYPE_BF16 : full.q_dtype);
  fill(full.max_query_len, full.max_tokens);
  if (full.extra_ratio > 0) fill(full.extra_page_size, full.page_size);
  fill(full.block_size, full.extra_ratio > 0 || full.indices_are_slots != 0 ? 1 : full.page_size);
  fill(full.cp_size, 1);
  fill(full.cp_interleave, 1);
  if (full.scale == 0) full.scale = static_cast<float>(1 / std::sqrt(full.dim_qk));
  return full;
}

int ref_sees(const attn_plan_desc* plan, const ref_request* request, int32_t query, int32_t kv_head,
             int32_t position) {
  const int32_t p = request->kv_len - request->q_len + query;
  const int32_t j = position;
  if (plan->cp_size > 1 && j / plan->cp_interleave % plan->cp_size != plan->cp_rank) return 0;
  if (!selected(*plan, *request, query, kv_head, j)) return 0;
  const int64_t query_at = placed(*plan, *request, query, p);
  const int64_t key_at = placed(*plan, *request, query, j);
  if (plan->window > 0 && key_at <= query_at - plan->window) return 0;
  if (share_a_span(*request, p, j)) return 1;
  if (plan->causal != 0 && j > p) return 0;
  if (plan->window_right > 0 && key_at >= query_at + plan->window_right) return 0;
  const int32_t chunk = plan->chunk_size;
  if (chunk > 0 && (query_at < 0 || key_at / chunk != query_at / chunk)) return 0;
  const int32_t t = tree_index(*request, j);
  return t < 0 || has_tree_bit(*plan, *request, query, t) ? 1 : 0;
}

int32_t ref_attend(const attn_plan_desc* plan, const ref_request* request, int32_t query,
                   const double* q, double* out, double* lse, double* magnitude) {
  const attn_plan_desc full = ref_with_defaults(plan);
  const int64_t group = full.q_heads / full.kv_heads;
  const int64_t dim_v = full.dim_v;
  std::vector<double> row(std::max(full.dim_qk, full.dim_v));
  std::vector<double> unwanted(magnitude == nullptr ? full.q_heads * dim_v : 0);
  if (magnitude == nullptr) magnitude = unwanted.data();
  std::fill_n(out, full.q_heads * dim_v, 0.0);
  std::fill_n(magnitude, full.q_heads * dim_v, 0.0);
  int32_t fewest = INT32_MAX;

  for (int32_t kv_head = 0; kv_head < full.kv_heads; ++kv_head) {
    const int64_t first = kv_head * group;
    const std::vector<Key> keys = keys_seen(full, *request, query, kv_head);
    std::vector<std::vector<double>> weights(group);
    for (const auto [context, j] : keys) {
      request->fetch_k(context, j, kv_head, row.data());
      for (int64_t head = first; head < first + group; ++head) {
        const double product = dot(q + head * full.dim_qk, row.data(), full.dim_qk);
        weights[head - first].push_back(score(full, *request, head, query, j, product));
      }
    }
    for (int64_t head = first; head < first + group; ++head) {
      const double sink = request->sinks != nullptr ? request->sinks[head] : -INFINITY;
      const double head_lse = softmax(weights[head - first], sink);
      if (lse != nullptr) lse[head] = head_lse;
    }
    for (size_t key = 0; key < keys.size(); ++key) {
      request->fetch_v(keys[key].context, keys[key].number, kv_head, row.data());
      for (int64_t head = first; head < first + group; ++head) {
        const double weight = weights[head - first][key];
        for (int64_t d = 0; d < dim_v; ++d) {
          out[head * dim_v + d] += weight * row[d];
          magnitude[head * dim_v + d] += weight * std::fabs(row[d]);
        }
      }
    }
    fewest = std::min(fewest, static_cast<int32_t>(keys.size()));
  }
  return fewest;
}

double ref_error(const double* got, const double* want, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += (got[i] - want[i]) * (got[i] - want[i]);
  return relative(sum, dot(want, want, count));
}

double ref_error_beyond_ulp(const double* got, const double* want, const double* magnitude,
                            int64_t count, attn_dtype dtype) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double excess = std::fabs(got[i] - want[i]) - ref_ulp(dtype, want[i]);
    sum += excess < 0 ? 0 : excess * excess;
  }
  return relative(sum, dot(magnitude, magnitude, count));
}

double ref_tolerance(const attn_plan_desc* plan) {
  const attn_plan_desc full = ref_with_defaults(plan);
  // An FP8 cache alone costs no accuracy.
  const attn_dtype kv = ref_dtype_bytes(full.kv_dtype) == 1 ? full.q_dtype : full.kv_dtype;
  return std::max({tolerance_of(full.q_dtype), tolerance_of(kv), tolerance_of(full.out_dtype)});
}
