// A row of the registry of the gated delta rule's kernels.
#pragma once

#include "kernels/recur/params.h"
#include "src/base/routine.h"

namespace attn::recur {

struct RecurKernel : Kernel {
  // Gives every reason why it cannot serve the plan.
  void (*supports)(const Problem& problem, Reasons& reasons);
  // Whether this build has its code for the device.
  bool (*is_built)(const Device& device);
  Routine<RunParams> code;
};

}  // namespace attn::recur
