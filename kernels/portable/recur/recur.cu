// The gated delta rule, token by token.
//
// Decode is bound by memory: it reads and writes each state once. The rows of a state do not depend
// on each other, so in a small batch a block takes 32 of them, which gives 128 blocks for one
// request of 32 heads. Each block convolves its head's q and k for itself, so in a large batch it
// takes more. A long request is bound by the latency of a token: one barrier, with the next token's
// loads in flight.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/warmer.h"
#include "kernels/portable/recur/serve.h"
#include "kernels/portable/recur/state_tiles.h"

namespace attn::recur {
namespace {

// The blocks on an SM. On AMD this counts the waves on a SIMD, and more than two would spill.
#ifdef __HIPCC__
constexpr int kResident = 2;
#else
constexpr int kResident = 4;
#endif

template <attn_dtype kStateDtype, bool kUsual>
__global__ void __launch_bounds__(kThreads, kResident)
    recur_kernel(const ATTN_GRID_CONSTANT RunParams p, const int32_t rows, const bool knows_code) {
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  __shared__ ParameterWarmer<kThreads / kLanes> warmer;
  warmer.warm(p);
  if constexpr (kUsual) {
    serve_batch<StateTiles<kStateDtype>>(as_usual(p), rows);
  } else {
    serve_batch<StateTiles<kStateDtype>>(p, rows);
  }
}

using Instance = void (*)(RunParams, int32_t, bool);

Instance instance_for(attn_dtype state_dtype, bool usual) {
  if (state_dtype == ATTN_DTYPE_F16) return recur_kernel<ATTN_DTYPE_F16, false>;
  if (state_dtype == ATTN_DTYPE_BF16) {
    return usual ? recur_kernel<ATTN_DTYPE_BF16, true> : recur_kernel<ATTN_DTYPE_BF16, false>;
  }
  return usual ? recur_kernel<ATTN_DTYPE_F32, true> : recur_kernel<ATTN_DTYPE_F32, false>;
}

}  // namespace

void load_portable() {
  for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32}) {
    for (const bool usual : {false, true})
      gpu::load(instance_for(dtype, usual), size_t{kMostTiles - 1} * kTileBytes);
  }
}

void launch_portable(const RunParams& params, void* stream) {
  const Grid grid(params, /*resident=*/4);
  gpu::launch_dependent(instance_for(params.problem.state_dtype, is_usual(params)), grid.blocks,
                        kThreads, size_t{kTileBytes} * (grid.tiles - 1), stream, params,
                        grid.tiles * kTileRows, knows_code_address());
}

}  // namespace attn::recur
