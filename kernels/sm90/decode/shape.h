// Sizes of the decode kernel. Plain C++, since the schedule needs them too.
#pragma once

#include "kernels/sm90/instance.h"

namespace attn::sm90::decode {

constexpr int kTileRows = 16;  // Packed query rows in one mma.sync.

// 192 stands for 192/128, which has 16-bit instances only.
constexpr int padded_dim(const Problem& problem) {
  const int dim = greater(problem.dim_qk, problem.dim_v);
  if (dim <= 128) return dim <= 64 ? 64 : 128;
  if (dim > kMaxDim) return kTwinDim;
  return dim <= 192 && problem.dim_v <= 128 && !is_fp8(problem.kv_dtype) ? 192 : 256;
}

// The most tiles of rows in an item: as many as a warp has registers for.
constexpr int max_row_tiles(int dim) { return dim <= 128 ? 2 : 1; }
constexpr int max_rows(int dim) { return max_row_tiles(dim) * kTileRows; }

}  // namespace attn::sm90::decode
