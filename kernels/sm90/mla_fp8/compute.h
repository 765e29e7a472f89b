// A computing warpgroup of the FP8 MLA kernel. It scores every other tile, and adds up its half of
// the values of all.
#pragma once

#include "kernels/sm90/mla/queries.h"
#include "kernels/sm90/mla_fp8/keys.h"
#include "kernels/sm90/mla_fp8/queries.h"
#include "kernels/sm90/mla_fp8/softmax.h"
#include "kernels/sm90/mla_fp8/values.h"

namespace attn::sm90::mla_fp8 {

template <class C>
class Computer {
 public:
  // `warp` counts through both warpgroups.
  ATTN_DEVICE Computer(const RunParams& p, Shared<C>& shared, int warp)
      : p_(p), shared_(shared), mine_(shared.mine), warp_(warp) {}

  ATTN_DEVICE void run() {
    int index = uniform(mine_.first(p_));
    if (has(index)) queries().copy(item_at(index), shared_.q);
    while (has(index)) {
      const Item& item = item_at(index);
      const Range places = mla::places_of<C::kSparse>(p_, item, mine_.head_of(item));
      index = uniform(mine_.next(p_, index + 1));
      if (has(index)) queries().prefetch(item_at(index));
      ColumnSoftmax<C> softmax(shared_, warp_);
      start_columns(item, softmax);
      Outputs<C> o(warp_);
      attend(places, softmax, o);

      softmax.share_sums();
      sync_named(kBothGroups, kComputeThreads);  // Also, both are done with Q.
      if (softmax.ends_column()) end_column(item, softmax);
      if (has(index)) queries().copy(item_at(index), shared_.q);
      sync_named(kBothGroups, kComputeThreads);
      o.store(shared_.ends, shared_.ends[0].dtype);
    }
  }

 private:
  using Copier = mla::QueryCopier<C::kDimQk, C::kColumns>;

  ATTN_DEVICE bool has(int index) const { return __all_sync(kAllLanes, mine_.has(index)); }
  ATTN_DEVICE const Item& item_at(int index) const { return p_.workspace.decode_items[index]; }
  ATTN_DEVICE Copier queries() const { return {p_, mine_, warp_, dtype_bytes(p_.problem.q_dtype)}; }

  // Columns past the item's last repeat it.
  ATTN_DEVICE QueryRow query_of(const Item& item, int column) const {
    const int row = lesser(mine_.first_row() + column, item.row_count - 1);
    return query_row(p_.problem, 0, mine_.head_of(item), item.row_begin + row);
  }

  ATTN_DEVICE void start_columns(const Item& item, const ColumnSoftmax<C>& softmax) {
    if (softmax.ends_column())
      shared_.sinks[softmax.column()] =
          sink_bits(p_.out.sinks, query_of(item, softmax.column()).head);
    if constexpr (!C::kSparse) find_visible(item);
#pragma unroll 1
    for (int first = 0; first < C::kColumns; first += Copier::kRowStep) {
      if (first + 4 * warp_ >= C::kColumns) break;
      const int column = first + queries().first_row();
      const float scale = score_scale(p_, mine_.head_of(item), query_of(item, column).head);
      wait_for_copies();
      __syncwarp();  // For the other lanes' copies.
      const float gain = convert_query(shared_.q, column, p_.problem.q_dtype);
      shared_.rates[column] = __fdividef(scale * kLog2e, gain);
    }
    fence_async_proxy();  // Before wgmma reads Q.
    sync_named(kBothGroups, kComputeThreads);
  }

  ATTN_DEVICE void find_visible(const Item& item) {
    to_all_ = item.keys;
#pragma unroll 1
    for (int first = 0; first < C::kColumns; first += kLanes) {
      const int column = first + lane_id() % C::kColumns;
      const Range keys =
          intersection(item.keys, plain_keys(p_.problem, item, query_of(item, column).token));
      if (warp_ == 0) shared_.visible[column] = keys;
      to_all_ = {__reduce_max_sync(kAllLanes, greater(to_all_.begin, keys.begin)),
                 __reduce_min_sync(kAllLanes, lesser(to_all_.end, keys.end))};
    }
  }

