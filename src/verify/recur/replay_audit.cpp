// Compares results for a capture's inputs with the float64 gated delta rule.
#include "src/verify/recur/replay.h"

#include "src/verify/recur/accuracy.h"

#include <algorithm>

namespace attn::test {
namespace {

using formats::RecurCaptureT;
using Bytes = std::vector<uint8_t>;

std::vector<double> values_in(const Bytes& bytes, attn_dtype dtype, int64_t first, int64_t count) {
  std::vector<double> values(count);
  if (count > 0)
    ref_load_row(bytes.data(), dtype, first, static_cast<int32_t>(count), 1, values.data());
  return values;
}

std::vector<double> values_of(const formats::WeightsT* weights) {
  if (weights == nullptr) return {};
  const auto dtype = static_cast<attn_dtype>(weights->dtype);
  return values_in(weights->data, dtype, 0, std::ssize(weights->data) / ref_dtype_bytes(dtype));
}

double recur_tolerance(const attn_recur_desc& plan) {
  return std::max(bound_of(plan.dtype), bound_of(plan.state_dtype));
}

// Of the requests from `first` up to `last`.
bool same_rows(const RecurCaptureT& c, const RecurResult& a, const RecurResult& b, int32_t first,
               int32_t last) {
  const auto start = [&](const RecurResult& result, int32_t request) {
    const int64_t row = std::clamp<int64_t>(c.batch->q_offsets->values[request], 0, c.num_tokens);
    return result.out.begin() + row * (std::ssize(result.out) / std::max(c.num_tokens, 1));
  };
  return std::equal(start(a, first), start(a, last), start(b, first));
}

// Follows one request, and notes the first thing that each result has wrong.
class RequestJudge {
 public:
  RequestJudge(const RecurCaptureT& capture, const std::vector<RecurResult>& results, int32_t r)
      : c_(capture),
        plan_(formats::desc_of(*capture.plan)),
        results_(results),
        verdicts_(results.size()),
        r_(r),
        first_row_(capture.batch->q_offsets->values[r]),
        tokens_(static_cast<int32_t>(capture.batch->q_offsets->values[r + 1] - first_row_)),
        columns_(slot_columns(capture)) {
    const bool is_draft = c_.is_draft.empty() || c_.is_draft[r] != 0;
    if (is_draft && c_.draft_recurrent) drafts_ = Drafts::kApart;
    if (is_draft && !c_.accepted.empty()) drafts_ = Drafts::kInColumns;
  }

  std::vector<RecurVerdict> judge(const RecurWeights& weights) {
    const bool in_columns = drafts_ == Drafts::kInColumns;
    // A skipped request's count may be stale.
    const bool is_counted = in_columns && c_.accepted[r_] >= 1 && c_.accepted[r_] <= columns_;
    const int32_t column = is_counted ? c_.accepted[r_] - 1 : 0;
    if (slot_at(0) < 0 || slot_at(column) < 0) {
      for (int32_t t = 0; t < tokens_; ++t) expect_output(t, {std::vector(out_size(), 0.0)});
      return verdicts_;
    }

    const Memory before = memory_before(column);
    Memory memory = before;
    if (c_.batch->kv_lens && c_.batch->kv_lens->values[r_] <= tokens_) {
      std::ranges::fill(memory.recurrent, 0);
      std::ranges::fill(memory.history, 0);
    }
    const bool is_tree = drafts_ == Drafts::kApart && !c_.parents.empty();
    std::vector<Memory> nodes;
    for (int32_t t = 0; t < tokens_; ++t) {
      if (is_tree && t > 0) memory = nodes[c_.parents[r_ * plan_.max_draft_len + t]];
      expect_output(t, recur_reference(plan_, weights, token_at(t), memory));
      if (is_tree) nodes.push_back(memory);
      if (drafts_ == Drafts::kApart) {
        expect_draft(t, memory);
      } else if (in_columns || t == tokens_ - 1) {
        const int32_t to = in_columns ? t : 0;
        expect_stored(t, &RecurResult::state, slot_at(to), conv_row(to), memory);
      }
    }
    if (drafts_ == Drafts::kApart)
      expect_stored(tokens_ - 1, &RecurResult::state, slot_at(0), conv_row(0), before);
    return verdicts_;
  }

 private:
  int64_t slot_at(int32_t column) const {
    return c_.slots->values[int64_t{r_} * columns_ + column];
  }
  int64_t conv_row(int32_t column) const {
    return slot_at(0) * (kHistoryRows - 1 + columns_) + column;
  }
  int64_t out_size() const { return int64_t{plan_.v_heads} * plan_.dim_v; }

  std::vector<double> recurrent(const Bytes& bytes, int64_t slot) const {
    const int64_t size = out_size() * plan_.dim_k;
    return values_in(bytes, plan_.state_dtype, slot * size, size);
  }

  std::vector<double> history(const Bytes& bytes, int64_t row) const {
    const int64_t channels = plan_.conv_width > 0 ? conv_channels(plan_) : 0;
    return values_in(bytes, plan_.dtype, row * channels, kHistoryRows * channels);
  }

