// Ends an item: the warps of a gang add up their shares of its rows, and store them.
#pragma once

#include "kernels/common/blend.h"
#include "kernels/sm90/decode/gang.h"
#include "kernels/sm90/decode/products.h"

namespace attn::sm90::decode {

template <class C>
class Epilogue {
 public:
  ATTN_DEVICE Epilogue(const RunParams& p, Shared<C>& shared, const Gang<C>& gang)
      : p_(p), shared_(shared), gang_(gang) {}

  // Gives this thread a part of one of the item's 16 rows from `first` on. It does not wait for the
  // loads that it starts.
  ATTN_DEVICE void aim(const Item& item, int kv_head, int first) {
    rows_ = lesser(item.row_count - first, kTileRows);
    // The last warps take the first rows, as they have the fewest keys.
    const int thread = (gang_.size - 1 - gang_.rank) * kLanes + lane_id();
    const int row_lanes = lesser(gang_.size * kLanes >> log2_up(rows_), C::kDimV / 4);
    row_ = thread >> log2_up(row_lanes);
    column_ = (thread & (row_lanes - 1)) * 4;
    step_ = row_lanes * 4;

    const int row = first + lesser(row_, rows_ - 1);
    const QueryRow query = query_row(p_.problem, item.q_begin, kv_head, item.row_begin + row);
    is_partial_ = item.partial >= 0;
    target_ = is_partial_ ? partial_target(p_, item, kv_head, row) : output_target(p_, query);
    value_scale_ = p_.kv.v_scale[kv_head];
    out_scale_ = p_.out.scale[query.head];
    sink_ = sink_bits(p_.out.sinks, query.head);
  }

  // Each warp's `stage` must be used up.
  ATTN_DEVICE void store(const Softmax<>& softmax, const Outputs<C>& o, int stage) const {
    const int warp = first_warp() + gang_.rank;
    const RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
    __syncwarp();  // All lanes have read the stage.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane_id() / 4 + 8 * h;
      if (row >= rows_) continue;
      if (lane_id() % 4 == 0) shared_.totals[warp][row] = totals[h];
      spill_row(shared_.stages[warp][stage].output, o, h);
    }
    gang_.sync();  // All have spilled.
    if (row_ < rows_) add_up(stage);
    gang_.sync();  // All have read what the others spilled.
  }

 private:
  ATTN_DEVICE int first_warp() const { return gang_.index * gang_.size; }

  ATTN_DEVICE static int log2_up(int n) { return 32 - __clz(n - 1); }

  // Where a value lies in a warp's share. Rows are rotated against bank conflicts.
  ATTN_DEVICE static int place(int row, int column) {
    return row * C::kDimV + (column ^ ((row & 1) * 16 + (row & 2) * 4));
  }

  // Writes half h of the accumulator, in the order of the head dimension.
  ATTN_DEVICE static void spill_row(float* share, const Outputs<C>& o, int h) {
    const int row = lane_id() / 4 + 8 * h;
    const int t = lane_id() % 4;
#pragma unroll
    for (int j = 0; j < C::kDimV / 8; j += C::kFp8 ? 2 : 1) {
      const float* v = o + 4 * j + 2 * h;
      // The rotation stays within 32 columns, and so needs only four addresses.
      float* part = share + j / 4 * 32;
      if constexpr (C::kFp8) {
        store_as(part + place(row, j % 4 * 8 + 4 * t), Float4{v[0], v[4], v[1], v[5]});
      } else {
        store_as(part + place(row, j % 4 * 8 + 2 * t), float2{v[0], v[1]});
      }
    }
  }

  ATTN_DEVICE void add_up(int stage) const {
    RowTotal totals[C::kWarps];
    float top = -INFINITY;
#pragma unroll
    for (int n = 0; n < C::kWarps; ++n) {
      totals[n] = n < gang_.size ? shared_.totals[first_warp() + n][row_] : RowTotal{-INFINITY, 0};
      top = fmaxf(top, totals[n].base2);
    }
    float weights[C::kWarps];
    float sum = 0;
#pragma unroll
    for (int n = 0; n < C::kWarps; ++n) {
      weights[n] = weight_of(totals[n].base2 - (top == -INFINITY ? 0 : top));
      sum += weights[n] * totals[n].sum;
    }
    const RowEnd end =
        end_row(top, sum, is_partial_ ? -INFINITY : sink_from_bits(p_.out.sinks, sink_));
    const float factor = end.factor * __fdividef(value_scale_, is_partial_ ? 1 : out_scale_);
    const int skipped = C::Worker::first_column();
    const int width = C::kTwins ? lesser(p_.problem.dim_v - skipped, C::kDimV) : p_.problem.dim_v;
    if (skipped + column_ == 0) target_.store_lse(end.lse2);
#pragma unroll 1
    for (int column = column_; column < width; column += step_) {
      Blend blend;
#pragma unroll
      for (int n = 0; n < C::kWarps; ++n) {
        const float* share = shared_.stages[first_warp() + n][stage].output;
        if (n < gang_.size) blend.add(weights[n], load_as<Float4>(share + place(row_, column)));
      }
      target_.store(skipped + column, blend.scaled(factor));
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Gang<C>& gang_;

  int rows_;
  int row_;  // This thread takes four columns of it from column_ on, and again every step_.
  int column_;
  int step_;
  bool is_partial_;
  RowTarget target_;
  float value_scale_;
  float out_scale_;
  uint32_t sink_;
};

}  // namespace attn::sm90::decode
