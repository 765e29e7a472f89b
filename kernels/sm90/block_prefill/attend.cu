// Gives each of a round's pairs its partial rows. It is bound by the instructions of each tile,
// with only three warps for each scheduler to hide their latency.
//
// One warpgroup loads blocks of K and V. Three gather the queries of the tokens that chose each.
#include "kernels/common/code_prefetch.h"
#include "kernels/sm90/block_prefill/compute.h"
#include "kernels/sm90/block_prefill/loader.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::block_prefill {
namespace {

constexpr int kCodeBytes = 48 << 10;

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ RunParams p, const __grid_constant__ Round round,
                  const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  shared.warmer.warm(p);
  if (threadIdx.x == 0) shared.ring.init(4, 4 * kGroups);
  wait_for_prior_kernel();
  allow_next_kernel();
  shared.share.find(p, round);  // Which also publishes the barriers.
  if (shared.share.runs() == 0) return;
  if (warp_id() < 4) {
    shrink_registers<56>();
    Loader<C>(p, shared).run();
  } else {
    grow_registers<152>();
    Computer<C>(p, round, shared, warp_id() - 4).run();
  }
}

auto kernel_for(const Problem& problem) {
  constexpr attn_dtype kBf16 = ATTN_DTYPE_BF16;
  constexpr attn_dtype kF16 = ATTN_DTYPE_F16;
  const bool is_bf16 = problem.q_dtype == kBf16;
  if (is_fp8(problem.kv_dtype))
    return is_bf16 ? attend_kernel<Config<kBf16, true>> : attend_kernel<Config<kF16, true>>;
  return is_bf16 ? attend_kernel<Config<kBf16, false>> : attend_kernel<Config<kF16, false>>;
}

}  // namespace

void load_attend(const Problem& problem) { cuda::load(kernel_for(problem), sizeof(Shared)); }

void launch_attend(const RunParams& p, const Round& round, void* stream) {
  const int32_t pairs = round.lists.size() * p.problem.top_k;
  const int32_t blocks = greater(p.workspace.prefill.workers, ceil_div(pairs, kThreads));
  cuda::launch_dependent(kernel_for(p.problem), blocks, kThreads, sizeof(Shared), stream, p, round,
                         knows_code_address());
}

}  // namespace attn::sm90::block_prefill
