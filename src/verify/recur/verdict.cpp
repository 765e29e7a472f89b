#include "src/verify/recur/layer.h"

#include "src/verify/recur/accuracy.h"

#include <algorithm>

namespace attn::test {
namespace {

constexpr int kProblemsShown = 4;

std::vector<double> row_of(std::initializer_list<const Tensor*> tensors, int32_t row) {
  std::vector<double> values;
  for (const Tensor* tensor : tensors) {
    for (int32_t head = 0; head < tensor->shape.heads; ++head) {
      values.resize(values.size() + tensor->shape.dim);
      tensor->read(row, head, &values[values.size() - tensor->shape.dim]);
    }
  }
  return values;
}

std::vector<double> values_of(const ArrayPtr& array) {
  std::vector<double> values(array ? array->size() : 0);
  if (array) array->read(0, static_cast<int32_t>(values.size()), 1, values.data());
  return values;
}

class Judge {
 public:
  explicit Judge(RecurLayer& layer)
      : layer_(layer),
        weights_{values_of(layer.a_log), values_of(layer.dt_bias), values_of(layer.conv_weight)},
        own_{&layer.state, layer.state_before} {
    verdict_.tolerance = std::max(bound_of(layer.desc.dtype), bound_of(layer.desc.state_dtype));
    if (!layer.draft_state) return;
    drafts_ = {&*layer.draft_state, Slots::Bytes(layer.draft_state->array().bytes().size(), 0xFF)};
  }

  RecurVerdict judge() {
    const RecurCase& spec = layer_.spec;
    int32_t row = spec.first_row;
    expect_rows(0, row, NAN, "a row before the batch");
    for (int32_t r = 0; r < std::ssize(spec.requests); ++r) {
      const RecurRequest& request = spec.requests[r];
      if (request.skipped) {
        expect_rows(row, row + request.tokens, 0, "a skipped request's row");
      } else if (!request.at_fault && request.tokens > 0) {
        judge_request(r, row);
      }
      row += request.tokens;
    }
    expect_rows(row, layer_.desc.max_tokens, spec.keep_padding ? NAN : 0, "a padding row");
    if (!layer_.out.gaps_poisoned()) note("the gaps of out were written");
    for (const Store* store : {&own_, &drafts_}) {
      if (store->slots == nullptr || store->expected == store->slots->array().bytes()) continue;
      note(std::format("{} changed where no request stores",
                       store == &own_ ? "state" : "draft_state"));
    }
    return verdict_;
  }

 private:
  struct Store {
    Slots* slots = nullptr;
    Slots::Bytes expected;  // What it held, with each result that has been judged.
  };

  void note(const std::string& problem) {
    if (++problems_ <= kProblemsShown) verdict_.problems += "  " + problem + "\n";
  }

  void expect_within(double error, const char* what, int32_t r, int32_t token) {
    verdict_.error = std::max(verdict_.error, error);
    if (error <= verdict_.tolerance) return;
    note(std::format("request {}, token {}: the {} is off by {:.1e}", r, token, what, error));
  }

  void expect_rows(int32_t begin, int32_t end, double value, const char* what) {
    for (int32_t row = begin; row < end; ++row) {
      const std::vector<double> got = row_of({&layer_.out}, row);
      if (relative_error(got, std::vector(got.size(), value)) == 0) continue;
      note(std::format("row {} is {}, but does not hold {:g}", row, what, value));
    }
  }

  Memory start_of(const RecurRequest& request) const {
    const int32_t column = layer_.start_column(request);
    Memory memory{
        layer_.state.recurrent(layer_.state_before, layer_.slot_of(request.sequence, column)),
        layer_.state.history(layer_.state_before, layer_.slot_of(request.sequence), column)};
    if (request.is_new) {
      std::ranges::fill(memory.recurrent, 0);
      std::ranges::fill(memory.history, 0);
    }
    return memory;
  }

  void judge_request(int32_t r, int32_t first_row) {
    const RecurRequest& request = layer_.spec.requests[r];
    const Drafts drafts = request.accepted > 0 ? layer_.spec.drafts : Drafts::kNone;
    const int32_t own_slot = layer_.slot_of(request.sequence);
    Memory memory = start_of(request);
    std::vector<Memory> nodes;  // Of a tree.
    for (int32_t t = 0; t < request.tokens; ++t) {
      if (t > 0 && !request.parents.empty()) memory = nodes[request.parents[t]];
      const int32_t row = first_row + t;
      const RecurToken token{row_of({&layer_.q, &layer_.k, &layer_.v}, row),
                             row_of({&layer_.a}, row), row_of({&layer_.b}, row)};
      const RecurOutput want = recur_reference(layer_.desc, weights_, token, memory);
      expect_within(relative_error(row_of({&layer_.out}, row), want.values, want.usual_norm),
                    "output", r, t);
      if (!request.parents.empty()) nodes.push_back(memory);

      const auto expect_stored = [&](Store& store, int32_t slot, int32_t conv_slot, int32_t from) {
        const Slots::Bytes& bytes = store.slots->array().bytes();
        expect_within(relative_error(store.slots->recurrent(bytes, slot), memory.recurrent),
                      "stored state", r, t);
        if (relative_error(store.slots->history(bytes, conv_slot, from), memory.history) != 0) {
          note(std::format("request {}, token {}: the conv rows are not its last inputs", r, t));
        }
        store.slots->copy_recurrent(store.expected, slot);
        store.slots->copy_history(store.expected, conv_slot, from);
      };
      if (drafts == Drafts::kInColumns) {
        expect_stored(own_, layer_.slot_of(request.sequence, t), own_slot, t);
      } else if (drafts == Drafts::kApart) {
        const int32_t slot = r * layer_.desc.max_draft_len + t;
        expect_stored(drafts_, slot, slot, 0);
      } else if (t == request.tokens - 1) {
        expect_stored(own_, own_slot, own_slot, 0);
      }
    }
  }

  RecurLayer& layer_;
  RecurWeights weights_;
  Store own_;
  Store drafts_;
  RecurVerdict verdict_;
  int problems_ = 0;
};

}  // namespace

RecurVerdict verify(RecurLayer& layer) { return Judge(layer).judge(); }

}  // namespace attn::test
