#include "src/cli/bench/model.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "src/cli/bench/workload.h"
#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

constexpr int64_t kMaxIndices = int64_t{1} << 27;
constexpr int kRandomSamples = 3;  // By token, and as many by request.

// Throws TooLarge unless the builder's 32-bit indices, and the host's memory, can hold the case.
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

}  // namespace

// The layer that the host can read runs last, where it meets whatever the others leave behind.
Model::Model(test::Target& target, const test::Case& c, int32_t layers)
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

attn_status Model::schedule() const { return last_.schedule(last_.target.stream()); }

attn_status Model::run(int layer) const {
  return attn_run(last_.plan.get(), caches_[layer].get(), &layers_[layer], last_.target.stream());
}

void Model::finish() {
  if (last_.status.take().kind != ATTN_FAULT_NONE) throw LibraryError(ATTN_ERROR_METADATA);
}

// Picks both by token and by request, so that a mixed batch has both kinds of work checked.
std::vector<test::Comparison> Model::reference() const {
  const std::vector<int32_t>& begins = last_.q_begins;
  const auto request_of = [&](int32_t token) {
    return static_cast<int32_t>(std::ranges::upper_bound(begins, token) - begins.begin() - 1);
  };
  const int32_t last_token = begins.back() - 1;
  std::set<int32_t> tokens = {0, last_token};
  test::Random random(1);
  for (int i = 0; i < kRandomSamples; i++) {
    tokens.insert(random.between(0, last_token));
    tokens.insert(begins[1 + random.between(0, request_of(last_token))] - 1);
  }
  std::vector<test::Comparison> samples;
  for (const int32_t token : tokens) {
    samples.push_back({.request = request_of(token), .query = token - begins[request_of(token)]});
  }
  test::parallel_for(std::ssize(samples), [&](int64_t i) { test::attend(last_, samples[i]); });
  return samples;
}

test::Verdict Model::verify(std::vector<test::Comparison> samples) const {
  test::Verdict verdict{.tolerance = ref_tolerance(&last_.desc)};
  if (last_.lse) last_.lse.download();
  std::vector<int32_t> wrong;
  for (test::Comparison& sample : samples) {
    test::judge(last_, sample);
    verdict.error = std::max(verdict.error, sample.error);
    const int32_t token = last_.q_begins[sample.request] + sample.query;
    if (sample.wrong(verdict.tolerance)) wrong.push_back(token);
  }
  const std::string damage = trim(last_.target.take_damage());
  if (!wrong.empty()) {
    verdict.problems = std::format("{} of {} sampled tokens are over {:g}: {}", wrong.size(),
                                   samples.size(), verdict.tolerance, test::ranges(wrong));
  } else if (!padding_is_right()) {
    verdict.problems = "its last padding row is wrong";
  } else {
    verdict.problems = damage.substr(0, damage.find('\n'));
  }
  return verdict;
}

bool Model::padding_is_right() const {
  if (last_.spec.layout.rows_after == 0) return true;
  std::vector<double> row(last_.desc.dim_v);
  last_.out.read(last_.num_tokens - 1, last_.desc.q_heads - 1, row.data());
  return std::ranges::all_of(row, [&](double value) {
    return last_.spec.layout.keep_padding ? std::isnan(value) : value == 0;
  });
}

int32_t layers_for(test::Case c, const test::Target& target) {
  c.layout.keep_padding = false;  // Padding takes memory either way.
  const double most = target.is_cuda() ? 32 : 256;
  return static_cast<int32_t>(std::clamp(std::ceil(400e6 / cost_of(c).bytes), 2.0, most));
}

}  // namespace attn::cli
