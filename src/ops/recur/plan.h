// One kind of linear-attention layer at given capacities.
#pragma once

#include "src/core/plan.h"
#include "src/ops/recur/descriptor.h"
#include "src/ops/recur/state.h"

namespace attn::recur {

class RecurPlan final : public Plan {
 public:
  static std::unique_ptr<const Plan> create(std::shared_ptr<const Backend> backend,
                                            const attn_recur_desc& given);

  const attn_recur_desc& desc() const { return desc_; }  // With no default left.

  void schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                void* stream) const override;
  // `draft_state` stands in for that of `args`.
  void run(const State& state, const State* draft_state, const attn_recur_args& args,
           void* stream) const;

  // The arguments of those two calls, as their kernels get them.
  ScheduleParams checked(const attn_batch& batch, void* workspace, uint64_t bytes) const;
  RunParams checked(const State& state, const State* draft_state,
                    const attn_recur_args& args) const;

 private:
  RecurPlan(std::shared_ptr<const Backend> backend, const Choice& choice);

  Workspace workspace_at(Buffers& buffers, void* base, uint64_t bytes) const;

  attn_recur_desc desc_;
  Problem problem_;
  std::vector<const Kernel*> kernels_;  // One for each role that is filled, in launch order.
};

}  // namespace attn::recur
