// The layers of an attn_select row, each with its own queries, weights, keys and lists.
#include <algorithm>

#include "src/cli/bench/model.h"
#include "src/cli/bench/twins.h"
#include "src/cli/error.h"

namespace attn::cli {
namespace {

test::SelectCase fitted(test::SelectCase c, int32_t layers, const test::Target& target) {
  const attn_select_desc& plan = c.plan;
  const int64_t page = plan.page_size;
  const int32_t ratio = std::max(plan.ratio, 1);
  int64_t pages = 1;
  for (const test::Request& request : c.requests) pages += request.kv_len / ratio / page + 2;
  // Packed keys also have a copy in bf16, so no value takes more than four bytes.
  const double keys = 4.0 * static_cast<double>(pages * page) * plan.dim;
  const double tokens =
      4.0 * plan.max_tokens * (plan.q_heads * (plan.dim + 1.0) + list_places(plan));
  test::require_host_memory(tokens + (target.is_gpu() ? 0 : layers * (keys + tokens)));
  if (pages > kMaxIndices || (pages + 1) * page > INT32_MAX) {
    throw test::TooLarge("it has more than 2^27 pages, or 2^31 keys");
  }
  if (plan.max_requests * (plan.max_kv_len / ratio / page) > kMaxIndices) {
    throw test::TooLarge("its page table has more than 2^27 entries");
  }
  c.layers = layers;
  return c;
}

class SelectModel final : public Model {
 public:
  SelectModel(test::Target& target, const test::SelectCase& c, int32_t layers)
      : last_(target, fitted(c, layers, target)),
        twins_(target, layers - 1),
        layers_(layers, last_.args) {
    for (int32_t layer = 0; layer < layers - 1; layer++) {
      attn_select_args& args = layers_[layer];
      twins_.redirect(args.q, "q", last_.q.array, layer);
      twins_.redirect(args.weights, "weights", last_.weights.array, layer);
      twins_.redirect(args.indices, "indices", last_.indices.array, layer);
      twins_.redirect(args.index_lens, "index_lens", last_.index_lens.array, layer);
      caches_.push_back(last_.kv.make_cache(layer + 1));
    }
    caches_.push_back(last_.kv.cache);
  }

  [[nodiscard]] attn_status schedule() const override {
    return last_.schedule(last_.target.stream());
  }

  [[nodiscard]] attn_status run(int layer) const override {
    return attn_select(last_.plan.get(), caches_[layer].get(), &layers_[layer],
                       last_.target.stream());
  }

  void finish() override {
    if (last_.status.take().kind != ATTN_FAULT_NONE) throw LibraryError(ATTN_ERROR_METADATA);
  }

  [[nodiscard]] Check check() override {
    last_.download();
    std::vector<int32_t> tokens;
    for (const Sample& sample : sample_tokens(last_.q_offsets)) tokens.push_back(sample.token);
    return {.problem = first_problem(last_.target, test::wrong_lists(last_, -1, tokens))};
  }

 private:
  test::Indexer last_;
  Twins twins_;
  std::vector<attn_select_args> layers_;
  std::vector<std::shared_ptr<attn_cache>> caches_;
};

}  // namespace

std::unique_ptr<Model> make_model(test::Target& target, const test::SelectCase& c, int32_t layers) {
  return std::make_unique<SelectModel>(target, c, layers);
}

}  // namespace attn::cli
