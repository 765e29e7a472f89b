// A row of the registry of the gated delta rule's kernels.
#pragma once

#include "kernels/recur/chunks.h"
#include "src/base/error.h"
#include "src/base/routine.h"

namespace attn::recur {

struct RecurKernel : Kernel {
  // Gives every reason why it cannot serve the plan.
  void (*supports)(const Problem& problem, Reasons& reasons);
  // Whether this build has its code for the device.
  bool (*is_built)(const Device& device);
  Routine<RunParams> code;
  bool stores_chunks = false;  // In the workspace.
};

inline void supports_usual_sizes(const Problem& problem, Reasons& reasons) {
  if (problem.dim_k != kChunkDim || problem.dim_v != kChunkDim)
    reasons.push_back(text("head sizes are ", problem.dim_k, " and ", problem.dim_v, ", not 128"));
}

// What every prefill kernel asks of a plan.
inline void supports_chunks(const Problem& problem, Reasons& reasons) {
  supports_usual_sizes(problem, reasons);
  if (problem.max_query_len < kMinChunkedTokens) {
    reasons.push_back(text("max_query_len is ", problem.max_query_len,
                           ", and it takes only requests of at least ", kMinChunkedTokens));
  }
}

}  // namespace attn::recur
