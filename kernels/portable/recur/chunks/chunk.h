// The gated delta rule on tensor cores. A chunk of 16 tokens acts on a state S like this, where
// k(t, s) is key s after the decays of the tokens from s + 1 to t:
//
//   r[t] = beta[t] * (v[t] - S k(t, before the chunk)[t])     what the old state lacks
//   u    = solve r                                            less what earlier tokens add
//   o[t] = S q(t, before the chunk)[t] + sum over s <= t of (q[t] . k(t, s)) u[s]
//   S    = S diag(decay) + sum over s of u[s] k(last, s)^T
//
// One kernel prepares all that does not depend on S, for all chunks at once. A second takes each
// state through its chunks. Products are in fp16, as bf16 would miss the accuracy bound.
#pragma once

#include "kernels/portable/tile.h"
#include "kernels/recur/chunks.h"

#include <cstddef>

namespace attn::recur {

using HeadTile = portable::Tile<kChunkDim>;
using PairTile = portable::Tile<64>;  // Its first fragment is `solve`, and its second q . k.
constexpr int kHeadTileBytes = kChunkTokens * HeadTile::kRowBytes;

// A prepared chunk. Its tiles have a row for each token, and are laid out as in shared memory.
struct alignas(16) Chunk {
  char decayed_k[kHeadTileBytes];  // With the decays up to their own token's.
  char decayed_q[kHeadTileBytes];
  char lasting_k[kHeadTileBytes];  // With the decays after their token's.
  char v[kHeadTileBytes];          // In the plan's type.
  char pairs[kChunkTokens * PairTile::kRowBytes];
  float decay[kChunkDim];
  float beta[kChunkTokens];
  float beta_sum;
  float largest_v;  // Of those that are finite.
  int32_t has_nan;  // Or an infinity.
  char unused[52];  // Up to a whole line.
};
static_assert(sizeof(Chunk) == kChunkBytes);

constexpr int kPrepareThreads = 128;
constexpr int kPrepareSharedBytes = 35 << 10;

constexpr int kAdvanceWaves = 4;
constexpr int kAdvanceRows = kAdvanceWaves * portable::kFragment;  // Of a state, in one block.
constexpr int kAdvanceStages = 3;

// For the current device's size of wave.
struct ChunkKernels {
  void (*prepare)(RunParams params);
  void (*advance)(RunParams params);
  int lanes;
};

ChunkKernels chunk_kernels();

}  // namespace attn::recur
