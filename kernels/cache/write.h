// How a cache write is shared out. A row is a token, with its heads of K, then of V, then of Q.
#pragma once

#include "kernels/cache/write_packed.h"
#include "kernels/cache/write_piece.h"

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

// One of the threads that share a head.
struct HeadLane {
  int32_t index = 0;
  int32_t count = 1;  // A power of two.
};

// A norm needs a whole head. Its lanes first add up its squares, and then each moves its pieces.
// A lane keeps its first piece in the meantime, and seldom has more.
template <class Format>
class NormedWriteJob : public PieceWriter<Format> {
 public:
  using Row = PieceWriter<Format>::Row;
  using Piece = PieceWriter<Format>::Piece;

  explicit NormedWriteJob(const WriteParams& p)
      : PieceWriter<Format>(p),
        first_v_(p.k ? p.cache.kv_heads : 0),
        first_q_(first_v_ + (p.v ? p.cache.kv_heads : 0)) {}

  ATTN_HD int32_t heads() const { return first_q_ + this->params().q_heads; }
  int32_t head_size() const { return this->params().cache.dim_qk; }

  ATTN_HD Head head_at(int32_t index) const {
    if (index >= first_q_) return {Head::kQ, index - first_q_};
    return index >= first_v_ ? Head{Head::kV, index - first_v_} : Head{Head::kK, index};
  }

  // Between them, a head's lanes point at each line of its norm's weights. Null without any.
  ATTN_HD const void* weights_near(Head head, HeadLane lane) const {
    const Norm norm = norm_of(head);
    const int32_t byte = lane.index * 2 * kWidth * dtype_bytes(this->params().norm_dtype);
    const bool inside = norm.weight != nullptr && lane.index * 2 * kWidth < norm.dim;
    return inside ? static_cast<const char*>(norm.weight) + byte : nullptr;
  }

  // The same for its values, and for its token's angles.
  ATTN_HD const void* values_near(const Row& row, Head head, HeadLane lane) const {
    const CacheView& cache = this->params().cache;
    const int32_t dim = head.tensor == Head::kV ? cache.dim_v : cache.dim_qk;
    return this->source(row, head, lesser(lane.index * 2 * kWidth, dim - 1));
  }
  ATTN_HD const void* angles_near(const Row& row, HeadLane lane) const {
    return row.angles.address(this->params().rotary, lane.index * 2 * kWidth);
  }

  // Reads the lane's pieces, of which the first comes last, and returns its share of the head's sum
  // of squares.
  ATTN_HD float start_head(const Row& row, Head head, HeadLane lane, Piece& first) const {
    const int32_t dim = norm_of(head).dim;
    const int32_t pieces = this->pieces_of(head.tensor);
    float sum = 0;
    if (lane.index >= pieces) return sum;
    ATTN_ROLLED
    for (int32_t index = pieces - 1 - ((pieces - 1 - lane.index) & (lane.count - 1)); index >= 0;
         index -= lane.count) {
      first = this->read(row, head, index);
      for (int run = 0; run < kRuns; ++run) {
        if (!Range{0, dim}.contains(first.starts[run])) continue;
        for (const float value : first.values[run]) sum += value * value;
      }
    }
    return sum;
  }

  ATTN_HD void end_head(Row& row, Head head, HeadLane lane, Piece& piece,
                        float sum_of_squares) const {
    const Norm norm = norm_of(head);
    const float mean = rough_ratio(sum_of_squares, static_cast<float>(greater(norm.dim, 1)));
    const float factor = inverse_root(mean + this->params().norm_eps);
    const int32_t pieces = this->pieces_of(head.tensor);
    ATTN_ROLLED
    for (int32_t index = lane.index; index < pieces; index += lane.count) {
      if (index > lane.index) piece = this->read(row, head, index);
      for (int run = 0; run < kRuns; ++run)
        scale_run(norm, factor, piece.starts[run], piece.values[run]);
      this->write(row, head, piece);
    }
  }

 private:
  static constexpr int kWidth = Format::kWidth;
  static constexpr int kRuns = PieceWriter<Format>::kRuns;
  using Run = float[kWidth];

  ATTN_HD void scale_run(const Norm& norm, float factor, int32_t start, Run& values) const {
    if (!Range{0, norm.dim}.contains(start)) return;
    Run weights = {};
    if (norm.weight != nullptr) {
      Format::with_table_dtype(this->params().norm_dtype, [&](attn_dtype dtype) {
        load_values(norm.weight, dtype, start, weights);
      });
    }
    for (int n = 0; n < kWidth; ++n) values[n] = values[n] * factor * (norm.bias + weights[n]);
  }

  ATTN_HD Norm norm_of(Head head) const {
    const WriteParams& p = this->params();
    if (head.tensor == Head::kQ) return p.q_norm;
    return head.tensor == Head::kV ? p.v_norm : p.k_norm;
  }

  int32_t first_v_;
  int32_t first_q_;
};

template <class Format>
using WriteJobFor = std::conditional_t<Format::kNorms, NormedWriteJob<Format>, WriteJob<Format>>;

// Calls visit(job) with the job of the first format that serves `p`. Packed rows have a job of
// their own, which leaves Q to a second.
template <class Visitor>
void visit_job(WriteParams p, const Visitor& visit) {
  if (p.cache.row_format != ATTN_ROW_PLAIN && p.k) {
    visit(PackedWriteJob(p));
    if (!p.q) return;
    p.k = p.k_rope = {};
    p.slots = {};
    p.k_norm = {};
  }
  bool served = false;
  for_each_write_format([&]<class Format>(Format) {
    if (served || !Format::serves(p)) return;
    served = true;
    visit(WriteJobFor<Format>(p));
  });
}

}  // namespace attn
