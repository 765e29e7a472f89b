// Checks an attn_select_desc, and chooses its kernel.
#pragma once

#include "kernels/select/kernel.h"
#include "src/core/selection.h"

#include <span>

namespace attn::select {

std::span<const SelectKernel* const> kernels();

class Choice {
 public:
  // Throws for a bad descriptor, but not for one that no kernel serves.
  Choice(const Backend& backend, const attn_select_desc& given);

  const attn_select_desc& desc() const { return desc_; }  // With no default left.
  const Problem& problem() const { return problem_; }
  const Selection& selection() const { return selection_; }

 private:
  attn_select_desc desc_;
  Problem problem_;
  Selection selection_;
};

}  // namespace attn::select
