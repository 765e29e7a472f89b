// One kind of indexer at given capacities.
#pragma once

#include "src/core/plan.h"
#include "src/ops/cache/cache.h"
#include "src/ops/select/descriptor.h"
#include "src/ops/select/layout.h"

namespace attn::select {

class SelectPlan final : public Plan {
 public:
  static std::unique_ptr<const Plan> create(const std::shared_ptr<const Backend>& backend,
                                            const attn_select_desc& given);

  const attn_select_desc& desc() const { return desc_; }  // With no default left.

  void schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                void* stream) const override;
  void run(const Cache& cache, const attn_select_args& args, void* stream) const;

  // The arguments of those two calls, as their kernels get them.
  ScheduleParams checked(const attn_batch& batch, void* workspace, uint64_t bytes) const;
  RunParams checked(const Cache& cache, const attn_select_args& args) const;

 private:
  SelectPlan(const std::shared_ptr<const Backend>& backend, const Choice& choice,
             const SelectKernel& kernel, const Layout& layout);

  Workspace workspace_at(Buffers& buffers, void* base, uint64_t bytes) const;
  KvView keys_of(Buffers& buffers, const Cache& cache) const;

  attn_select_desc desc_;
  Problem problem_;
  const SelectKernel& kernel_;
  Layout layout_;
};

}  // namespace attn::select