  Memory memory_before(int32_t column) const {
    Memory memory{recurrent(c_.recurrent_before->data, slot_at(column))};
    if (c_.conv_before) memory.history = history(c_.conv_before->data, conv_row(column));
    return memory;
  }

  std::vector<double> row_of(const Bytes& bytes, int32_t t) const {
    const int64_t size = std::ssize(bytes) / ref_dtype_bytes(plan_.dtype) / c_.num_tokens;
    return values_in(bytes, plan_.dtype, (first_row_ + t) * size, size);
  }

  RecurToken token_at(int32_t t) const {
    RecurToken token{{}, row_of(c_.a->data, t), row_of(c_.b->data, t)};
    for (const formats::TensorT* part : {c_.q.get(), c_.k.get(), c_.v.get()}) {
      const std::vector<double> row = row_of(part->data, t);
      token.qkv.insert(token.qkv.end(), row.begin(), row.end());
    }
    return token;
  }

  void note(size_t result, int32_t t, const std::string& problem) {
    std::string& problems = verdicts_[result].problems;
    if (problems.empty()) problems = std::format("request {}, token {}: {}\n", r_, t, problem);
  }

  void expect_within(size_t result, int32_t t, const char* what, double error) {
    verdicts_[result].error = std::max(verdicts_[result].error, error);
    if (error <= recur_tolerance(plan_)) return;
    note(result, t, std::format("the {} is off by {:.1e}", what, error));
  }

  void expect_output(int32_t t, const RecurOutput& want) {
    for (size_t i = 0; i < results_.size(); ++i) {
      expect_within(i, t, "output",
                    relative_error(row_of(results_[i].out, t), want.values, want.usual_norm));
    }
  }

  // A draft may have no slot for a token.
  void expect_stored(int32_t t, RecurResult::State RecurResult::* store, int64_t slot, int64_t row,
                     const Memory& want) {
    for (size_t i = 0; i < results_.size(); ++i) {
      const RecurResult::State& state = results_[i].*store;
      if (slot >= 0)
        expect_within(i, t, "stored state",
                      relative_error(recurrent(state.recurrent, slot), want.recurrent));
      const auto same = [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      };
      if (!std::ranges::equal(history(state.conv, row), want.history, same))
        note(i, t, "the conv rows are not its last inputs");
    }
  }

  void expect_draft(int32_t t, const Memory& want) {
    const auto found = std::ranges::equal_range(c_.draft_slots, r_ * plan_.max_draft_len + t);
    const int64_t place = found.begin() - c_.draft_slots.begin();
    if (!found.empty())
      return expect_stored(t, &RecurResult::drafts, place, place * kHistoryRows, want);
    for (size_t i = 0; i < results_.size(); ++i) note(i, t, "the capture lacks its draft slot");
  }

  const RecurCaptureT& c_;
  attn_recur_desc plan_;
  const std::vector<RecurResult>& results_;
  std::vector<RecurVerdict> verdicts_;
  int32_t r_;
  int64_t first_row_;
  int32_t tokens_;
  int32_t columns_;
  Drafts drafts_ = Drafts::kNone;
};

}  // namespace

bool same_bits(const RecurCaptureT& capture, const RecurResult& a, const RecurResult& b) {
  return same_rows(capture, a, b, 0, capture.batch->num_requests) && a.state == b.state &&
         a.drafts == b.drafts;
}

RecurAudit audit(const RecurCaptureT& capture, const std::vector<RecurResult>& results,
                 double products) {
  const attn_recur_desc plan = formats::desc_of(*capture.plan);
  const std::vector<int64_t>& offsets = capture.batch->q_offsets->values;
  std::vector<int32_t> requests = Random(1).permutation(capture.batch->num_requests);
  std::erase_if(requests, [&](int32_t r) { return offsets[r] == offsets[r + 1]; });
  std::ranges::stable_partition(requests, [&](int32_t r) {
    return !same_rows(capture, results.front(), results.back(), r, r + 1);
  });
  RecurAudit all{.requests = std::ssize(requests)};
  for (; all.compared < all.requests && products > 0; ++all.compared) {
    const int32_t r = requests[all.compared];
    products -= 5.0 * static_cast<double>(offsets[r + 1] - offsets[r]) * plan.v_heads * plan.dim_v *
                plan.dim_k;
  }
  requests.resize(all.compared);
  std::ranges::sort(requests);

  const RecurWeights weights{values_of(capture.a_log.get()), values_of(capture.dt_bias.get()),
                             values_of(capture.conv_weight.get())};
  std::vector<std::vector<RecurVerdict>> each(requests.size());
  parallel_for(all.compared, [&](int64_t i) {
    each[i] = RequestJudge(capture, results, requests[i]).judge(weights);
  });
  constexpr size_t kEnoughText = 500;
  for (size_t i = 0; i < results.size(); ++i) {
    RecurVerdict& verdict =
        all.verdicts.emplace_back(RecurVerdict{.tolerance = recur_tolerance(plan)});
    for (const std::vector<RecurVerdict>& request : each) {
      verdict.error = std::max(verdict.error, request[i].error);
      if (verdict.problems.size() < kEnoughText) verdict.problems += request[i].problems;
    }
  }
  return all;
}

}  // namespace attn::test
