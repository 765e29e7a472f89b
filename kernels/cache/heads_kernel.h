// The GPU kernel of a write with norms.
#pragma once

#include "kernels/cache/write_normed.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "src/base/gpu.h"

namespace attn {

// Where the blocks of K, of V and of Q end along a grid's x.
struct TensorBlocks {
  int32_t ends[Head::kTensors];
};

// Warps take one tensor's heads along x, and rows along y. A head's lanes lie along the block's x,
// and each has one piece of it. With kLong they may have more, and a warp has no other rows or
// heads: z goes on where y ends.
template <class Job, bool kLong>
__global__ void __launch_bounds__(kLanes)
    move_heads_kernel(const ATTN_GRID_CONSTANT Job job, const TensorBlocks blocks) {
  const auto block = static_cast<int32_t>(blockIdx.x);
  const auto [v_begin, q_begin, end] = blocks.ends;
  const Head::Tensor tensor = block >= q_begin ? Head::kQ : block >= v_begin ? Head::kV : Head::kK;
  const Range peers = block >= q_begin   ? Range{q_begin, end}
                      : block >= v_begin ? Range{v_begin, q_begin}
                                         : Range{0, v_begin};
  const auto lane = static_cast<int32_t>(threadIdx.x);
  const auto lanes = static_cast<int32_t>(blockDim.x);
  const auto own = static_cast<int32_t>(threadIdx.y);
  const int32_t first = (block - peers.begin) * static_cast<int32_t>(blockDim.y);
  const int32_t step = peers.size() * static_cast<int32_t>(blockDim.y);
  const int32_t heads = job.heads_of(tensor);
  const auto total = [&](float sum) {
#pragma unroll
    for (int other = kLanes / 2; other > 0; other /= 2) {
      const float theirs = from_lane_xor(sum, other);
      sum += other < lanes ? theirs : 0;
    }
    return sum;
  };
  const int32_t rows = job.rows();
  const auto row_step = static_cast<int32_t>(gridDim.y);
  auto token = static_cast<int32_t>(blockIdx.y);
  wait_for_prior_kernel();
  allow_next_kernel();
  if constexpr (kLong) {
    token += static_cast<int32_t>(blockIdx.z) * row_step;
    if (token >= rows) return;
    auto row = job.read_row(token);
    job.move_head(row, {tensor, first + own}, lane, lanes, total);
  } else {
    typename Job::Mover mover(job, tensor, lane);
    // An SM's loads return in order, so the values only come as far as L2 before the small ones.
    const auto prefetch = [&](int32_t of_token) {
      ATTN_ROLLED
      for (int32_t head = first + own + lane * step; head < heads; head += lanes * step)
        job.prefetch(of_token, {tensor, head});
    };
    prefetch(token);
    ATTN_ROLLED
    for (bool is_first = true; token < rows; is_first = false) {
      auto row = job.read_row(token);
      if (is_first) mover.read_weights();
      mover.aim(row);
      // Lanes without a head repeat the last, and store nothing.
      const auto fetch = [&](int32_t h) {
        return mover.fetch(row.token, lesser(h + own, heads - 1));
      };
      auto next = fetch(first);
      token += lesser(row_step, rows - token);
      if (token < rows) prefetch(token);
      ATTN_ROLLED
      for (int32_t h = first; h < heads; h += step) {
        const float sum = mover.take(next);
        if (h + step < heads) next = fetch(h + step);
        const float squares = total(sum);
        if (h + own < heads) mover.write(row, h + own, squares);
      }
    }
  }
}

}  // namespace attn
