// The GPU's write for 16-bit heads of the usual shapes. For a few tokens it is bound by its two
// trips to memory, and by code that runs once. So the host works out all that it can, and all loads
// start before the first is used.
#pragma once

#include "kernels/cache/head_parts.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/stored.h"
#include "src/base/gpu.h"

namespace attn {

// A block is a warp. It takes some heads of one part along x, and rows along y.
template <class Format>
class PartsJob : public HeadParts<Format> {
 public:
  using HeadParts<Format>::HeadParts;

  ATTN_DEVICE void run() const {
    Lane lane(*this, this->part_of(static_cast<int32_t>(blockIdx.x)));
    wait_for_prior_kernel();
    allow_next_kernel();
    lane.move_rows();
  }

 private:
  using Writer = PieceWriter<Format>;
  static constexpr int kWidth = Format::kWidth;

  // It moves the same piece of each of its heads.
  class Lane {
   public:
    ATTN_DEVICE Lane(const PartsJob& job, const HeadPart& part)
        : job_(job), p_(job.params()), part_(part) {
      const auto lane = static_cast<int32_t>(threadIdx.x);
      const int32_t index = lane & ((1 << part.lane_bits) - 1);
      const int32_t together = kLanes >> part.lane_bits;
      first_ = (static_cast<int32_t>(blockIdx.x) - part.blocks.begin) * together;
      step_ = part.blocks.size() * together;
      own_ = lane >> part.lane_bits;
      piece_ = job.piece_at(part.shape, lesser(index, part.pieces - 1));
      has_[0] = index < part.pieces;
      has_[1] = has_[0] && piece_.starts[1] >= 0;
      piece_.starts[1] = greater(piece_.starts[1], 0);  // Loading it is harmless.
    }

    ATTN_DEVICE void move_rows() {
      auto token = static_cast<int32_t>(blockIdx.y);
      fetch(token, first_);
      Stored<kWidth> weights[2];
      for_each_weight([&](int run, attn_dtype dtype) {
        const auto* const all = static_cast<const char*>(part_.norm.weight);
        weights[run].load(all + piece_.starts[run] * float_bytes(dtype), dtype);
      });
      start_row(token);
      for_each_weight([&](int run, attn_dtype dtype) { weights[run].widen(dtype, weights_[run]); });
      for (int i = 0; i < 2 * kWidth; ++i) weights_[i / kWidth][i % kWidth] += part_.norm.bias;
      ATTN_ROLLED
      for (int32_t head = first_;;) {
        for (int run = 0; run < 2; ++run) next_[run].widen(job_.input_dtype(), piece_.values[run]);
        const float scale = next_scale_;
        const int32_t present = head + own_;
        const bool ends_row = head + step_ >= part_.heads;
        const bool is_last = ends_row && job_.rows() - token <= static_cast<int32_t>(gridDim.y);
        head = ends_row ? first_ : head + step_;
        if (ends_row && !is_last) token += static_cast<int32_t>(gridDim.y);
        if (!is_last) fetch(token, head);
        if (is_normed()) norm();
        if (to_ != nullptr && present < part_.heads) store(present, scale);
        if (is_last) return;
        if (ends_row) start_row(token);
      }
    }

   private:
    ATTN_DEVICE bool is_normed() const { return Format::kNorms && part_.norm.dim > 0; }
    ATTN_DEVICE bool turns() const { return Format::kRotary && piece_.first_pair >= 0; }

    template <class Visitor>
    ATTN_DEVICE void for_each_weight(const Visitor& visit) const {
      if (!Format::kNorms || part_.norm.weight == nullptr) return;
      Format::with_table_dtype(p_.norm_dtype, [&](attn_dtype dtype) {
        for (int run = 0; run < 2; ++run) visit(run, dtype);
      });
    }

    // Lanes without a head repeat the last.
    ATTN_DEVICE int32_t own_head(int32_t head) const {
      return lesser(head + own_, part_.heads - 1);
    }

    ATTN_DEVICE void fetch(int32_t token, int32_t head) {
      const auto* const values = part_.from.at<const uint16_t>(token, own_head(head));
      for (int run = 0; run < 2; ++run)
        next_[run].load(reinterpret_cast<const char*>(values + piece_.starts[run]),
                        job_.input_dtype());
      if (Format::kScales) next_scale_ = part_.scale[own_head(head)];
    }

    ATTN_DEVICE void start_row(int32_t token) {
      ATTN_ROLLED
      for (int32_t head = first_ + step_; head < part_.heads; head += step_) {
        const auto* const values = part_.from.at<const uint16_t>(token, own_head(head));
        for (const int32_t start : piece_.starts) prefetch_line(values + start);
      }
      row_ = job_.read_row(token);
      const Slot in_q{0, token};
      const Slot slot = !part_.is_q                 ? job_.check_slot(row_)
                        : job_.check_position(row_) ? in_q
                                                    : Slot{};
      to_ = slot.valid() && has_[0] ? part_.to.at(slot, 0) : nullptr;
      if (slot.valid() && turns()) row_.angles.aim_at(p_.rotary, piece_.first_pair);
    }

    ATTN_DEVICE void norm() {
      float sum = 0;
      for (int run = 0; run < 2; ++run) sum += has_[run] ? squares_of(piece_.values[run]) : 0;
#pragma unroll
      for (int bit = 0; 1 << bit < kLanes; ++bit) {
        const float theirs = from_lane_xor(sum, 1 << bit);
        sum += bit < part_.lane_bits ? theirs : 0;
      }
      const float inverse = part_.norm.inverse_rms(sum, p_.norm_eps);
      for (int i = 0; i < 2 * kWidth; ++i) {
        float& value = piece_.values[i / kWidth][i % kWidth];
        value = value * inverse * weights_[i / kWidth][i % kWidth];
      }
    }

    ATTN_DEVICE void store(int32_t head, float scale) {
      if (turns()) row_.angles.turn(p_.rotary, piece_.values[0], piece_.values[1]);
      char* const to = to_ + static_cast<uint32_t>(head) * part_.to.head_stride;
      for (int run = 0; run < 2; ++run) {
        if (has_[run]) job_.store(to, piece_.starts[run], piece_.values[run], scale, part_.is_q);
      }
    }

    const PartsJob& job_;
    const WriteParams& p_;
    const HeadPart& part_;
    int32_t first_;  // The warp takes the heads from there on, and again every step_.
    int32_t step_;
    int32_t own_;  // Of those that it takes together.
    Writer::Piece piece_;
    bool has_[2];  // Each of its runs.
    float weights_[2][kWidth] = {};

    Stored<kWidth> next_[2];
    float next_scale_ = 1;
    Writer::Row row_;
    char* to_;  // Head 0. Null: the token is skipped, or at fault.
  };
};

template <class Format>
__global__ void __launch_bounds__(kLanes)
    move_parts_kernel(const ATTN_GRID_CONSTANT PartsJob<Format> job) {
  job.run();
}

}  // namespace attn
