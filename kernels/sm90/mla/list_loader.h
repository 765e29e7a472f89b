// The loading warpgroup over a sparse list of 16-bit rows. All four warps copy each part of a tile,
// as one alone would need too long to issue a copy for every 16 bytes.
#pragma once

#include "kernels/sm90/mla/row_finder.h"
#include "kernels/sm90/mla/shared.h"

namespace attn::sm90::mla {

template <class C>
class ListLoader {
 public:
  ATTN_DEVICE ListLoader(const RunParams& p, Shared<C>& shared) : p_(p), shared_(shared) {}

  ATTN_DEVICE void load(const Item& item, int head) {
    Finder finder(p_, item, head);
    const char* row = finder.bytes_of(finder.next());
#pragma unroll 1
    for (int tile = 0; tile < finder.tiles(); ++tile) {
      const int stage = tile % 2;
#pragma unroll
      for (int n = 0; n < kRows; ++n) rows_[n] = Finder::of_row(row, tile, n);
      shared_.empty[stage][kOwn].wait(parities_ >> stage & 1);
      if (Finder::finds(tile)) shared_.listed[stage].set(Finder::own_row(), row != nullptr);
      copy(stage, kOwn);
      // Only the lent part can spare the time for these.
      if (stage == 0 && tile + 2 < finder.tiles()) finder.look_ahead();
      if (stage == 1 && tile + 1 < finder.tiles()) row = finder.bytes_of(finder.next());
      shared_.empty[stage][kLent].wait(parities_ >> stage & 1);
      copy(stage, kLent);
      parities_ ^= 1 << stage;
    }
  }

 private:
  using Finder = RowFinder</*kSparse=*/true>;
  static constexpr int kRows = Finder::kRows;
  using LatentTile = typename C::LatentTile;

  ATTN_DEVICE void copy(int stage, Part part) {
    const Range panels = C::panels_of(stage, part);
    const int own = thread_id() % 8 * kChunk;
    const uint32_t target = shared_address(&shared_.stages[stage]) +
                            panels.begin * LatentTile::kPanelBytes +
                            LatentTile::offset(Finder::first_row(), thread_id() % 8);
#pragma unroll
    for (int panel = 0; panel < C::kHalfPanels + C::kRopePanels; ++panel) {
      if (panel >= C::kHalfPanels && panels.begin == 0) continue;
#pragma unroll
      for (int n = 0; n < kRows; ++n) {
        copy_or_clear(target + panel * LatentTile::kPanelBytes + n * Finder::kRowStep * kPanelRow,
                      rows_[n] + own + (panels.begin + panel) * kPanelRow, rows_[n] != nullptr);
      }
    }
    shared_.full[stage][part].expect_copies();
    shared_.full[stage][part].arrive_as_warp();
  }

  const RunParams& p_;
  Shared<C>& shared_;
  uint32_t parities_ = 3;  // A bit for each stage.
  const char* rows_[kRows];
};

}  // namespace attn::sm90::mla
