// A block's share of the work, and what its warps pass each other.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/lanes.h"
#include "kernels/portable/recur/launch.h"

namespace attn::recur {

constexpr int kThreads = 4 * kLanes;
constexpr int kTileRows = 32;  // Of a value head's state, and so values of v and of the output.
constexpr int kBlockKeys = kMaxPortableDimK;

struct Place {
  int32_t head;
  int32_t k_head;
  int32_t first_row;
  int32_t rows;  // Whole tiles, of which only a lone one may pass dim_v.
};

// How many of them exist.
ATTN_DEVICE int32_t rows_of(const Problem& problem, const Place& place) {
  return lesser(place.rows, problem.dim_v - place.first_row);
}

// One token, ready for the recurrence. q and k are 0 from dim_k on.
struct alignas(16) Token {
  float q[kBlockKeys];
  float k[kBlockKeys];
  float v[kBlockKeys];  // From the block's first row on.
  float decay[kBlockKeys];
  float beta;
};

// Over each aligned group of kWidth lanes, all of which get the same bits.
template <int kWidth>
ATTN_DEVICE float sum_over_lanes(float value) {
  for (int other = kWidth / 2; other > 0; other /= 2) value += from_lane_xor(value, other);
  return value;
}

}  // namespace attn::recur
