// One list of the output. Its candidates come in rising order, and then -1.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/select/params.h"

namespace attn::select {

class List {
 public:
  // `row` counts through the lists of the round.
  ATTN_HD List(const RunParams& p, int32_t row) : problem_(p.problem) {
    const int32_t token = p.tokens().begin + row / problem_.lists();
    const int32_t list = row % problem_.lists();
    const int32_t position = p.workspace.tokens[token].position;
    position_ = p.is_scheduled() ? greater(position, -1) : -1;
    ranks_ = p.ranks_of(token, list);
    indices_ = p.indices.at<int32_t>(token, list);
  }

  ATTN_HD int32_t candidates() const { return problem_.candidates_at(position_); }
  ATTN_HD bool keeps_all() const { return candidates() <= problem_.top_k; }
  // Of each candidate, unless it keeps them all.
  ATTN_HD const Rank* ranks() const { return ranks_; }

  ATTN_HD void keep(int32_t place, int32_t candidate) const {
    if (!problem_.expands) {
      indices_[place] = candidate;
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
    ATTN_ROLLED
    for (int32_t i = (keeps_all() ? 0 : kept) + thread; i < problem_.list_width(); i += threads)
      indices_[i] = i < kept ? i : i - kept < open.size() ? open.begin + i - kept : -1;
  }

 private:
  const Problem& problem_;
  int32_t position_;
  const Rank* ranks_;
  int32_t* indices_;
};

// Reports a schedule that does not fit the call.
ATTN_HD void check_schedule(const RunParams& p) {
  if (!p.is_scheduled()) return report_fault(p.status, ATTN_FAULT_WORKSPACE, 0);
  if (p.workspace.header->token_end <= p.num_tokens) return;
  const bool known = p.num_tokens < p.problem.max_tokens;
  if (known) report_fault(p.status, ATTN_FAULT_OFFSETS, p.workspace.tokens[p.num_tokens].request);
}

}  // namespace attn::select
