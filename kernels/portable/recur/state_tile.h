// A tile of a state's rows in a block's registers, and the recurrence on it.
#pragma once

#include "kernels/common/stored.h"
#include "kernels/portable/recur/block.h"

namespace attn::recur {

constexpr int kTileBytes = kTileRows * kBlockKeys * sizeof(float);

// Eight lanes share two rows, and take a row's 16-byte pieces in turn. So each access of a warp is
// four whole lines of 128 bytes, and a product with k or q ends in three shuffles.
template <attn_dtype kDtype>
class StateTile {
 protected:
  static constexpr int kRowLanes = 8;
  static constexpr int kRows = kTileRows * kRowLanes / kThreads;
  static constexpr int kBytes = float_bytes(kDtype);
  static constexpr int kPieceKeys = 16 / kBytes;
  static constexpr int kPieces = kBlockKeys / kPieceKeys / kRowLanes;
  static constexpr int kFours = kPieceKeys / 4;  // In a piece.

  // The first of this thread's rows, within the block's.
  ATTN_DEVICE static int own_row(int tile) {
    return tile * kTileRows + static_cast<int>(threadIdx.x % kThreads / kRowLanes) * kRows;
  }
  ATTN_DEVICE static int own_lane() { return static_cast<int>(threadIdx.x % kRowLanes); }

  ATTN_DEVICE static int first_key(int piece) {
    return (piece * kRowLanes + own_lane()) * kPieceKeys;
  }

  // Every lane of a row gets its output.
  ATTN_DEVICE void recur(const Token& token, int first_row, float (&out)[kRows]) {
    float recalled[kRows] = {};
    for_each_key([&](float& s, int row, int key) {
      s *= token.decay[key];
      recalled[row] = fmaf(s, token.k[key], recalled[row]);
    });
    float change[kRows];
    for (int row = 0; row < kRows; ++row) {
      const float error = token.v[first_row + row] - sum_over_lanes<kRowLanes>(recalled[row]);
      change[row] = token.beta * error;
      out[row] = 0;
    }
    for_each_key([&](float& s, int row, int key) {
      s = fmaf(change[row], token.k[key], s);
      out[row] = fmaf(s, token.q[key], out[row]);
    });
    for (float& value : out) value = sum_over_lanes<kRowLanes>(value);
  }

  template <class Visitor>
  ATTN_DEVICE static void for_each_piece(const Visitor& visit) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(row, piece);
    }
  }

  template <class Visitor>
  ATTN_DEVICE void for_each_key(const Visitor& visit) {
    for_each_piece([&](int row, int piece) {
#pragma unroll
      for (int n = 0; n < kPieceKeys; ++n) visit(s_[row][piece][n], row, first_key(piece) + n);
    });
  }

  alignas(16) float s_[kRows][kPieces][kPieceKeys];
};

}  // namespace attn::recur
