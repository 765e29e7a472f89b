// A chunk of 16 tokens in shared memory, and the fragments in which warps hold its parts.
// kernels/recur/chunks.h has the arithmetic.
#pragma once

#include "kernels/recur/chunks.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/ptx/mma.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::recur::sm90 {

using namespace attn::sm90;

constexpr int kSteps = kChunkDim / 16;  // Fragments in a head.

// Even tokens take the first eight rows, so that a lane holds two neighbours of a fragment.
ATTN_DEVICE int row_of(int token) { return token / 2 + token % 2 * 8; }
ATTN_DEVICE int token_in(int row) { return row % 8 * 2 + row / 8; }

// A warp's 16 x 16 values. Value e of lane l is in row l / 4 + 8 (e / 2 % 2), and in column
// 2 (l % 4) + e % 2 + 8 (e / 4).
using Sums = float[8];

ATTN_DEVICE int row_token(int e) { return lane_id() / 4 * 2 + e / 2 % 2; }
ATTN_DEVICE int column_token(int e) { return lane_id() % 4 * 4 + e % 2 * 2 + e / 4; }

// The same in 16 bits, with values 2n and 2n + 1 in word n.
struct alignas(16) Fragment {
  uint32_t words[4];
};

template <attn_dtype kType = ATTN_DTYPE_F16>
ATTN_DEVICE Fragment narrowed(const float* sums) {
  return {{pack<kType>(sums[0], sums[1]), pack<kType>(sums[2], sums[3]),
           pack<kType>(sums[4], sums[5]), pack<kType>(sums[6], sums[7])}};
}

ATTN_DEVICE float bf16_at(const uint32_t* words, int e) {
  return float_from_bits(e % 2 == 0 ? words[e / 2] << 16 : words[e / 2] & 0xFFFF0000U);
}

// sums += a b^T
ATTN_DEVICE void multiply(float* sums, const Fragment& a, const Fragment& b) {
  mma<ATTN_DTYPE_F16>(sums, a.words, b.words[0], b.words[2]);
  mma<ATTN_DTYPE_F16>(sums + 4, a.words, b.words[1], b.words[3]);
}

// Bounds on what tokens add to the length of a state's row, and to its square. A token moves the
// row towards v along its key, which adds at most beta |v| and beta v^2.
struct alignas(16) Growth {
  double length;
  double square;
};

// The first row of each part of a chunk's tile. They arrive as k, q, a and v, and all but v end in
// fp16.
enum Part {
  kDecayedK = 0,  // With the decays up to their own token's.
  kDecayedQ = kChunkTokens,
  kLastingK = 2 * kChunkTokens,  // With the decays after their token's.
  kValues = 3 * kChunkTokens
};

struct Chunk {
  using Rows = Tile<4 * kChunkTokens, 2 * kChunkDim>;

  Rows rows;
  Fragment solve[kLanes];
  Fragment q_by_k[kLanes];
  float4 decay[kSteps][4];   // For a lane's columns of each fragment. A head's gate has only one.
  float beta[kChunkTokens];  // By row.
  Growth growth;

  // What this lane gives ldmatrix for a fragment of tokens by channels.
  ATTN_DEVICE uint32_t fragment_at(Part part, int step) const {
    return shared_address(&rows) + Rows::offset(part + lane_id() % 16, 2 * step + lane_id() / 16);
  }
};

constexpr int kPreparingWarps = 8;
constexpr int kAdvancingWarps = kChunkDim / 16;
constexpr int kStages = 12;

// With few prompts, each head gets a cluster. Its first block only advances, and the others are its
// helpers: they prepare alternate laps of its ring, with a warp for each stage. A helper's `full`
// tells it that its own chunk has been used up, and its `empty` that the other's has.
constexpr int kHelpers = 2;
ATTN_DEVICE bool has_helpers() { return gridDim.y > 1; }

// The warps that take a head's chunks in turn.
ATTN_DEVICE int preparers() { return has_helpers() ? kHelpers * kStages : kPreparingWarps; }

struct Shared {
  Chunk chunks[kStages];
  alignas(16) float biases[kChunkDim];  // Of channel gates.
  Ring<kStages> ring;
};

}  // namespace attn::recur::sm90
