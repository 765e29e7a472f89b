// A row of the registry of the kernels that score for attn_select.
#pragma once

#include "kernels/select/params.h"
#include "src/base/routine.h"

namespace attn::select {

struct SelectKernel : Kernel {
  // Gives every reason why it cannot serve the plan.
  void (*supports)(const Problem& problem, Reasons& reasons);
  // Whether this build has its code for the device.
  bool (*is_built)(const Device& device);
  Tiling (*tiling)(const Device& device, const Problem& problem);
  Routine<RunParams> score;
};

extern const SelectKernel kSm90Kernel;
extern const SelectKernel kSm90BlockKernel;
extern const SelectKernel kPortableKernel;
extern const SelectKernel kHipKernel;
extern const SelectKernel kCpuKernel;

// Those that serve every plan. Failures throw attn::Error.
void schedule_on_host(const ScheduleParams& params, ThreadPool& pool);
void keep_best_on_host(const RunParams& params, ThreadPool& pool);

}  // namespace attn::select
