// A computing warpgroup of the MLA decode kernel.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/long_sum.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/store.h"
#include "kernels/sm90/mla/queries.h"
#include "kernels/sm90/mla/shared.h"

namespace attn::sm90::mla {

template <class C>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, const TensorMaps& maps, Shared<C>& shared, int warp)
      : p_(p),
        maps_(maps),
        shared_(shared),
        mine_(shared.mine),
        group_(warp / 4),
        warp_(warp % 4) {}

  ATTN_DEVICE void run() {
    int index = mine_.first(p_);
    if (mine_.has(index)) copy_queries(index);
    while (mine_.has(index)) {
      const Item& item = p_.workspace.decode_items[index];
      index = mine_.next(p_, index + 1);
      if (mine_.has(index)) queries().prefetch(p_.workspace.decode_items[index]);
      Outputs o = {};
      attend(item, o);
      RowTotal totals[2];
      add_sums(totals);
      if (mine_.has(index)) copy_queries(index);
      if (first_row() >= item.row_count) continue;
      const uint32_t sink = RowPair::read_sink(p_, item, head_of(item), first_row());
      RowPair(p_, item, head_of(item), first_row(), group_ * C::kDimV / 2, totals, sink)
          .store(o, ShuffleTransposer(), streams_output());
    }
  }

 private:
  using LatentTile = typename C::LatentTile;
  static constexpr int kHalfPanels = C::kHalfPanels;
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 16][4];
  using Outputs = float[C::kDimV / 4];

  // Named barriers: one for both warpgroups, and one for each direction of each pair of warps.
  static constexpr int kBothGroups = 1;
  ATTN_DEVICE int mailbox_of(int group) const { return 2 + 4 * group + warp_; }

  ATTN_DEVICE int first_row() const { return mine_.first_row() + 16 * warp_; }
  ATTN_DEVICE int thread() const { return warp_ * kLanes + lane_id(); }
  ATTN_DEVICE int head_of(const Item& item) const { return mine_.head_of(item); }

  ATTN_DEVICE QueryCopier<C::kDimQk> queries() const { return {p_, mine_, 4 * group_ + warp_, 2}; }

  // A sparse prompt's tokens read the same keys again and again. Its queries and output would push
  // those out of L2, and no next kernel could find that much there.
  ATTN_DEVICE void copy_queries(int index) const {
    queries().template copy</*kReadOnce=*/C::kSparse>(p_.workspace.decode_items[index], shared_.q);
  }

  ATTN_DEVICE bool streams_output() const {
    constexpr int kCachedRows = 1 << 15;
    return C::kSparse && int64_t{p_.num_tokens} * p_.problem.q_heads > kCachedRows;
  }

  ATTN_DEVICE void attend(const Item& item, Outputs& o) {
    const KeyRun run(p_, maps_, item, head_of(item), kKeys);
    const int tiles =
        uniform(C::kSparse ? tiles_in(places_of<true>(p_, item, run.head)) : run.tiles);
    if constexpr (!C::kSparse) {
      key_ = run.origin + group_ * kKeys;
      visible_.find<false>(p_.problem, {}, item, first_row(), item.keys);
      visible_.start_run(run.origin);
    }
    float scale[2];
    find_score_scales(p_, item, run.head, first_row(), scale);
    wait_for_copies();
    fence_async_proxy();  // Before wgmma reads Q.
    sync_named(kBothGroups, 2 * kWarpgroup);
    softmax_.start(scale);

    LongSum<C::kDimV / 4> long_sum;
    const int steps = (tiles - group_ + 1) / 2;
    int left = steps;
    if (group_ == 0) {
      take_tile</*kBorrows=*/false>(o);
      --left;
    }
    if (!C::kSparse && reads_alone(p_, item) && tiles > kShortRunTiles) {
      // Memory sets the pace, so free the borrowed half before waiting for more.
      while (left > 0) {
        add_borrowed(o);
        take_tile<false>(o);
        long_sum.tend(o, softmax_, --left, steps);
      }
    } else {
      while (left > 0) {
        take_tile<true>(o);
        long_sum.tend(o, softmax_, --left, steps);
      }
    }
    if (tiles % 2 == group_) add_borrowed(o);
  }

  ATTN_DEVICE void wait_full(int stage, Part part, uint32_t parity) {
    shared_.full[stage][part].wait(parity);
    if constexpr (C::kAnyPages || C::kSparse) fence_async_proxy();  // Not TMA's.
  }

  ATTN_DEVICE void add_borrowed(Outputs& o) {
    Weights w;
    issue_borrowed(w, o);
    wgmma_wait<0>();
    release_borrowed(w, o);
  }

  // Scores a tile of its own. In the middle it adds its half of the values of the tile before,
  // which frees that half early and gives the rest of its own tile longer to arrive.
  template <bool kBorrows>
  ATTN_DEVICE void take_tile(Outputs& o) {
    Scores s;
    Weights borrowed;
    wait_full(group_, kOwn, own_parity_);
    wgmma_begin();
    issue_scores<kHalfPanels>(s, group_ * kHalfPanels, false);
    wgmma_commit();
    if constexpr (kBorrows) issue_borrowed(borrowed, o);
    wait_full(group_, kLent, own_parity_);
    own_parity_ ^= 1;
    wgmma_begin();
    issue_scores<kHalfPanels>(s, (1 - group_) * kHalfPanels, true);
    issue_scores<C::kRopePanels>(s, 2 * kHalfPanels, true);
    wgmma_commit();
    if constexpr (kBorrows) {
      wgmma_wait<1>();
      release_borrowed(borrowed, o);
    }
    const uint4 listed = C::kSparse ? shared_.listed[group_].read() : uint4{};
    wgmma_wait<0>();
    pin(s);

    if constexpr (C::kSparse) {
      ListedRows::mask(s, listed);
    } else {
      visible_.mask_run(s, key_);
      key_ += 2 * kKeys;
    }
    float rescale[2];
    const bool raised = softmax_.weigh(s, rescale);
    Weights w;
    softmax_.template pack_weights<C::kType>(w, s);
    send(w);
    if (raised) scale_rows(o, rescale);
    issue_values(w, o, group_);
    wgmma_wait<0>();
    pin(o);
    pin(w);
    shared_.empty[group_][kOwn].arrive_as_warp();
  }

  template <int kPanels>
  ATTN_DEVICE void issue_scores(Scores& s, int first_panel, bool accumulate) {
    const Operand q = Operand(shared_.q) + first_panel * LatentTile::kPanelBytes;
    const Operand k = Operand(shared_.stages[group_]) + first_panel * LatentTile::kPanelBytes;
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int offset = i / 4 * LatentTile::kPanelBytes + i % 4 * 32;
      wgmma<C::kType, false>(s, q + offset, k + offset, accumulate || i > 0);
    }
  }

  ATTN_DEVICE void issue_values(Weights& w, Outputs& o, int stage) {
    const Operand v =
        Operand(shared_.stages[stage]) + group_ * kHalfPanels * LatentTile::kPanelBytes;
    pin(o);
    pin(w);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      wgmma<C::kType, true>(o, w[i], v + i * 16 * kPanelRow, true);
    wgmma_commit();
  }

  // The mailbox is free: this thread has read the last message, and its partner waits for this one.
  ATTN_DEVICE void send(const Weights& w) {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      shared_.weights[i][thread()] = {w[i][0], w[i][1], w[i][2], w[i][3]};
    shared_.peaks[thread()] = softmax_.peaks();
    arrive_named(mailbox_of(1 - group_), 2 * kLanes);
  }

  ATTN_DEVICE void issue_borrowed(Weights& w, Outputs& o) {
    sync_named(mailbox_of(group_), 2 * kLanes);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint4 words = shared_.weights[i][thread()];
      w[i][0] = words.x, w[i][1] = words.y, w[i][2] = words.z, w[i][3] = words.w;
    }
    float rescale[2];
    if (softmax_.follow(shared_.peaks[thread()], rescale)) scale_rows(o, rescale);
    shared_.full[1 - group_][kLent].wait(borrowed_parity_);  // The other warpgroup has fenced it.
    borrowed_parity_ ^= 1;
    issue_values(w, o, 1 - group_);
  }

  ATTN_DEVICE void release_borrowed(Weights& w, Outputs& o) {
    pin(o);
    pin(w);
    shared_.empty[1 - group_][kLent].arrive_as_warp();
  }

  // Both warpgroups end with the same peaks, and each has summed its own tiles.
  ATTN_DEVICE void add_sums(RowTotal (&totals)[2]) {
    totals[0] = softmax_.total(0);
    totals[1] = softmax_.total(1);
    if (lane_id() % 4 == 0) shared_.sums[group_][thread() / 4] = {totals[0].sum, totals[1].sum};
    sync_named(kBothGroups, 2 * kWarpgroup);  // Also, both are done with Q.
    const float2 others = shared_.sums[1 - group_][thread() / 4];
    totals[0].sum += others.x;
    totals[1].sum += others.y;
  }

  const RunParams& p_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  const Assignment& mine_;
  int group_;
  int warp_;  // In its warpgroup.
  uint32_t own_parity_ = 0;
  uint32_t borrowed_parity_ = 0;

  int key_ = 0;  // The first key of its next tile.
  VisibleKeys visible_;
  Softmax<> softmax_;
};

}  // namespace attn::sm90::mla
