// The cache write with norms, for heads of any shape. A norm needs a whole head, so the lanes that
// share one first add up its squares, and then each moves its pieces.
#pragma once

#include "kernels/cache/write_piece.h"

namespace attn {

template <class Format>
class NormedWriteJob : public PieceWriter<Format> {
 public:
  using Row = PieceWriter<Format>::Row;

  explicit NormedWriteJob(const WriteParams& p) : PieceWriter<Format>(p) {}

  ATTN_HD int32_t heads() const { return kv_heads(p().k) + kv_heads(p().v) + p().q_heads; }

  // Head `number` of K's, V's and Q's. `total` adds a number up over the `lanes` that share it.
  template <class Total>
  ATTN_HD void move_head(Row& row, int32_t number, int32_t lane, int32_t lanes,
                         const Total& total) const {
    const Head head = head_at(number);
    const Norm norm = head.tensor == Head::kQ   ? p().q_norm
                      : head.tensor == Head::kV ? p().v_norm
                                                : p().k_norm;
    const int32_t pieces = this->pieces_of(head.tensor);
    float squares = 0;
    ATTN_ROLLED
    for (int32_t index = lane; norm && index < pieces; index += lanes) {
      Piece piece = this->read(row, head, index);
      for_normed_runs(piece, norm, [&](Run& values, int32_t) { squares += squares_of(values); });
    }
    const float inverse = norm.inverse_rms(total(squares), p().norm_eps);
    ATTN_ROLLED
    for (int32_t index = lane; index < pieces; index += lanes) {
      Piece piece = this->read(row, head, index);
      for_normed_runs(piece, norm, [&](Run& values, int32_t start) {
        Run weights = {};
        if (norm.weight != nullptr) load_values(norm.weight, p().norm_dtype, start, weights);
        for (int n = 0; n < Format::kWidth; ++n)
          values[n] = values[n] * inverse * (weights[n] + norm.bias);
      });
      this->write(row, head, piece);
    }
  }

 private:
  using Piece = PieceWriter<Format>::Piece;
  using Run = PieceWriter<Format>::Run;

  ATTN_HD const WriteParams& p() const { return this->params(); }
  ATTN_HD int32_t kv_heads(const Rows& rows) const { return rows ? p().cache.kv_heads : 0; }

  ATTN_HD Head head_at(int32_t number) const {
    const int32_t in_v = number - kv_heads(p().k);
    const int32_t in_q = in_v - kv_heads(p().v);
    if (in_q >= 0) return {Head::kQ, in_q};
    return in_v >= 0 ? Head{Head::kV, in_v} : Head{Head::kK, number};
  }

  template <class Visitor>
  ATTN_HD static void for_normed_runs(Piece& piece, const Norm& norm, const Visitor& visit) {
    ATTN_UNROLLED
    for (int run = 0; run < 2; ++run) {
      if (Range{0, norm.dim}.contains(piece.starts[run]))
        visit(piece.values[run], piece.starts[run]);
    }
  }
};

}  // namespace attn
