// Rows of 16-bit values in shared memory.
#pragma once

#include "kernels/portable/shapes.h"

namespace attn::portable {

constexpr int kChunkBytes = 16;  // What a lane copies at once.
constexpr int kLineChunks = 8;   // Chunks that together cover every bank once.
constexpr int kLineBytes = kChunkBytes * kLineChunks;

// Chunk c of row r lies at chunk c ^ (r % 8), so that a column of chunks meets no bank conflict.
// Addresses are offsets into the block's shared memory.
template <int kDim>
struct Tile {
  static constexpr int kRowBytes = 2 * kDim;
  static_assert(kRowBytes % kLineBytes == 0);

  uint32_t base;

  // The tile from a multiple of 8 rows and of 64 values on.
  ATTN_HD Tile from(uint32_t row, uint32_t value = 0) const {
    return {base + row * kRowBytes + 2 * value};
  }

  ATTN_HD uint32_t at(uint32_t row, uint32_t chunk) const {
    return base + row * kRowBytes + (chunk ^ (row % kLineChunks)) * kChunkBytes;
  }

  // at(row, 2 * fragment + half), arranged so that all but four fragments cost only an immediate.
  ATTN_HD uint32_t at(uint32_t row, uint32_t fragment, uint32_t half) const {
    return (at(row, half) ^ (fragment % 4 * 2 * kChunkBytes)) + fragment / 4 * kLineBytes;
  }
};

}  // namespace attn::portable
