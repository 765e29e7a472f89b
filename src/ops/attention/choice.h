// Which kernels an attention plan needs, and how its decode work is split.
#pragma once

#include "kernels/common/attention_kernel.h"
#include "src/core/selection.h"

namespace attn {

class AttentionChoice {
 public:
  // A bad descriptor or an unknown kernel throws. A plan that no kernel serves does not.
  AttentionChoice(const Backend& backend, const attn_plan_desc& given);

  // With no default left.
  const attn_plan_desc& desc() const { return desc_; }
  const Problem& problem() const { return problem_; }
  const Selection& selection() const { return selection_; }

  // The chosen kernel's, with the split settings applied. All zero if there is none.
  const Tiling& decode_tiling() const { return decode_tiling_; }
  const Tiling& prefill_tiling() const { return prefill_tiling_; }

 private:
  void apply_splits(Judgement& decoder, const Tuning* tuning);
  const Judgement* choose_prefill(const Selection::Request& request, const Judgement* decoder);

  attn_plan_desc desc_;
  Problem problem_;
  Selection selection_;
  Tiling decode_tiling_;
  Tiling prefill_tiling_;
};

}  // namespace attn
