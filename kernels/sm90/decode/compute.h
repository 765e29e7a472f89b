// A computing warp: an online softmax for 16 rows over its share of an item's keys. At the item's
// end the warps add up their results.
//
// A warp drains its own stream. Where an item has more than 16 rows, warps pair up: each takes one
// tile of rows, and both read both streams.
#pragma once

#include "kernels/common/blend.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/decode/products.h"

namespace attn::sm90::decode {

// Without kGeneral it leaves out the rare score options, and its loop fits the instruction cache.
template <class C, bool kGeneral>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, Shared<C>& shared, int warp, int head_in_team)
      : p_(p),
        shared_(shared),
        gang_(uniform(shared.gangs), warp),
        warp_(warp),
        head_in_team_(head_in_team) {}

  // Takes its gang's share of the first `count` of shared.items.
  ATTN_DEVICE void run(int count) {
    if (gang_.rank == 0) prefetch_queries(shared_.items[gang_.index]);
    for (int i = gang_.index; i < count; i += gang_.count) take(shared_.items[i]);
  }

 private:
  ATTN_DEVICE void prefetch_queries(const Item& item) const {
    const QueryRow query = query_row(p_.problem, item.q_begin, head_of(item),
                                     item.row_begin + lesser(lane_id(), item.row_count - 1));
    prefetch_row(p_.q.at(query.token, query.head), p_.q_dim * dtype_bytes(p_.problem.q_dtype));
  }

  ATTN_DEVICE void take(const Item& item) {
    paired_ = C::kRows > kTileRows && item.row_count > kTileRows;
    start(item);
    has_output_ = false;
    for (int keys_left = item.keys.size();; place_.advance()) {
#pragma unroll 1
      for (int stream = paired_ ? warp_ ^ 1 : warp_;; stream = warp_) {
        shared_.streams[stream].ring.wait_full(place_);
        attend(item, stream);
        has_output_ = true;
        if (stream == warp_) break;
        release(stream);
      }
      keys_left -= gang_.step_keys();
      if (keys_left <= 0) break;
      release(warp_);
    }
    queries_.release();
    finish(item);  // In the last stage, which is released only now.
    release(warp_);
    place_.advance();
  }

  ATTN_DEVICE int first_row() const { return paired_ ? warp_ % 2 * kTileRows : 0; }
  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + head_in_team_; }

  ATTN_DEVICE void release(int stream) {
    shared_.streams[stream].ring.empty[place_.stage].arrive_as_warp(paired_ ? 1 : kStageReaders);
  }

  ATTN_DEVICE void sync_gang() const { sync_named(1 + gang_.index, gang_.size * kLanes); }

  // Lane r keeps the constants of row r. Most items have the same heads as the one before. They are
  // the first of the caller's data that this warp reads.
  ATTN_DEVICE void load_constants(const Item& item) {
    const Problem& problem = p_.problem;
    const int kv_head = head_of(item);
    const int q_head = query_row(problem, 0, kv_head, item.row_begin + lane_id()).head;
    wait_for_prior_kernel();
    allow_next_kernel();  // A prefill kernel takes its start to mean that the wait is over.
    if (q_head == q_head_) return;
    q_head_ = q_head;
    score_scale_ = score_scale(p_, kv_head, q_head);
    value_scale_ = p_.kv.v_scale[kv_head];
    out_scale_ = p_.out.scale[q_head];
    sink2_ = sink_log2(p_.out.sinks, q_head);
  }

  ATTN_DEVICE void start(const Item& item) {
    visible_.find<kGeneral>(p_.problem, shared_.masks, item, first_row(), {0, item.kv_len});
#pragma unroll
    for (int i = 0; i < C::kDim / 2; ++i) o_[i] = 0;
    pin(o_);
    auto* const rows = shared_.queries + queries_.first_row();
    // Rows past the last repeat it.
    const int row = lesser(first_row() + lane_id() % 16, item.row_count - 1);
    query_address_ = shared_address(rows[row]) + lane_id() / 16 * kChunk;
    settle(query_address_);
    load_constants(item);
    if constexpr (C::kFp8) {
      queries_.wait_full();
      float* const units = shared_.query_units + queries_.first_row();
#pragma unroll 1
      for (int r = gang_.rank * kConvertedRows<C>; r < item.row_count;
           r += gang_.size * kConvertedRows<C>) {
        convert_queries<C>(rows + r, units + r, item.row_count - r, p_.problem.q_dtype);
      }
      sync_gang();  // Publishes the converted rows.
      unit_ = units[lesser(lane_id(), item.row_count - 1)];
    }
    float scale[2];
    row_scales(scale);
#pragma unroll
    for (float& value : scale)
      value = kGeneral && changes_scores(p_.problem) ? kLog2e : value * kLog2e;
    softmax_.start(scale);
    if constexpr (!C::kFp8) queries_.wait_full();
  }

  ATTN_DEVICE void row_scales(float (&scale)[2]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      scale[h] = from_lane(score_scale_ * unit_, first_row() + lane_id() / 4 + 8 * h);
  }

  ATTN_DEVICE void attend(const Item& item, int stream) {
    const int32_t* keys = shared_.streams[stream].keys[place_.stage];
    const int key = keys[lane_id() % C::kTileKeys];
    if (__all_sync(kAllLanes, key < 0)) return;
    const uint32_t k_tile = shared_address(shared_.stages[stream][place_.stage].k);
    float s[C::kTileKeys / 2];
    find_scores<C>(s, query_address_, k_tile);

    const auto key_of = [keys](int column) { return keys[column]; };
    const ScoreOptions options{p_, shared_.masks, item, head_of(item), first_row()};
    if (kGeneral && changes_scores(p_.problem)) {
      float scale[2];
      row_scales(scale);
      options.change(s, scale, key_of);
    }
    if (!__all_sync(kAllLanes, visible_.to_all().contains(key))) {
      if (kGeneral && options.needs_full_mask()) {
        options.mask(s, key_of);
      } else {
        visible_.mask(s, key_of);
      }
    }

    Values<C> values(k_tile + C::kTileBytes);
    float rescale[2];
    if (softmax_.weigh(s, rescale) && has_output_) scale_rows(o_, rescale);
    uint32_t weights[C::kTileKeys / 16][4];
    softmax_.pack_weights<C::kMathType>(weights, s);
    values.add_to(o_, weights);
  }

  ATTN_DEVICE static int log2_up(int n) { return 32 - __clz(n - 1); }

  ATTN_DEVICE float* scratch(int warp) const {
    return reinterpret_cast<float*>(&shared_.stages[warp][place_.stage]);
  }

  ATTN_DEVICE void finish(const Item& item) {
    const int rows = item.row_count;
    // Every reader is done with the stage that becomes the scratch.
    if (paired_) sync_gang();
    __syncwarp();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowTotal total = softmax_.total(h);
      const int row = first_row() + lane_id() / 4 + 8 * h;
      if (row >= rows) continue;
      if (lane_id() % 4 == 0) shared_.totals[warp_][row % kTileRows] = total;
      spill_row<C>(scratch(warp_), o_, h);
    }
    // The last warps take the first rows, as they have had the fewest keys.
    const int thread = (gang_.size - 1 - gang_.rank) * kLanes + lane_id();
    const int row_lanes = lesser(gang_.size * kLanes >> log2_up(rows), C::kDim / 4);
    const int row = thread >> log2_up(row_lanes);
    const Sum sum = plan_sum(item, lesser(row, rows - 1));
    sync_gang();  // All have spilled.
    if (row < rows) store_sum(sum, (thread & (row_lanes - 1)) * 4, row_lanes * 4);
    sync_gang();  // All have read what the others spilled.
  }

  // A row, to be added up over the warps.
  struct Sum {
    int row;
    float sink2;
    float scale;
    RowTarget target;
  };

  ATTN_DEVICE Sum plan_sum(const Item& item, int row) const {
    if (item.partial >= 0) {
      return {row, -INFINITY, value_scale_, partial_target(p_, item, head_of(item), row)};
    }
    const QueryRow query = query_row(p_.problem, item.q_begin, head_of(item), item.row_begin + row);
    return {row, from_lane(sink2_, row), __fdividef(value_scale_, from_lane(out_scale_, row)),
            output_target(p_, query)};
  }

  // Takes four columns from `first` on, and again every `step`.
  ATTN_DEVICE void store_sum(const Sum& sum, int first, int step) const {
    const int row = sum.row % kTileRows;
    const int first_warp = warp_ - gang_.rank + sum.row / kTileRows;
    const int count = paired_ ? gang_.size / 2 : gang_.size;
    // Those past the last repeat it, with no weight.
    const auto source = [&](int n) {
      return first_warp + (lesser(n, count - 1) << (paired_ ? 1 : 0));
    };
    RowTotal totals[C::kStreams];
    float top = -INFINITY;
#pragma unroll
    for (int n = 0; n < C::kStreams; ++n) {
      totals[n] = shared_.totals[source(n)][row];
      top = fmaxf(top, totals[n].base2);
    }
    float weights[C::kStreams];
    float total = 0;
#pragma unroll
    for (int n = 0; n < C::kStreams; ++n) {
      weights[n] = n < count ? weight_of(totals[n].base2 - (top == -INFINITY ? 0 : top)) : 0;
      total += weights[n] * totals[n].sum;
    }
    const RowEnd end = end_row(top, total, sum.sink2);
    const float factor = end.factor * sum.scale;
    if (first == 0) sum.target.store_lse(end.lse2);
#pragma unroll 1
    for (int column = first; column < p_.problem.dim_v; column += step) {
      Blend blend;
#pragma unroll
      for (int n = 0; n < C::kStreams; ++n) {
        blend.add(weights[n], load_as<Float4>(scratch(source(n)) + scratch_index<C>(row, column)));
      }
      sum.target.store(column, blend.scaled(factor));
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  Gang<C> gang_;
  int warp_;
  int head_in_team_;
  bool paired_ = false;
  bool has_output_ = false;
  Place<C::kStages> place_;
  QueryRing<C> queries_{shared_, gang_};

  int q_head_ = -1;
  float score_scale_ = 0;
  float value_scale_ = 0;
  float out_scale_ = 0;
  float sink2_ = 0;
  float unit_ = 1;  // Of a converted query.

  uint32_t query_address_ = 0;
  VisibleKeys visible_;
  Softmax<> softmax_;
  float o_[C::kDim / 2];
};

}  // namespace attn::sm90::decode
