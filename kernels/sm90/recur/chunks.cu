// The gated delta rule over long requests on Hopper, in bf16. A block takes one value head.
//
// Eight warps each prepare a whole chunk of 16 tokens in shared memory, and two warpgroups take the
// state through those in order. So memory sees only the inputs and the output. It is bound by the
// instructions that one SM can issue. Where SMs would be idle, other blocks do the preparing.
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/recur/advance.h"
#include "kernels/sm90/recur/launch.h"
#include "kernels/sm90/recur/prepare.h"
#include "src/base/cuda/runtime.h"

namespace attn::recur::sm90 {
namespace {

constexpr int kThreads = (kPreparingWarps + kAdvancingWarps) * kLanes;

// Lets the compiler drop the code for other types.
ATTN_DEVICE RunParams in_bf16(RunParams p) {
  p.problem.dtype = ATTN_DTYPE_BF16;
  return p;
}

template <class Role>
ATTN_DEVICE void serve_requests(const RunParams& p, Role role) {
  const Header& header = *p.workspace.header;
#pragma unroll 1
  for (unsigned i = blockIdx.z; i < header.long_requests; i += gridDim.z) {
    const int r = p.workspace.long_requests[i];
    const Request request =
        read_request(p, r, r < served_requests(p, header) ? p.workspace.entries[r] : Entry{});
    if (is_chunked(p, request)) role.serve(request);
  }
}

// A batch with up to `few` long requests is for the launch with helpers, and any other for the
// other.
template <bool kChannelGates, bool kConvolves>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ RunParams given, const int32_t few) {
  extern __shared__ __align__(1024) char memory[];
  // Through a register, or each use would first ask the hardware for the block's place in its
  // cluster.
  const int address = uniform(static_cast<int>(shared_address(memory)));
  auto& shared = *static_cast<Shared*>(__cvta_shared_to_generic(address));
  const RunParams p = in_bf16(given);
  const Header header = *p.workspace.header;
  const auto head = static_cast<int>(blockIdx.x);
  if (threadIdx.x == 0) shared.ring.init(blockIdx.y > 0 ? kAdvancingWarps : 1, kAdvancingWarps);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (served_requests(p, header) == 0 || blockIdx.z >= header.long_requests ||
      has_helpers() != (header.long_requests <= few))
    return;
  constexpr int kGates = kChannelGates ? kChunkDim : 1;
  if (thread_id() < kGates) {
    shared.biases[thread_id()] =
        load_float(p.dt_bias.at(head * kGates + thread_id()), p.dt_bias.dtype);
  }
  __syncthreads();  // Publishes them and the barriers.
  if (has_helpers()) publish_barriers_to_cluster();

  const int helper = static_cast<int>(blockIdx.y) - 1;
  if (const int warp = warp_id(); warp < kPreparingWarps || helper >= 0) {
    shrink_registers<112>();
    if (!has_helpers() || (helper >= 0 && warp < kStages)) {
      const int turn = greater(helper, 0) * kStages + warp;
      serve_requests(p, Preparer<kChannelGates, kConvolves>(p, shared, head, turn));
    }
  } else {
    grow_registers<144>();
    serve_requests(p, Advancer<kChannelGates>(p, shared, head, warp - kPreparingWarps));
  }
  if (has_helpers()) leave_cluster();
}

constexpr void (*kInstances[2][2])(RunParams, int32_t) = {
    {kernel<false, false>, kernel<false, true>}, {kernel<true, false>, kernel<true, true>}};

}  // namespace

void load_chunks() {
  static_assert(sizeof(Shared) <= 227 * 1024);
  for (int i = 0; i < 4; ++i) cuda::load(kInstances[i / 2][i % 2], sizeof(Shared));
}

void launch_chunks(const RunParams& p, void* stream) {
  constexpr int32_t kMaxBlocks = 512;    // Each takes a whole SM, even if it finds no work.
  constexpr int32_t kMaxClusters = 40;   // That a whole H100 holds at once.
  constexpr int32_t kLeastTokens = 512;  // That repay a launch which may find no work.
  const Problem& problem = p.problem;
  const auto instance = kInstances[problem.channel_gates ? 1 : 0][problem.convolves ? 1 : 0];
  const int32_t most = most_long_requests(p);
  const int32_t few =
      p.num_tokens < kLeastTokens ? 0 : lesser(most, kMaxClusters / problem.v_heads);
  const auto launch = [&](int32_t blocks, int32_t requests) {
    cuda::launch_in_clusters(instance, dim3(problem.v_heads, blocks, requests), kThreads,
                             sizeof(Shared), stream, p, few);
  };
  if (few > 0) launch(1 + kHelpers, few);
  if (most > few) launch(1, lesser(most, ceil_div(kMaxBlocks, problem.v_heads)));
}

}  // namespace attn::recur::sm90
