// The computing warp of a stream: an online softmax over its share of an item's keys. At the item's
// end the four streams add up their results.
#pragma once

#include "kernels/common/blend.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/decode/products.h"

namespace attn::sm90::decode {

template <class C>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, Shared<C>& shared, int stream, int row_tile,
                       int head_in_team)
      : p_(p),
        shared_(shared),
        mine_(shared.streams[stream]),
        stream_(stream),
        row_tile_(C::kRowTiles == 1 ? 0 : row_tile),
        head_in_team_(head_in_team) {}

  ATTN_DEVICE void run(const Item& item) {
    const int rows = lesser(item.row_count - first_row(), kTileRows);
    if (C::kRowTiles > 1 && rows <= 0) {
      pass_over(item);
      return;
    }
    start(item, rows);
    for (int index = item.keys.begin;;) {
      mine_.ring.wait_full(place_);
      attend(item);
      index += C::kStepKeys;
      if (index >= item.keys.end) break;
      mine_.ring.release(place_);
    }
    finish(item, rows);  // In the last stage, which is released only now.
    mine_.ring.release(place_);
  }

 private:
  ATTN_DEVICE int first_row() const { return row_tile_ * kTileRows; }
  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + head_in_team_; }

  // Keeps the rings turning while only the other row tile has rows.
  ATTN_DEVICE void pass_over(const Item& item) {
    shared_.query_ring.wait_full(query_place_);
    shared_.query_ring.release(query_place_);
    int index = item.keys.begin;
    do {
      mine_.ring.wait_full(place_);
      mine_.ring.release(place_);
    } while ((index += C::kStepKeys) < item.keys.end);
  }

  // Lane r keeps the constants of row r. Most items have the same heads as the one before.
  ATTN_DEVICE void load_constants(const Item& item) {
    const Problem& problem = p_.problem;
    const int kv_head = head_of(item);
    const int q_head =
        query_row(problem, 0, kv_head, item.row_begin + first_row() + lane_id()).head;
    if (q_head == q_head_) return;
    q_head_ = q_head;
    score_scale_ = score_scale(p_, kv_head, q_head);
    value_scale_ = p_.kv.v_scale[kv_head];
    out_scale_ = p_.out.scale[q_head];
    sink2_ = sink_log2(p_.out.sinks, q_head);
  }

  ATTN_DEVICE void start(const Item& item, int rows) {
    load_constants(item);
    visible_.find<true>(p_.problem, shared_.masks, item, first_row(), {0, INT32_MAX});
#pragma unroll
    for (int i = 0; i < C::kDim / 2; ++i) o_[i] = 0;
    shared_.query_ring.wait_full(query_place_);
    queries_.load(shared_.queries[query_place_.stage] + first_row(), rows, p_.problem.q_dtype);
    shared_.query_ring.release(query_place_);
    float scale[2];
    row_scales(scale);
#pragma unroll
    for (float& value : scale) value = changes_scores(p_.problem) ? kLog2e : value * kLog2e;
    softmax_.start(scale);
  }

  ATTN_DEVICE void row_scales(float (&scale)[2]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      scale[h] = from_lane(score_scale_, lane_id() / 4 + 8 * h) * queries_.unit(h);
  }

  ATTN_DEVICE void attend(const Item& item) {
    const int32_t* keys = mine_.keys[place_.stage];
    const int key = keys[lane_id() % C::kTileKeys];
    if (__all_sync(kAllLanes, key < 0)) return;
    const uint32_t k_tile = shared_address(shared_.stages[stream_][place_.stage].k);
    float s[C::kTileKeys / 2];
    queries_.multiply(s, k_tile);

    const auto key_of = [keys](int column) { return keys[column]; };
    const ScoreOptions options{p_, shared_.masks, item, head_of(item), first_row()};
    if (changes_scores(p_.problem)) {
      float scale[2];
      row_scales(scale);
      options.change(s, scale, key_of);
    }
    if (!__all_sync(kAllLanes, visible_.to_all().contains(key))) {
      if (options.needs_full_mask()) {
        options.mask(s, key_of);
      } else {
        visible_.mask(s, key_of);
      }
    }

    float rescale[2];
    if (softmax_.weigh(s, rescale)) scale_rows(o_, rescale);
    add_values<C>(o_, s, k_tile + C::kTileBytes);
  }

  ATTN_DEVICE float* scratch(int stream) const {
    if constexpr (C::kRowTiles == 1) {
      return reinterpret_cast<float*>(&shared_.stages[stream][place_.stage]);
    } else {
      return shared_.scratch + (row_tile_ * kStreams + stream) * kTileRows * C::kDim;
    }
  }

  ATTN_DEVICE void finish(const Item& item, int rows) {
    __syncwarp();  // Every lane has read the stage that becomes the scratch.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowTotal total = softmax_.total(h);
      const int row = lane_id() / 4 + 8 * h;
      if (row >= rows) continue;
      if (lane_id() % 4 == 0) shared_.totals[row_tile_][stream_][row] = total;
      spill_row<C>(scratch(stream_), o_, h);
    }
    sync_named(1 + row_tile_, kWarpgroup);  // All four streams have spilled.
    constexpr int kRowTasks = C::kDim / 4;
    for (int first = stream_ * kLanes; first < rows * kRowTasks; first += kWarpgroup) {
      const int task = first + lane_id();
      store_sum(item, lesser(task / kRowTasks, rows - 1), task % kRowTasks * 4,
                task < rows * kRowTasks);
    }
    sync_named(1 + row_tile_, kWarpgroup);  // All have read what the others spilled.
  }

  // Adds up four values of a row over the streams.
  ATTN_DEVICE void store_sum(const Item& item, int row, int column, bool exists) const {
    RowTotal totals[kStreams];
    float top = -INFINITY;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      totals[stream] = shared_.totals[row_tile_][stream][row];
      top = fmaxf(top, totals[stream].base2);
    }
    Blend blend{top};
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float weight = top == -INFINITY ? 0 : weight_of(totals[stream].base2 - top);
      blend.sum += weight * totals[stream].sum;
      blend.add(weight, load_as<Float4>(scratch(stream) + scratch_index<C>(row, column)));
    }

    const float sink2 = from_lane(sink2_, row);
    const float out_scale = from_lane(out_scale_, row);
    if (!exists || column >= p_.problem.dim_v) return;
    const bool partial = item.partial >= 0;
    const RowEnd end = end_row(top, blend.sum, partial ? -INFINITY : sink2);
    const float factor = __fdividef(end.factor * value_scale_, partial ? 1.0F : out_scale);
    const int packed = first_row() + row;
    const RowTarget target =
        partial ? partial_target(p_, item, head_of(item), packed)
                : output_target(p_, query_row(p_.problem, item.q_begin, head_of(item),
                                              item.row_begin + packed));
    store4(target.values, target.dtype, column, blend.scaled(factor));
    if (column == 0) target.store_lse(end.lse2);
  }

  const RunParams& p_;
  Shared<C>& shared_;
  typename Shared<C>::Stream& mine_;
  int stream_;
  int row_tile_;
  int head_in_team_;
  Place<C::kStages> place_;
  Place<C::kQueryStages> query_place_;

  int q_head_ = -1;
  float score_scale_ = 0;
  float value_scale_ = 0;
  float out_scale_ = 0;
  float sink2_ = 0;

  Queries<C> queries_;
  VisibleKeys visible_;
  Softmax softmax_;
  float o_[C::kDim / 2];
};

}  // namespace attn::sm90::decode
