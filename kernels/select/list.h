// One list of the output. Its candidates come in rising order, and then -1. As slots, one on a bad
// page is -1 too.
#pragma once

#include "kernels/select/params.h"

namespace attn::select {

class List {
 public:
  // `row` counts through the lists of the round.
  ATTN_HD List(const RunParams& p, int32_t row)
      : p_(p),
        problem_(p.problem),
        token_(p.tokens().begin + row / problem_.lists()),
        list_(row % problem_.lists()),
        ranks_(p.ranks_of(token_, list_)),
        indices_(p.indices.at<int32_t>(token_, list_)) {
    const Token token = p.workspace.tokens[token_];
    request_ = token.request;
    position_ = p.is_scheduled() ? greater(token.position, -1) : -1;
  }

  ATTN_HD int32_t candidates() const { return problem_.candidates_at(position_); }
  ATTN_HD bool keeps_all() const { return candidates() <= problem_.top_k; }
  // Of each candidate, unless it keeps them all.
  ATTN_HD const Rank* ranks() const { return ranks_; }

  ATTN_HD void keep(int32_t place, int32_t candidate) const {
    if (!problem_.expands) {
      indices_[place] = name_of(candidate);
      return;
    }
    const int32_t span = problem_.span.value;
    ATTN_ROLLED
    for (int32_t i = 0; i < span; ++i) indices_[place * span + i] = candidate * span + i;
  }

  // Writes all that does not depend on the ranks.
  ATTN_HD void write_the_rest(int32_t thread, int32_t threads) const {
    const int32_t span = problem_.expands ? problem_.span.value : 1;
    const int32_t kept = lesser(candidates(), problem_.top_k) * span;
    // The positions that no entry stands for yet.
    const Range open = problem_.expands ? Range{candidates() * span, position_ + 1} : Range{};
    if (thread == 0 && p_.index_lens)
      *p_.index_lens.at<int32_t>(token_, list_) = kept + open.size();
    ATTN_ROLLED
    for (int32_t i = (keeps_all() ? 0 : kept) + thread; i < problem_.list_width(); i += threads)
      indices_[i] = i < kept ? name_of(i) : i - kept < open.size() ? open.begin + i - kept : -1;
  }

 private:
  ATTN_HD int32_t name_of(int32_t candidate) const {
    if (!problem_.indices_are_slots) return candidate;
    int32_t request = request_;
    settle(request);  // Or each thread would find its table's row first, even for positions.
    const Slot slot = find_key(p_, request, candidate);
    return slot.valid() ? slot.page * problem_.page_size.value + slot.token : -1;
  }

  const RunParams& p_;
  const Problem& problem_;
  int32_t token_;
  int32_t list_;
  const Rank* ranks_;
  int32_t* indices_;
  int32_t request_;
  int32_t position_;
};

ATTN_HD bool schedule_fits(const RunParams& p) {
  return p.is_scheduled() && p.workspace.header->token_end <= p.num_tokens;
}

// Reports a schedule that does not fit the call.
ATTN_HD void check_schedule(const RunParams& p) {
  if (!p.is_scheduled()) return report_fault(p.status, ATTN_FAULT_WORKSPACE, 0);
  if (schedule_fits(p)) return;
  const bool known = p.num_tokens < p.problem.max_tokens;
  if (known) report_fault(p.status, ATTN_FAULT_OFFSETS, p.workspace.tokens[p.num_tokens].request);
}

}  // namespace attn::select
