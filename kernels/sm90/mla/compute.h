// A computing warpgroup of the MLA decode kernel.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/store.h"
#include "kernels/sm90/mla/shared.h"

namespace attn::sm90::mla {

template <attn_dtype kType>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, const KvMaps& maps, Shared& shared, int warp)
      : p_(p),
        maps_(maps),
        shared_(shared),
        mine_(shared.mine),
        group_(warp / 4),
        warp_(warp % 4) {}

  ATTN_DEVICE void run() {
    int index = mine_.next(p_, mine_.items.begin);
    prefetch_queries(index);
    wait_for_prior_kernel();
    if (index < mine_.items.end) copy_queries(p_.workspace.decode_items[index]);
    while (index < mine_.items.end) {
      const Item& item = p_.workspace.decode_items[index];
      index = mine_.next(p_, index + 1);
      prefetch_queries(index);
      Outputs o = {};
      attend(item, o);
      RowTotal totals[2];
      add_sums(totals);
      if (index < mine_.items.end) copy_queries(p_.workspace.decode_items[index]);
      if (first_row() >= item.row_count) continue;
      const uint32_t sink = RowPair::read_sink(p_, item, head_of(item), first_row());
      RowPair(p_, item, head_of(item), first_row(), group_ * kDimV / 2, totals, sink)
          .store(o, ShuffleTransposer());
    }
  }

 private:
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 16][4];
  using Outputs = float[kDimV / 4];

  // Named barriers: one for both warpgroups, and one for each direction of each pair of warps.
  static constexpr int kBothGroups = 1;
  ATTN_DEVICE int mailbox_of(int group) const { return 2 + 4 * group + warp_; }

  ATTN_DEVICE int first_row() const { return mine_.first_row + 16 * warp_; }
  ATTN_DEVICE int thread() const { return warp_ * kLanes + lane_id(); }
  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + mine_.head_in_team; }

  ATTN_DEVICE void prefetch_queries(int index) const {
    if (index >= mine_.items.end) return;
    const Item& item = p_.workspace.decode_items[index];
    const int row = mine_.first_row + thread() / 2;
    if (row >= item.row_count) return;
    const QueryBytes query(
        p_, query_row(p_.problem, item.q_begin, head_of(item), item.row_begin + row));
    constexpr int kQuarter = 2 * kDimQk / 4;
#pragma unroll 1
    for (int offset = 0; offset < kQuarter; offset += 96) {
      prefetch_line(query.at((2 * group_ + thread() % 2) * kQuarter + offset));
    }
  }

  ATTN_DEVICE void copy_queries(const Item& item) {
#pragma unroll 1
    for (int row = (group_ * kWarpgroup + thread()) / 8; row < kBlockRows;
         row += 2 * kWarpgroup / 8) {
      const bool real = mine_.first_row + row < item.row_count;
      const QueryBytes query(p_, query_row(p_.problem, item.q_begin, head_of(item),
                                           item.row_begin + mine_.first_row + row));
#pragma unroll
      for (int panel = 0; panel < LatentTile::kPanels; ++panel) {
        const int chunk = 8 * panel + lane_id() % 8;
        copy_chunk(shared_address(&shared_.q) + LatentTile::offset(row, chunk),
                   query.at(chunk * kChunk), real);
      }
    }
  }

  ATTN_DEVICE void attend(const Item& item, Outputs& o) {
    const KeyRun run(p_, maps_, item, head_of(item), kKeys);
    const int tiles = uniform(run.tiles);
    key_ = run.origin + group_ * kKeys;
    visible_.find<false>(p_.problem, {}, item, first_row(), item.keys);
    visible_.start_run(run.origin);
    float scale[2];
    find_score_scales(p_, item, run.head, first_row(), scale);
    softmax_.start({scale[0] * kLog2e, scale[1] * kLog2e});
    wait_for_copies();
    fence_async_proxy();  // Before wgmma reads Q.
    sync_named(kBothGroups, 2 * kWarpgroup);

    int tile = group_;
    if (tile == 0) {
      take_tile</*kBorrows=*/false>(o);
      tile += 2;
    }
    if (p_.workspace.decode.rows == kBlockRows && tiles > kShortRunTiles) {
      // Memory sets the pace, so free the borrowed half before waiting for more.
      for (; tile < tiles; tile += 2) {
        add_borrowed(o);
        take_tile<false>(o);
      }
    } else {
      for (; tile < tiles; tile += 2) take_tile<true>(o);
    }
    if (tile == tiles) add_borrowed(o);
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
    shared_.full[group_][kOwn].wait(own_parity_);
    wgmma_begin();
    issue_scores<kHalfPanels>(s, group_ * kHalfPanels, false);
    wgmma_commit();
    if constexpr (kBorrows) issue_borrowed(borrowed, o);
    shared_.full[group_][kLent].wait(own_parity_);
    own_parity_ ^= 1;
    wgmma_begin();
    issue_scores<kHalfPanels>(s, (1 - group_) * kHalfPanels, true);
    issue_scores<1>(s, kRopePanel, true);
    wgmma_commit();
    if constexpr (kBorrows) {
      wgmma_wait<1>();
      release_borrowed(borrowed, o);
    }
    wgmma_wait<0>();
    pin(s);

    visible_.mask_run(s, key_);
    key_ += 2 * kKeys;
    float rescale[2];
    const bool raised = softmax_.weigh(s, rescale);
    Weights w;
    softmax_.pack_weights<kType>(w, s);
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
      wgmma<kType, false>(s, q + offset, k + offset, accumulate || i > 0);
    }
  }

  ATTN_DEVICE void issue_values(Weights& w, Outputs& o, int stage) {
    const Operand v =
        Operand(shared_.stages[stage]) + group_ * kHalfPanels * LatentTile::kPanelBytes;
    pin(o);
    pin(w);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) wgmma<kType, true>(o, w[i], v + i * 16 * kPanelRow, true);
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
    shared_.full[1 - group_][kLent].wait(borrowed_parity_);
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
  const KvMaps& maps_;
  Shared& shared_;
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
