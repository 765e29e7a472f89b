// One warp: an online softmax for all rows of its gang's items, over its share of their keys.
#pragma once

#include "kernels/sm90/common/long_sum.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/decode/epilogue.h"
#include "kernels/sm90/decode/feed.h"

namespace attn::sm90::decode {

template <class C>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, Shared<C>& shared, const Gang<C>& gang, int items)
      : p_(p), shared_(shared), gang_(gang), items_(items), feed_(p, shared, gang, items) {}

  ATTN_DEVICE void run() {
#pragma unroll 1
    for (int i = gang_.index; i < items_; i += gang_.count) take(shared_.items[i]);
    feed_.report_faults();
  }

 private:
  ATTN_DEVICE void take(const Item& item) {
    queries_.fetch(item, C::head_of(item));
    feed_.refill();
    start_rows(item);  // While the first tiles are on their way.
    Outputs<C> o[C::kRowTiles] = {};
    LongSum<C::kDimV / 2> long_sums[C::kRowTiles];
    const int steps = gang_.steps_for(item.keys.size());
#pragma unroll 1
    for (int left = steps - 1;; --left) {
      feed_.wait();
      attend(item, o, /*has_output=*/left < steps - 1);
#pragma unroll
      for (int r = 0; r < C::kRowTiles; ++r) long_sums[r].tend(o[r], softmax_[r], left, steps);
      if (left == 0) break;
      feed_.advance();
    }
#pragma unroll
    for (int r = 0; r < C::kRowTiles; ++r) {
      if (r > 0 && item.row_count <= r * kTileRows) break;
      if (r > 0) epilogue_.aim(item, C::head_of(item), r * kTileRows);
      epilogue_.store(softmax_[r], o[r], feed_.stage());
    }
  }

  ATTN_DEVICE bool changes() const { return C::kGeneral && changes_scores(p_.problem); }

  ATTN_DEVICE void start_rows(const Item& item) {
    epilogue_.aim(item, C::head_of(item), 0);
#pragma unroll
    for (int r = 0; r < C::kRowTiles; ++r) {
      find_score_scales(p_, item, C::head_of(item), r * kTileRows, score_scales_[r]);
      visible_[r].template find<C::kGeneral>(p_.problem, shared_.masks, item, r * kTileRows,
                                             {0, item.kv_len});
    }
    queries_.prepare(item);
#pragma unroll
    for (int r = 0; r < C::kRowTiles; ++r) {
      float (&scales)[2] = score_scales_[r];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float unit = queries_.unit(packed_row(item, r * kTileRows, h) - item.row_begin);
        if constexpr (C::kTwins) {
          units_[h] = unit;
        } else {
          scales[h] *= unit;
        }
      }
      softmax_[r].start({changes() ? 1 : scales[0], changes() ? 1 : scales[1]});
    }
  }

  ATTN_DEVICE void attend(const Item& item, Outputs<C> (&o)[C::kRowTiles], bool has_output) {
    const int32_t* keys = feed_.keys();
    const int key = keys[lane_id()];
    if (__all_sync(kAllLanes, key < 0)) return;
    Scores<C> s[C::kRowTiles] = {};
    find_scores<C>(s, queries_, feed_.k_tile());
    if constexpr (C::kTwins) shared_.mailboxes[thread_id() / kLanes].complete(s[0], units_);

    const auto key_of = [keys](int column) { return keys[column]; };
    Weights<C> w[C::kRowTiles];
#pragma unroll
    for (int r = 0; r < C::kRowTiles; ++r) {
      const ScoreOptions options{p_, shared_.masks, item, C::head_of(item), r * kTileRows};
      if (changes()) options.change(s[r], score_scales_[r], key_of);
      if (!__all_sync(kAllLanes, visible_[r].to_all().contains(key))) {
        if (C::kGeneral && options.needs_full_mask()) {
          options.mask(s[r], key_of);
        } else {
          visible_[r].mask(s[r], key_of);
        }
      }
      float rescale[2];
      if (softmax_[r].weigh(s[r], rescale) && has_output) scale_rows(o[r], rescale);
      softmax_[r].template pack_weights<C::kMathType>(w[r], s[r]);
    }
    add_values<C>(o, w, feed_.v_tile());
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Gang<C>& gang_;
  int items_;
  Feed<C> feed_;
  Queries<C> queries_{p_, shared_, gang_};
  Epilogue<C> epilogue_{p_, shared_, gang_};

  float units_[2];  // Of a twin's queries, which differ from those of the other.

  // For each tile of rows.
  float score_scales_[C::kRowTiles][2];
  VisibleKeys visible_[C::kRowTiles];
  Softmax<> softmax_[C::kRowTiles];
};

}  // namespace attn::sm90::decode
