// The layers of an attention row, each with its own Q, K, V and output.
#include <algorithm>
#include <cmath>

#include "src/cli/bench/model.h"
#include "src/cli/error.h"
#include "src/verify/verify.h"

namespace attn::cli {
namespace {

test::Case fitted(test::Case c, int32_t layers, const test::Target& target) {
  const attn_plan_desc plan = ref_with_defaults(&c.plan);
  const int64_t page = std::max(plan.page_size, 1);
  const int64_t rows = query_tokens(c) + c.layout.rows_after;
  const int64_t requests = std::ssize(c.requests);
  int64_t pages = c.layout.spare_pages + 1;
  for (const test::Request& request : c.requests) pages += (request.kv_len + page - 1) / page;
  if (plan.extra_ratio > 0) {  // Counted in pages of the first cache.
    pages += pages / plan.extra_ratio + requests * (plan.extra_page_size / page + 1);
  }
  if (!target.is_gpu()) {
    const RowBytes bytes = row_bytes(c);
    test::require_host_memory(layers * (static_cast<double>(pages * page) * bytes.key +
                                        static_cast<double>(rows) * (bytes.q + bytes.out)));
  }
  if (pages > kMaxIndices || pages * page > INT32_MAX) {
    throw test::TooLarge("it has more than 2^27 pages or ragged keys, or 2^31 keys");
  }
  if (rows * plan.kv_heads > kMaxIndices / std::max(plan.top_k, 1)) {
    throw test::TooLarge("it has more than 2^27 block indices, or tokens times KV heads");
  }
  if (plan.page_size > 0 && requests * (longest(c, &test::Request::kv_len) / page) > kMaxIndices) {
    throw test::TooLarge("its page table has more than 2^27 entries");
  }
  // An engine's table is as wide as its plan's capacity.
  const int64_t columns = (plan.max_kv_len + page - 1) / page;
  if (requests * columns <= kMaxIndices / 8) c.layout.columns = static_cast<int32_t>(columns);
  const int64_t out_row_bytes = int64_t{plan.dim_v} * ref_dtype_bytes(plan.out_dtype);
  if (target.is_gpu() && out_row_bytes % 16 != 0) c.layout.out = test::Order::kSlice;
  c.layers = layers;
  return c;
}

class AttentionModel final : public Model {
 public:
  AttentionModel(test::Target& target, const test::Case& c, int32_t layers);

  [[nodiscard]] attn_status schedule() const override;
  [[nodiscard]] attn_status run(int layer) const override;
  void finish() override;
  void prepare_check() override;
  [[nodiscard]] Check check() override;

 private:
  [[nodiscard]] bool padding_is_right() const;

  test::Layer last_;
  std::vector<std::shared_ptr<attn_cache>> caches_;
  std::vector<std::shared_ptr<attn_cache>> extra_caches_;
  std::vector<attn_run_args> layers_;
  std::vector<test::Comparison> samples_;
};

AttentionModel::AttentionModel(test::Target& target, const test::Case& c, int32_t layers)
    : last_(target, fitted(c, layers, target)) {
  const test::KvStore& kv = last_.kv;
  for (int32_t layer = layers - 1; layer >= 0; layer--) {
    attn_run_args& args = layers_.emplace_back(last_.args);
    last_.q.array->advance(args.q, layer);
    last_.out.array->advance(args.out, layer);
    kv.k.array->advance(args.k, layer);
    kv.v.array->advance(args.v, layer);
    if (last_.q.tail) last_.q.tail->array->advance(args.q_rope, layer);
    if (kv.k.tail) kv.k.tail->array->advance(args.k_rope, layer);
    caches_.push_back(kv.cache ? kv.make_cache(layer) : nullptr);
    if (last_.extra)
      args.extra_cache = extra_caches_.emplace_back(last_.extra->kv.make_cache(layer)).get();
  }
}

attn_status AttentionModel::schedule() const { return last_.schedule(last_.target.stream()); }

attn_status AttentionModel::run(int layer) const {
  return attn_run(last_.plan.get(), caches_[layer].get(), &layers_[layer], last_.target.stream());
}

void AttentionModel::finish() {
  if (last_.status.take().kind != ATTN_FAULT_NONE) throw LibraryError(ATTN_ERROR_METADATA);
}

void AttentionModel::prepare_check() {
  for (const Sample& sample : sample_tokens(last_.q_begins)) {
    samples_.push_back({.request = sample.request, .query = sample.query});
  }
  test::parallel_for(std::ssize(samples_), [&](int64_t i) { test::attend(last_, samples_[i]); });
}

Check AttentionModel::check() {
  const double tolerance = ref_tolerance(&last_.desc);
  if (last_.lse) last_.lse.download();
  double error = 0;
  std::vector<int32_t> wrong;
  for (test::Comparison& sample : samples_) {
    test::judge(last_, sample);
    error = std::max(error, sample.error);
    if (sample.wrong(tolerance)) wrong.push_back(last_.q_begins[sample.request] + sample.query);
  }
  std::string problem;
  if (!wrong.empty()) {
    problem = std::format("{} of {} sampled tokens are over {:g}: {}\n", wrong.size(),
                          samples_.size(), tolerance, test::ranges(wrong));
  } else if (!padding_is_right()) {
    problem = "its last padding row is wrong\n";
  }
  return {error, first_problem(last_.target, problem)};
}

bool AttentionModel::padding_is_right() const {
  if (last_.spec.layout.rows_after == 0) return true;
  std::vector<double> row(last_.desc.dim_v);
  last_.out.read(last_.num_tokens - 1, last_.desc.q_heads - 1, row.data());
  return std::ranges::all_of(row, [&](double value) {
    return last_.spec.layout.keep_padding ? std::isnan(value) : value == 0;
  });
}

}  // namespace

std::unique_ptr<Model> make_model(test::Target& target, const test::Case& c, int32_t layers) {
  return std::make_unique<AttentionModel>(target, c, layers);
}

}  // namespace attn::cli
