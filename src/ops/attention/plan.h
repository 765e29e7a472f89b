// One kind of attention layer at given capacities: its kernels, and the layout of its workspace.
#pragma once

#include "kernels/schedule/layout.h"
#include "src/core/plan.h"
#include "src/ops/attention/choice.h"
#include "src/ops/attention/step.h"

#include <map>

namespace attn {

class AttentionPlan final : public Plan {
 public:
  static std::unique_ptr<const Plan> create(std::shared_ptr<const Backend> backend,
                                            const attn_plan_desc& given);

  const attn_plan_desc& desc() const { return desc_; }  // With no default left.

  void schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                void* stream) const override;
  void run(const Caches& caches, const attn_run_args& args, void* stream) const;

  // What a schedule and a run give their kernels.
  ScheduleParams checked(const attn_batch& batch, void* workspace, uint64_t bytes) const;
  RunParams checked(const Caches& caches, const attn_run_args& args) const;

 private:
  AttentionPlan(std::shared_ptr<const Backend> backend, const AttentionChoice& choice,
                const WorkspaceLayout& layout);

  Workspace workspace_at(Buffers& buffers, void* base, uint64_t bytes) const;

  attn_plan_desc desc_;
  Problem problem_;
  WorkspaceLayout layout_;
  std::map<attn_phase, const KernelCode*> kernels_;  // By role. Prefill is optional.
};

}  // namespace attn
