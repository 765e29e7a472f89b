// Checks an attn_recur_desc, and chooses its kernels.
#pragma once

#include "kernels/recur/kernel.h"
#include "src/core/selection.h"

#include <span>

namespace attn::recur {

// A GPU's grid has a row for each head, and all channels' weights can be counted in 32 bits.
constexpr int32_t kMaxRecurHeads = 1 << 12;
constexpr int32_t kMaxRecurHeadSize = 1 << 12;

std::span<const RecurKernel* const> kernels();

class Choice {
 public:
  // Throws for a bad descriptor, but not for one that no kernel serves.
  Choice(const Backend& backend, const attn_recur_desc& given);

  const attn_recur_desc& desc() const { return desc_; }  // With no default left.
  const Problem& problem() const { return problem_; }
  const Selection& selection() const { return selection_; }

 private:
  attn_recur_desc desc_;
  Problem problem_;
  Selection selection_;
};

}  // namespace attn::recur
