// One kernel prepares all that does not depend on the state, for all chunks at once, in the
// workspace. A second takes each state through its chunks. kernels/recur/chunks.h has the
// arithmetic.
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
