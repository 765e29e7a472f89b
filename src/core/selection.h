// Chooses a plan's decode and prefill kernels, and says why.
#pragma once

#include "src/core/backend.h"

namespace attn {

struct Judgement {
  const Kernel* kernel = nullptr;
  attn_verdict verdict = ATTN_VERDICT_USABLE;
  const KernelCode* code = nullptr;  // NULL if this build has none for the device.
  Reasons reasons;

  std::string joined_reasons() const;
};

// What a plan would make of kernel `index`. With no `desc`: whether it runs on the device at all.
Judgement explain(const Backend& backend, const attn_plan_desc* desc, int32_t index);

class Selection {
 public:
  // `desc` gives kernel names and split settings. An unknown name throws; a plan that none serves
  // does not.
  Selection(const Backend& backend, const Problem& problem, const attn_plan_desc& desc);

  // Throws, with every reason, if the plan lacks a kernel that it needs.
  void require_served() const;

  // In the order of the registry.
  const std::vector<Judgement>& judgements() const { return judgements_; }

  // NULL if the plan has no kernel for the phase.
  const Judgement* chosen(attn_phase phase) const;

  // The chosen kernel's, with the split settings applied. All zero if there is none.
  Tiling tiling(attn_phase phase) const;

 private:
  struct Request;

  Judgement* choose(const Request& request, bool required);
  void choose_splits(const attn_plan_desc& desc, Judgement& decoder);
  bool is_tuned(const Kernel& kernel) const;
  void pass_over(attn_phase phase, const std::string& why);

  const Device& device_;
  const Problem& problem_;
  const Tuning* tuning_;  // Optional.
  Tiling decode_tiling_;
  std::vector<Judgement> judgements_;
  std::string failure_;
};

}  // namespace attn
