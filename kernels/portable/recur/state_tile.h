// A block's rows of one state, in its threads' registers, and the recurrence on them.
#pragma once

#include "kernels/portable/recur/block.h"
#include "kernels/recur/stored.h"

namespace attn::recur {

// Eight lanes share two rows, and take a row's 16-byte pieces in turn. So each access of a warp is
// four whole lines of 128 bytes, and a product with k or q ends in three shuffles.
template <attn_dtype kDtype>
class StateTile {
 public:
  static constexpr int kRowLanes = 8;
  static constexpr int kRows = kBlockRows * kRowLanes / kThreads;

  // The first of this thread's rows, within the block's.
  ATTN_DEVICE static int own_row() {
    return static_cast<int>(threadIdx.x % kThreads / kRowLanes) * kRows;
  }
  ATTN_DEVICE static int own_lane() { return static_cast<int>(threadIdx.x % kRowLanes); }

 private:
  static constexpr int kBytes = float_bytes(kDtype);
  static constexpr int kPieceKeys = 16 / kBytes;
  static constexpr int kPieces = kBlockKeys / kPieceKeys / kRowLanes;

 public:
  // The tile as it is stored. What has not been loaded is zero.
  using Fetched = Stored<kPieceKeys>[kRows][kPieces];

  ATTN_DEVICE StateTile(const Problem& problem, const Place& place)
      : offset_((place.first_row + own_row()) * problem.dim_k * kBytes + first_key(0) * kBytes),
        row_bytes_(problem.dim_k * kBytes),
        keys_(own_row() < rows_of(problem, place) ? problem.dim_k : 0) {}

  ATTN_DEVICE bool has_rows() const { return keys_ > 0; }

  ATTN_DEVICE void fetch(const char* head, Fetched& fetched) const {
    for_each_piece([&](int row, int piece) {
      if (first_key(piece) < keys_) fetched[row][piece].load(head + offset(row, piece), kDtype);
    });
  }

  ATTN_DEVICE void assign(const Fetched& fetched) {
    for_each_piece([&](int row, int piece) { fetched[row][piece].widen(kDtype, s_[row][piece]); });
  }

  ATTN_DEVICE void store(char* head) const {
    for_each_piece([&](int row, int piece) {
      if (first_key(piece) < keys_) store_floats(head + offset(row, piece), kDtype, s_[row][piece]);
    });
  }

  // Every lane of a row gets its output.
  ATTN_DEVICE void advance(const Token& token, float (&out)[kRows]) {
    float recalled[kRows] = {};
    for_each_key([&](float& s, int row, int key) {
      s *= token.decay[key];
      recalled[row] = fmaf(s, token.k[key], recalled[row]);
    });
    float change[kRows];
    for (int row = 0; row < kRows; ++row) {
      const float error = token.v[own_row() + row] - sum_over_lanes<kRowLanes>(recalled[row]);
      change[row] = token.beta * error;
      out[row] = 0;
    }
    for_each_key([&](float& s, int row, int key) {
      s = fmaf(change[row], token.k[key], s);
      out[row] = fmaf(s, token.q[key], out[row]);
    });
    for (float& value : out) value = sum_over_lanes<kRowLanes>(value);
  }

 private:
  ATTN_DEVICE static int first_key(int piece) {
    return (piece * kRowLanes + own_lane()) * kPieceKeys;
  }

  ATTN_DEVICE int64_t offset(int row, int piece) const {
    return offset_ + int64_t{row} * row_bytes_ + piece * kRowLanes * kPieceKeys * kBytes;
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

  uint32_t offset_;  // Of this thread's first piece in a head.
  int32_t row_bytes_;
  int32_t keys_;  // 0 for rows past dim_v.
  float s_[kRows][kPieces][kPieceKeys];
};

}  // namespace attn::recur
