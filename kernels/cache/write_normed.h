// The cache write with norms. A norm needs a whole head, so the lanes that share one first add up
// its squares, and then each moves its pieces.
#pragma once

#include "kernels/cache/write_piece.h"
#include "kernels/common/prefetch.h"

namespace attn {

template <class Format>
class NormedWriteJob : public PieceWriter<Format> {
 public:
  using Row = PieceWriter<Format>::Row;

  explicit NormedWriteJob(const WriteParams& p) : PieceWriter<Format>(p) {}

  ATTN_HD int32_t heads_of(Head::Tensor tensor) const {
    const WriteParams& p = this->params();
    if (tensor == Head::kQ) return p.q_heads;
    return (tensor == Head::kK ? p.k : p.v) ? p.cache.kv_heads : 0;
  }

  ATTN_HD void prefetch(int32_t token, Head head) const {
    const CacheView& cache = this->params().cache;
    const int32_t dim =
        head.tensor == Head::kV ? cache.dim_v : cache.dim_qk - this->params().rope_dim;
    const char* const values = sources(head.tensor, 0).at(token, head.index);
    ATTN_ROLLED
    for (int32_t byte = 0; byte < dim * dtype_bytes(this->input_dtype()); byte += 128)
      prefetch_line(values + byte);
  }

  // The same piece of any of a tensor's heads, in any row. All that they have in common is worked
  // out once.
  class Mover {
   public:
    using Words = Packed<uint32_t, kVectorRun / 2>;
    struct Fetched {
      Words runs[2];
    };

    // An index past the head's last piece moves nothing.
    ATTN_HD Mover(const NormedWriteJob& job, Head::Tensor tensor, int32_t index)
        : job_(job),
          tensor_(tensor),
          norm_(job.norm_of(tensor)),
          piece_(job.piece_at(tensor, index)) {
      for (int run = 0; run < kRuns; ++run) {
        if (index >= job.pieces_of(tensor)) piece_.starts[run] = -1;
        from_[run] = job.sources(tensor, piece_.starts[run]);
        prefetch_line(weights_at(run), is_normed(run) && norm_.weight != nullptr);
      }
    }

    // Before the first `write`.
    ATTN_HD void read_weights() {
      for (int run = 0; run < kRuns; ++run) {
        if (is_normed(run) && norm_.weight != nullptr) {
          Format::with_table_dtype(job_.params().norm_dtype, [&](attn_dtype dtype) {
            load_values(weights_at(run), dtype, 0, weights_[run]);
          });
        }
        for (float& weight : weights_[run]) weight += is_normed(run) ? norm_.bias : 1;
      }
    }

    // Before the first `write` in each row.
    ATTN_HD void aim(Row& row) {
      const bool is_q = tensor_ == Head::kQ;
      const Slot slot = is_q ? Slot{} : job_.check_slot(row);
      to_ = nullptr;
      if (!has(0) || (is_q ? !job_.check_position(row) : !slot.valid())) return;
      to_ = job_.destination(row, {tensor_, 0}, slot);
      if (turns()) row.angles.aim_at(job_.params().rotary, piece_.first_pair);
    }

    // Starts the loads of a piece of a 16-bit type. Those of a run that it lacks are harmless.
    ATTN_HD Fetched fetch(int32_t token, int32_t head) const {
      return {{load_as<Words>(from_[0].at(token, head)), load_as<Words>(from_[1].at(token, head))}};
    }

    // These two take a piece, and return its share of the head's sum of squares.
    ATTN_HD float take(const Fetched& fetched) { return take(&fetched.runs[0], &fetched.runs[1]); }
    ATTN_HD float read(int32_t token, int32_t head) {
      return take(from_[0].at(token, head), from_[1].at(token, head));
    }