  // Between the scores of a tile and their softmax it adds the tile before, which the other
  // warpgroup has just weighed. That frees its stage early.
  ATTN_DEVICE void attend(Range places, ColumnSoftmax<C>& softmax, Outputs<C>& o) {
    const int tiles = uniform(mla::tiles_in(places));
    const int first_key = uniform(places.begin);
    constexpr int kLong = LongSum<C>::kTiles;
    const int group = warp_ / 4;
    LongSum<C> long_sum;
    const auto add = [&](int tile, bool raised) {
      const Stage<C>& stage = shared_.stages[place_.stage];
      if (raised && tile > 0) {
        o.rescale(stage.rescales);
        if (tile > kLong + group) long_sum.rescale(stage.rescales);
      }
      o.add(stage, Operand(shared_.weights[place_.stage]));
      shared_.ring.release(place_);
    };
#pragma unroll 1
    for (int tile = group; tile <= tiles; tile += 2) {
      typename C::Fragment s;
      float2 gains;
      Place<C::kStages> own = place_;
      if (tile > 0) own.advance();
      if (tile < tiles) {
        shared_.ring.wait_full(own);
        // An offset that the compiler cannot see through, or it would keep all descriptors at hand.
        gains = Keys<C>(shared_.stages[own.stage], warp_ % 4)
                    .score(Operand(shared_.q) + (tile >> 31), s);
      }
      if (tile > 0) {
        shared_.weighed[place_.stage].wait(place_.lap);
        const bool raised = __any_sync(kAllLanes, shared_.stages[place_.stage].raised);
        if (raised) softmax.follow(shared_.stages[place_.stage].rescales);
        add(tile - 1, raised);
      }
      if (tile < tiles) {
        const bool raised = weigh(s, gains, softmax, first_key + tile * kKeys);
        shared_.weighed[place_.stage].wait(place_.lap);  // For the other warps' weights.
        add(tile, raised);
      }
      const int done = tile - group;
      const bool is_last = tile + 2 > tiles;
      if (done >= kLong && (done % kLong == 0 || is_last)) long_sum.take(o, done == kLong, is_last);
    }
  }

  // Turns scores into weights in shared memory. Returns whether it has raised any base.
  ATTN_DEVICE bool weigh(typename C::Fragment& s, float2 gains, ColumnSoftmax<C>& softmax,
                         int first_key) {
    Stage<C>& stage = shared_.stages[place_.stage];
    typename C::OwnColumns rates;
    shared_.rates.read(rates);
    const uint32_t bits[] = {bits_of(gains.x), bits_of(gains.y)};
#pragma unroll
    for (int i = 0; i < C::kColumns / 2; ++i) {
      const int exponent = 127 - static_cast<int>(bits[i / 2 % 2] >> 23);  // Of the key's unit.
      const float unit = float_from_bits((127 + exponent) << 23);
      s[i] = C::kPacked ? fmaf(s[i] * unit, rates[column_at(i)], static_cast<float>(exponent))
                        : __fmul_rn(s[i], rates[column_at(i)]);
    }
    mask(s, stage, first_key);
    const bool raised = softmax.weigh(s, {gains.x, gains.y}, stage);

    const uint32_t own =
        Shared<C>::WeightTile::offset(warp_ % 4 * 16 + lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int n = 0; n < C::kColumns / 16; ++n) {
      const float* w = s + 8 * n;
      store_tiles(shared_address(&shared_.weights[place_.stage]) + (own ^ 2 * n * kChunk),
                  {pack<ATTN_DTYPE_F16>(w[0], w[1]), pack<ATTN_DTYPE_F16>(w[2], w[3]),
                   pack<ATTN_DTYPE_F16>(w[4], w[5]), pack<ATTN_DTYPE_F16>(w[6], w[7])});
    }
    stage.raised = raised;
    fence_async_proxy();  // Before wgmma reads them.
    shared_.weighed[place_.stage].arrive_as_warp();
    return raised;
  }

  ATTN_DEVICE void mask(typename C::Fragment& z, const Stage<C>& stage, int first_key) const {
    const auto key = [&](int h) { return Keys<C>::key(warp_ % 4, h); };
    if constexpr (C::kSparse) {
      const bool listed[] = {stage.listed[key(0)], stage.listed[key(1)]};
      if (__all_sync(kAllLanes, listed[0] && listed[1])) return;
#pragma unroll
      for (int i = 0; i < C::kColumns / 2; ++i) z[i] = listed[i / 2 % 2] ? z[i] : -INFINITY;
    } else if (first_key < to_all_.begin || first_key + kKeys > to_all_.end) {
      const Range* const visible = shared_.visible + first_column();
      const int own = first_key + key(0);
#pragma unroll
      for (int i = 0; i < C::kColumns / 2; ++i)
        z[i] = visible[column_of(i)].contains(own + i / 2 % 2 * 8) ? z[i] : -INFINITY;
    }
  }

  ATTN_DEVICE void end_column(const Item& item, const ColumnSoftmax<C>& softmax) {
    const int column = softmax.column();
    const int row = mine_.first_row() + column;
    shared_.ends[column] = row < item.row_count
                               ? end_item_row(p_, item, mine_.head_of(item), row, softmax.total(),
                                              shared_.sinks[column], /*stores_lse=*/true)
                               : EndedRow{};
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Assignment& mine_;
  int warp_;
  Place<C::kStages> place_;  // Of the next tile to be added.
  Range to_all_;             // The keys that every column sees.
};

}  // namespace attn::sm90::mla_fp8
