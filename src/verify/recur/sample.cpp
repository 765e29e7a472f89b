#include "src/verify/recur/sample.h"

#include "src/verify/recur/accuracy.h"

#include <set>

namespace attn::test {
namespace {

constexpr int32_t kSampledHeads = 4;

using Reals = std::vector<double>;

// Runs `picks` of `all`, which is made of runs of `width` values.
Reals gather(const Reals& all, const std::vector<int32_t>& picks, int64_t width) {
  Reals values;
  for (const int32_t pick : picks) {
    values.insert(values.end(), all.begin() + pick * width, all.begin() + (pick + 1) * width);
  }
  return values;
}

Reals gather(const Array& array, const std::vector<int32_t>& picks, int64_t width) {
  Reals all(array.size());
  array.read(0, static_cast<int32_t>(all.size()), 1, all.data());
  return gather(all, picks, width);
}

void append_heads(Reals& values, const Tensor& tensor, int32_t row,
                  const std::vector<int32_t>& heads) {
  for (const int32_t head : heads) {
    values.resize(values.size() + tensor.shape.dim);
    tensor.read(row, head, &values[values.size() - tensor.shape.dim]);
  }
}

// The layer as if it had only the sampled value heads, each with its own copy of its key head.
class Slice {
 public:
  explicit Slice(RecurLayer& layer)
      : layer_(layer),
        before_(layer.state_before),
        after_(layer.state.array().bytes()),
        plan_(layer.desc) {
    const attn_recur_desc& whole = layer.desc;
    std::set<int32_t> heads = {0, whole.v_heads - 1};
    for (Random random(1); std::ssize(heads) < std::min(kSampledHeads, whole.v_heads);) {
      heads.insert(random.between(0, whole.v_heads - 1));
    }
    v_heads_.assign(heads.begin(), heads.end());
    for (const int32_t head : heads) k_heads_.push_back(head / (whole.v_heads / whole.k_heads));
    plan_.v_heads = plan_.k_heads = static_cast<int32_t>(heads.size());
    weights_.a_log = gather(*layer.a_log, v_heads_, 1);
    weights_.dt_bias = gather(*layer.dt_bias, v_heads_, layer.a.shape.dim);
    if (whole.conv_width == 0) return;

    const int32_t key_channels = whole.k_heads * whole.dim_k;
    add_channels(0, k_heads_, whole.dim_k);
    add_channels(key_channels, k_heads_, whole.dim_k);
    add_channels(2 * key_channels, v_heads_, whole.dim_v);
    weights_.conv = gather(*layer.conv_weight, channels_, whole.conv_width);
  }

  [[nodiscard]] RecurVerdict judge(int32_t r) const {
    RecurVerdict verdict{.tolerance = std::max(bound_of(plan_.dtype), bound_of(plan_.state_dtype))};
    const RecurRequest& request = layer_.spec.requests[r];
    const int32_t first_row = layer_.first_row_of(r);
    Memory memory = stored(before_, request, layer_.start_column(request));
    for (int32_t t = 0; t < request.tokens; ++t) {
      const auto expect_within = [&](double bound, double error, const char* what) {
        verdict.error = std::max(verdict.error, error);
        if (error <= bound || !verdict.problems.empty()) return;
        verdict.problems =
            std::format("  request {}, token {}: the {} is off by {:.1e}\n", r, t, what, error);
      };
      const RecurOutput want = recur_reference(plan_, weights_, token_at(first_row + t), memory);
      Reals out;
      append_heads(out, layer_.out, first_row + t, v_heads_);
      expect_within(verdict.tolerance, relative_error(out, want.values, want.usual_norm), "output");

      const bool drafts = request.accepted > 0;
      if (!drafts && t < request.tokens - 1) continue;
      const Memory got = stored(after_, request, drafts ? t : 0);
      expect_within(verdict.tolerance, relative_error(got.recurrent, memory.recurrent),
                    "stored state");
      expect_within(0, relative_error(got.history, memory.history), "conv state");
    }
    return verdict;
  }

 private:
  void add_channels(int32_t first, const std::vector<int32_t>& heads, int32_t dim) {
    for (const int32_t head : heads) {
      for (int32_t d = 0; d < dim; ++d) channels_.push_back(first + head * dim + d);
    }
  }

  [[nodiscard]] RecurToken token_at(int32_t row) const {
    RecurToken token;
    append_heads(token.qkv, layer_.q, row, k_heads_);
    append_heads(token.qkv, layer_.k, row, k_heads_);
    append_heads(token.qkv, layer_.v, row, v_heads_);
    append_heads(token.a, layer_.a, row, v_heads_);
    append_heads(token.b, layer_.b, row, v_heads_);
    return token;
  }

  [[nodiscard]] Memory stored(const Slots::Bytes& bytes, const RecurRequest& request,
                              int32_t column) const {
    const Slots& state = layer_.state;
    Memory memory{gather(state.recurrent(bytes, layer_.slot_of(request.sequence, column)), v_heads_,
                         plan_.dim_v * plan_.dim_k)};
    const Reals history = state.history(bytes, layer_.slot_of(request.sequence), column);
    for (int32_t row = 0; row < kHistoryRows; ++row) {
      for (const int32_t channel : channels_) {
        memory.history.push_back(history[row * state.desc().conv_channels + channel]);
      }
    }
    return memory;
  }

  const RecurLayer& layer_;
  const Slots::Bytes& before_;
  const Slots::Bytes& after_;
  attn_recur_desc plan_;
  std::vector<int32_t> v_heads_;
  std::vector<int32_t> k_heads_;
  std::vector<int32_t> channels_;  // Of the convolution, if there is one.
  RecurWeights weights_;
};

}  // namespace

RecurVerdict verify_sample(RecurLayer& layer, const std::vector<int32_t>& requests) {
  const Slice slice(layer);
  std::vector<RecurVerdict> verdicts(requests.size());
  parallel_for(std::ssize(requests), [&](int64_t i) { verdicts[i] = slice.judge(requests[i]); });
  RecurVerdict all;
  for (const RecurVerdict& verdict : verdicts) {
    all = {std::max(all.error, verdict.error), verdict.tolerance, all.problems + verdict.problems};
  }
  return all;
}

}  // namespace attn::test
