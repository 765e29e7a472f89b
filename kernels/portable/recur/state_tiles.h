// A block's rows of one state. Its registers hold one tile of them. Any
// others wait in shared memory, where each thread has its own pieces, and trade places with it in
// turn.
#pragma once

#include "kernels/common/shared_memory.h"
#include "kernels/common/stored.h"
#include "kernels/portable/recur/state_tile.h"

#ifdef __CUDA_ARCH__
#include "kernels/common/ptx.h"
#endif

namespace attn::recur {

template <attn_dtype kDtype>
class StateTiles : StateTile<kDtype> {
 public:
  ATTN_DEVICE StateTiles(const Problem& problem, const Place& place)
      : problem_(problem), place_(place) {}

  // Starts to load a head's state, or zeros for NULL.
  ATTN_DEVICE void fetch(const char* head) {
    as_stored_ = true;
    held_ = 0;
    for_each_piece([&](int row, int piece) {
      const bool real = head != nullptr && exists(0, piece);
      store_as(s_[row][piece], real ? load_as<Float4>(head + offset(0, row, piece)) : Float4{});
    });
    ATTN_ROLLED
    for (int tile = 1; tile < tiles(); ++tile) {
      for_each_piece([&](int row, int piece) {
        start_copy(waiting(tile, row, piece, 0), head + offset(tile, row, piece),
                   head != nullptr && exists(tile, piece));
      });
#ifdef __CUDA_ARCH__
      asm volatile("cp.async.commit_group;" ::: "memory");
#endif
    }
  }

  // Takes a token, whose output starts at `out`. It then stores the state at `head`, unless that is
  // NULL, and keeps it if `goes_on`.
  ATTN_DEVICE void advance(const Token& token, char* out, char* head, bool goes_on) {
    ATTN_ROLLED
    for (int turn = 0; turn < tiles(); ++turn) {
      if (turn > 0) trade(turn, goes_on);
      if (kDtype != ATTN_DTYPE_F32 && as_stored_) widen();
      float values[kRows];
      recur(token, own_row(held_), values);
      for_each_piece([&](int row, int piece) {
        if (head != nullptr && exists(held_, piece))
          store_floats(head + offset(held_, row, piece), kDtype, s_[row][piece]);
      });
      if (exists(held_, 0) && own_lane() == 0) {
        store_floats(out + (place_.first_row + own_row(held_)) * float_bytes(problem_.dtype),
                     problem_.dtype, values);
      }
    }
    as_stored_ = false;
  }

  ATTN_DEVICE void close() const {}

 private:
  using Tile = StateTile<kDtype>;
  using Tile::first_key, Tile::for_each_piece, Tile::own_lane, Tile::own_row, Tile::recur, Tile::s_;
  using Tile::kBytes, Tile::kFours, Tile::kPieceKeys, Tile::kPieces, Tile::kRowLanes, Tile::kRows;

  ATTN_DEVICE int tiles() const { return place_.rows / kTileRows; }  // A power of two.

  ATTN_DEVICE bool exists(int tile, int piece) const {
    return (problem_.dim_v % kTileRows == 0 || place_.first_row + own_row(tile) < problem_.dim_v) &&
           first_key(piece) < problem_.dim_k;
  }

  // In a head.
  ATTN_DEVICE int64_t offset(int tile, int row, int piece) const {
    const uint32_t own = (place_.first_row + own_row(tile)) * problem_.dim_k + first_key(0);
    return int64_t{own * kBytes} + (row * problem_.dim_k + piece * kRowLanes * kPieceKeys) * kBytes;
  }

  // The nth 16 bytes of a piece of the tile that is `turn` after the one that is held.
  ATTN_DEVICE static char* waiting(int turn, int row, int piece, int n) {
    const int chunk = (((turn - 1) * kRows + row) * kPieces + piece) * kFours + n;
    return reinterpret_cast<char*>(dynamic_shared + chunk * kThreads + threadIdx.x);
  }

  ATTN_DEVICE static void start_copy(char* to, const char* from, bool real) {
#ifdef __CUDA_ARCH__
    copy_chunk(shared_address(to), from, real);
#else
    store_as(to, real ? load_as<Float4>(from) : Float4{});
#endif
  }

  ATTN_DEVICE void trade(int turn, bool keeps) {
#ifdef __CUDA_ARCH__
    const int later = tiles() - 1 - turn;
    if (later >= 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
    if (later == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (later == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
    for_each_piece([&](int row, int piece) {
#pragma unroll
      for (int n = 0; n < kFours; ++n) {
        char* const place = waiting(turn, row, piece, n);
        const Float4 next = n == 0 || !as_stored_ ? load_as<Float4>(place) : Float4{};
        if (keeps) store_as(place, load_as<Float4>(s_[row][piece] + 4 * n));
        store_as(s_[row][piece] + 4 * n, next);
      }
    });
    held_ = (held_ + 1) & (tiles() - 1);
  }

  ATTN_DEVICE void widen() {
    for_each_piece([&](int row, int piece) {
      Stored<kPieceKeys> stored;
      stored.load(reinterpret_cast<const char*>(s_[row][piece]), kDtype);
      stored.widen(kDtype, s_[row][piece]);
    });
  }

  const Problem& problem_;
  const Place& place_;
  bool as_stored_ = true;  // Then a piece has only its first 16 bytes.
  int held_ = 0;
};

}  // namespace attn::recur
