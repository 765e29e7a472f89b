// How a cache write is shared out. A row is a token, with its heads of K, then of V, then of Q.
#pragma once

#include "kernels/cache/write_normed.h"
#include "kernels/cache/write_packed.h"

#include <type_traits>

namespace attn {

// Without norms, any thread may take any of a row's pieces.
template <class Format>
class WriteJob : public PieceWriter<Format> {
 public:
  using Row = PieceWriter<Format>::Row;

  explicit WriteJob(const WriteParams& p)
      : PieceWriter<Format>(p),
        k_(p.cache.kv_heads, this->pieces_of(Head::kK)),
        v_(p.v ? p.cache.kv_heads : 0, this->pieces_of(Head::kV)),
        q_(p.q_heads, this->pieces_of(Head::kQ)) {}

  ATTN_HD int32_t pieces() const { return k_.count + v_.count + q_.count; }

  ATTN_HD void move_piece(Row& row, int32_t index) const {
    const Place place = place_of(index);
    auto piece = this->read(row, place.head, place.piece);
    this->write(row, place.head, piece);
  }

 private:
  struct Place {
    Head head;
    int32_t piece;
  };

  ATTN_HD Place place_of(int32_t index) const {
    const int32_t in_v = index - k_.count;
    const int32_t in_q = in_v - v_.count;
    if (Format::kRotary && in_q >= 0) return {{Head::kQ, q_.head(in_q)}, q_.piece(in_q)};
    if (in_v >= 0) return {{Head::kV, v_.head(in_v)}, v_.piece(in_v)};
    return {{Head::kK, k_.head(index)}, k_.piece(index)};
  }

  HeadPieces k_;
  HeadPieces v_;
  HeadPieces q_;
};

template <class Format>
using WriteJobFor = std::conditional_t<Format::kNorms, NormedWriteJob<Format>, WriteJob<Format>>;

// Offers `p` to each format that serves it, until offer(Format, params) takes it. Packed rows have
// a job of their own, which leaves Q to a second.
template <class Pack, class Offer>
void serve_write(WriteParams p, const Pack& pack, const Offer& offer) {
  if (p.cache.row_format != ATTN_ROW_PLAIN && p.k) {
    pack(PackedWriteJob(p));
    if (!p.q) return;
    p.k = p.k_rope = {};
    p.slots = {};
    p.k_norm = {};
  }
  bool served = false;
  for_each_write_format([&]<class Format>(Format format) {
    served = served || (Format::serves(p) && offer(format, p));
  });
}

}  // namespace attn
