#include "kernels/portable/recur/launch.h"

#include "kernels/portable/recur/chunks/chunk.h"
#include "src/base/gpu.h"

namespace attn::recur {

void load_chunks() {
  const ChunkKernels kernels = chunk_kernels();
  gpu::load(kernels.prepare, kPrepareSharedBytes);
  gpu::load(kernels.advance, kAdvanceStages * kChunkBytes);
}

void launch_chunks(const RunParams& p, void* stream) {
  constexpr int32_t kMaxGridRequests = 16;  // Past this many a block takes several.
  const int32_t tokens = lesser(p.num_tokens, p.problem.max_tokens);
  const int32_t requests = most_long_requests(p);
  if (requests == 0) return;
  const ChunkKernels kernels = chunk_kernels();
  const int32_t heads = p.problem.v_heads;
  gpu::launch_dependent(kernels.prepare, dim3(chunks_before(tokens), heads), kPrepareThreads,
                        kPrepareSharedBytes, stream, p);
  gpu::launch_dependent(kernels.advance,
                        dim3(kChunkDim / kAdvanceRows, heads, lesser(requests, kMaxGridRequests)),
                        kAdvanceWaves * kernels.lanes, kAdvanceStages * kChunkBytes, stream, p);
}

}  // namespace attn::recur