    ATTN_HD void write(const Row& row, int32_t head, float sum_of_squares) {
      if (to_ == nullptr) return;
      const WriteParams& p = job_.params();
      const float mean = rough_ratio(sum_of_squares, static_cast<float>(greater(norm_.dim, 1)));
      const float inverse = inverse_root(mean + p.norm_eps);
      for (int run = 0; run < kRuns && norm_; ++run) {
        const float factor = is_normed(run) ? inverse : 1;
        for (int n = 0; n < kWidth; ++n)
          piece_.values[run][n] = piece_.values[run][n] * factor * weights_[run][n];
      }
      if (turns()) row.angles.turn(p.rotary, piece_.values[0], piece_.values[kRuns - 1]);
      const Pages& pages = tensor_ == Head::kV ? p.cache.kv.v : p.cache.kv.k;
      char* const to = to_ + head * (tensor_ == Head::kQ ? p.q.head_stride : pages.head_stride);
      const float scale = job_.scale_of({tensor_, head});
      for (int run = 0; run < kRuns; ++run) {
        if (!has(run)) continue;
        job_.store(to, piece_.starts[run], piece_.values[run], scale, tensor_ == Head::kQ);
      }
    }

   private:
    static constexpr int kWidth = Format::kWidth;
    static constexpr int kRuns = PieceWriter<Format>::kRuns;

    ATTN_HD float take(const void* low, const void* high) {
      load_values(low, job_.input_dtype(), 0, piece_.values[0]);
      load_values(high, job_.input_dtype(), 0, piece_.values[1]);
      float sum = 0;
      for (int run = 0; run < kRuns; ++run) {
        float squares = 0;
        for (const float value : piece_.values[run]) squares += value * value;
        sum += is_normed(run) ? squares : 0;
      }
      return sum;
    }

    ATTN_HD bool has(int run) const { return piece_.starts[run] >= 0; }
    ATTN_HD bool is_normed(int run) const {
      return Range{0, norm_.dim}.contains(piece_.starts[run]);
    }
    ATTN_HD bool turns() const { return piece_.first_pair >= 0; }

    ATTN_HD const char* weights_at(int run) const {
      const int32_t offset = piece_.starts[run] * dtype_bytes(job_.params().norm_dtype);
      return norm_.weight != nullptr ? static_cast<const char*>(norm_.weight) + offset : nullptr;
    }

    const NormedWriteJob& job_;
    Head::Tensor tensor_;
    Norm norm_;
    PieceWriter<Format>::Piece piece_;
    Rows from_[kRuns];
    char* to_ = nullptr;  // Head 0. Null: the token is skipped, or at fault.
    float weights_[kRuns][kWidth] = {};
  };

  // For a head of any size. `total` adds a number up over the `lanes` that share it.
  template <class Total>
  ATTN_HD void move_head(Row& row, Head head, int32_t lane, int32_t lanes,
                         const Total& total) const {
    const int32_t pieces = head.index < heads_of(head.tensor) ? this->pieces_of(head.tensor) : 0;
    float sum = 0;
    ATTN_ROLLED
    for (int32_t index = lane; index < pieces; index += lanes)
      sum += Mover(*this, head.tensor, index).read(row.token, head.index);
    sum = total(sum);
    ATTN_ROLLED
    for (int32_t index = lane; index < pieces; index += lanes) {
      Mover mover(*this, head.tensor, index);
      mover.read(row.token, head.index);
      mover.read_weights();
      mover.aim(row);
      mover.write(row, head.index, sum);
    }
  }

 private:
  // Of value i of each of a tensor's heads.
  ATTN_HD Rows sources(Head::Tensor tensor, int32_t i) const {
    const WriteParams& p = this->params();
    const int32_t split = p.cache.dim_qk - p.rope_dim;
    const bool is_rope = tensor == Head::kK && p.k_rope && i >= split;
    Rows rows = is_rope ? p.k_rope : tensor == Head::kK ? p.k : tensor == Head::kV ? p.v : p.q;
    rows.data += int64_t{greater(is_rope ? i - split : i, 0)} * dtype_bytes(this->input_dtype());
    return rows;
  }

  ATTN_HD Norm norm_of(Head::Tensor tensor) const {
    const WriteParams& p = this->params();
    if (tensor == Head::kQ) return p.q_norm;
    return tensor == Head::kV ? p.v_norm : p.k_norm;
  }
};

}  // namespace attn
