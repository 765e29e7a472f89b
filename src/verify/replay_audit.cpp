#include "src/verify/replay_audit.h"

#include "src/verify/packed_rows.h"

#include <algorithm>
#include <cmath>

namespace attn::test {
namespace {

using formats::TensorT;

double scale_of(const TensorT& tensor, int32_t head) {
  if (tensor.scales.empty()) return 1;
  return tensor.scales[tensor.scales.size() > 1 ? head : 0];
}

// A whole head, which may come in two parts. `row` counts heads from the tensor's start.
void read_head(const TensorT& first, const TensorT* second, attn_dtype dtype, int64_t row,
               double scale, double* values) {
  ref_load_row(first.data.data(), dtype, row * first.width, first.width, scale, values);
  if (second != nullptr) read_head(*second, nullptr, dtype, row, scale, values + first.width);
}

void read_packed(TensorT& k, const attn_plan_desc& plan, bool extra, int64_t slot,
                 std::span<double> row) {
  const int32_t page_size = extra ? plan.extra_page_size : plan.page_size;
  const auto token = static_cast<int32_t>(slot % page_size);
  PackedSlot{plan.row_format, &k.data[(slot - token) * k.width], page_size, token}.load(row);
}

attn_plan_desc plan_with_defaults(const formats::PlanT& plan) {
  const attn_plan_desc desc = formats::desc_of(plan);
  return ref_with_defaults(&desc);
}

}  // namespace

Audit::Audit(const formats::CaptureT& capture)
    : capture_(capture),
      plan_(plan_with_defaults(*capture.plan)),
      sinks_(capture.sinks.begin(), capture.sinks.end()),
      slopes_(capture.alibi_slopes.begin(), capture.alibi_slopes.end()) {
  for (int32_t head = 0; head < plan_.q_heads; head++) {
    out_scales_.push_back(scale_of(*capture.out, head));
  }
  int64_t next_row = 0;
  for (int32_t r = 0; r < capture.batch->num_requests; r++) add_request(r, next_row);
}

void Audit::add_request(int32_t r, int64_t& next_row) {
  const formats::BatchT& batch = *capture_.batch;
  const auto length = [r](const formats::IndicesT& offsets) {
    return static_cast<int32_t>(offsets.values[r + 1] - offsets.values[r]);
  };
  const int64_t q_begin = batch.q_offsets->values[r];
  ref_request& request = requests_.emplace_back();
  request.q_len = length(*batch.q_offsets);
  request.kv_len =
      batch.kv_lens ? static_cast<int32_t>(batch.kv_lens->values[r]) : length(*batch.kv_offsets);
  first_rows_.push_back(batch.kv_offsets ? batch.kv_offsets->values[r] : next_row);
  next_row += keys_before(request.kv_len);
  if (request.q_len == 0) return;

  for (int32_t i = 0; i < request.q_len; i++) {
    queries_.push_back({r, i, static_cast<int32_t>(q_begin + i)});
  }
  request.fetch_k = fetch_k;
  request.fetch_v = fetch_v;
  if (!sinks_.empty()) request.sinks = sinks_.data();
  request.alibi_slopes = slopes_.data();
  request.block_indices = capture_.block_indices.data() + q_begin * plan_.kv_heads * plan_.top_k;
  if (!capture_.index_lens.empty())
    request.index_lens = capture_.index_lens.data() + q_begin * plan_.kv_heads;
  if (!batch.span_offsets.empty()) {
    request.num_spans = batch.span_offsets[r + 1] - batch.span_offsets[r];
    request.spans = batch.spans.data() + int64_t{2} * batch.span_offsets[r];
  }
  if (batch.tree_mask.empty()) return;
  request.tree_len = batch.tree_lens.empty() ? request.q_len : batch.tree_lens[r];
  if (request.tree_len == 0) return;
  request.tree_mask = &batch.tree_mask[q_begin * divide_up(plan_.max_tree_len, 32)];
  if (batch.tree_positions.empty()) return;
  request.tree_positions = &batch.tree_positions[int64_t{r} * plan_.max_tree_len];
}

int32_t Audit::keys_before(int32_t position) const {
  return Placement::keys_before(plan_, position);
}

// -1 for a key that the capture lacks, which a kernel that skips keys may not have noticed.
int64_t Audit::key_row(const Keys& keys, int32_t position) const {
  const int32_t request = keys.request;
  const int32_t key = keys_before(position);
  const formats::PagesT* pages = (keys.extra ? capture_.extra_pages : capture_.pages).get();
  if (pages == nullptr) {
    return first_rows_[request] + key < capture_.kv_tokens ? first_rows_[request] + key : -1;
  }
  const int32_t page_size = keys.extra ? plan_.extra_page_size : plan_.page_size;
  if (plan_.indices_are_slots != 0 && keys.extra == (plan_.extra_ratio > 0)) {
    return key / page_size < std::ssize(pages->original_ids) ? key : -1;
  }
  const int64_t entry = pages->offsets->values[request] + key / page_size;
  if (entry >= pages->offsets->values[request + 1] || pages->entries->values[entry] < 0) return -1;
  return pages->entries->values[entry] * page_size + key % page_size;
}

void Audit::fetch_k(const void* keys, int32_t position, int32_t head, double* row) {
  const Keys& from = *static_cast<const Keys*>(keys);
  const formats::CaptureT& c = from.audit->capture_;
  const attn_plan_desc& plan = from.audit->plan_;
  TensorT& k = from.extra ? *c.extra_k : *c.k;
  const int64_t token = from.audit->key_row(from, position);
  if (token < 0) {
    std::fill_n(row, plan.dim_qk, NAN);
  } else if (plan.row_format != ATTN_ROW_PLAIN) {
    read_packed(k, plan, from.extra, token, {row, row + plan.dim_qk});
  } else {
    read_head(k, c.k_rope.get(), plan.kv_dtype, token * plan.kv_heads + head, scale_of(k, head),
              row);
  }
}

void Audit::fetch_v(const void* keys, int32_t position, int32_t head, double* row) {
  const Keys& from = *static_cast<const Keys*>(keys);
  const formats::CaptureT& c = from.audit->capture_;
  const attn_plan_desc& plan = from.audit->plan_;
  TensorT& k = from.extra ? *c.extra_k : *c.k;
  const TensorT& holder = c.v->width > 0 ? *c.v : k;
  const int64_t token = from.audit->key_row(from, position);
  if (token < 0) {
    std::fill_n(row, plan.dim_v, NAN);
  } else if (plan.row_format != ATTN_ROW_PLAIN) {
    read_packed(k, plan, from.extra, token, {row, row + plan.dim_v});
  } else {
    ref_load_row(holder.data.data(), plan.kv_dtype, (token * plan.kv_heads + head) * holder.width,
                 plan.dim_v, scale_of(*c.v, head), row);
  }
}

// Rows outside the requests hold whatever the caller left there.
bool Audit::same_bits(const Outputs& a, const Outputs& b) const {
  if (queries_.empty()) return true;
  const auto same = [&](const std::vector<uint8_t>& x, const std::vector<uint8_t>& y) {
    const int64_t row_bytes = std::ssize(x) / capture_.num_tokens;
    const int64_t begin = queries_.front().token * row_bytes;
    return std::equal(x.begin() + begin, x.begin() + begin + queries() * row_bytes,
                      y.begin() + begin);
  };
  return same(a.out, b.out) && same(a.lse, b.lse);
}

std::vector<double> Audit::output(const Outputs& outputs, int32_t token) const {
  std::vector<double> values(int64_t{plan_.q_heads} * plan_.dim_v);
  for (int64_t head = 0; head < plan_.q_heads; head++) {
    ref_load_row(outputs.out.data(), plan_.out_dtype,
                 (int64_t{token} * plan_.q_heads + head) * plan_.dim_v, plan_.dim_v,
                 out_scales_[head], &values[head * plan_.dim_v]);
  }
  return values;
}

std::vector<Audit::Query> Audit::choose(const std::vector<Outputs>& results,
                                        double products) const {
  std::vector<std::pair<double, Query>> ranked;
  for (const int32_t i : Random(1).permutation(static_cast<int32_t>(queries()))) {
    const std::vector<double> first = output(results.front(), queries_[i].token);
    const std::vector<double> last = output(results.back(), queries_[i].token);
    const double difference = ref_error(first.data(), last.data(), std::ssize(first));
    ranked.emplace_back(std::isnan(difference) ? INFINITY : difference, queries_[i]);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [](const auto& pair) { return pair.first; });

  std::vector<Query> chosen;
  for (const auto& [difference, query] : ranked) {
    if (products <= 0) break;
    const ref_request& request = requests_[query.request];
    products -= reference_cost(plan_, {request.q_len, request.kv_len});
    chosen.push_back(query);
  }
  std::ranges::sort(chosen, {}, &Query::token);
  return chosen;
}

std::vector<Comparison> Audit::compare_query(const std::vector<Outputs>& results,
                                             const Query& query) const {
  const int32_t heads = plan_.q_heads;
  const int64_t first_head = int64_t{query.token} * heads;
  std::vector<double> q(int64_t{heads} * plan_.dim_qk);
  for (int32_t head = 0; head < heads; head++) {
    read_head(*capture_.q, capture_.q_rope.get(), plan_.q_dtype, first_head + head,
              scale_of(*capture_.q, head), &q[int64_t{head} * plan_.dim_qk]);
  }
  const Keys keys{this, query.request, false};
  const Keys listed{this, query.request, plan_.extra_ratio > 0};
  ref_request request = requests_[query.request];
  request.context = &keys;
  request.listed_context = &listed;
  Comparison expected{.request = query.request, .query = query.index};
  attend(plan_, request, q, expected);

  std::vector<Comparison> comparisons;
  for (const Outputs& result : results) {
    Comparison c = expected;
    c.got = output(result, query.token);
    for (int32_t head = 0; head < heads && !result.lse.empty(); head++) {
      c.got_lse.push_back(ref_load(result.lse.data(), ATTN_DTYPE_F32, first_head + head));
    }
    judge(plan_, out_scales_, c);
    // The values of thousands of queries would fill the memory.
    comparisons.push_back({.request = c.request,
                           .query = c.query,
                           .error = c.error,
                           .wrong_lse_heads = c.wrong_lse_heads});
  }
  return comparisons;
}

std::vector<std::vector<Comparison>> Audit::compare(const std::vector<Outputs>& results,
                                                    double products) const {
  const std::vector<Query> chosen = choose(results, products);
  std::vector all(results.size(), std::vector<Comparison>(chosen.size()));
  parallel_for(std::ssize(chosen), [&](int64_t i) {
    const std::vector<Comparison> comparisons = compare_query(results, chosen[i]);
    for (size_t r = 0; r < results.size(); r++) all[r][i] = comparisons[r];
  });
  return all;
}

}  // namespace attn::test
