// The two computing warpgroups of an MLA kernel copy an item's queries into shared memory.
#pragma once

#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/mla/assignment.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::sm90::mla {

// Eight lanes share a row.
template <int kDim, int kRows = kBlockRows>
class QueryCopier {
 public:
  using QueryTile = Tile<kRows, 2 * kDim>;
  static constexpr int kRowStep = 2 * kWarpgroup / 8;

  // `warp` counts through both warpgroups.
  ATTN_DEVICE QueryCopier(const RunParams& p, const Assignment& mine, int warp, int value_bytes)
      : p_(p), mine_(mine), thread_(warp * kLanes + lane_id()), bytes_(kDim * value_bytes) {}

  ATTN_DEVICE int first_row() const { return thread_ / 8; }

  ATTN_DEVICE void prefetch(const Item& item) const {
    if (!exists(item, thread_ / 4)) return;
    const QueryBytes query = bytes_of(item, thread_ / 4);
#pragma unroll 1
    for (int offset = 0; offset < bytes_ / 4; offset += 96)
      prefetch_line(query.at(thread_ % 4 * bytes_ / 4 + offset));
  }

  // Starts the copies. Rows past the item's last are zeros.
  template <bool kReadOnce = false>
  ATTN_DEVICE void copy(const Item& item, QueryTile& tile) const {
#pragma unroll 1
    for (int first = 0; first < kRows; first += kRowStep) {
      const int row = first + first_row();
      if (kRows < kRowStep && row >= kRows) break;
      const bool real = exists(item, row);
      const QueryBytes query = bytes_of(item, row);
#pragma unroll
      for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
        const int chunk = 8 * panel + (thread_ & 7);
        const bool has_chunk = real && chunk * kChunk < bytes_;
        const int further = panel * QueryTile::kPanelBytes;
        if constexpr (kReadOnce) {
          const uint32_t own =
              (shared_address(&tile) + QueryTile::offset(row, 0)) ^ (thread_ & 7) * kChunk;
          stream_chunk(own + further, query.at(chunk * kChunk), has_chunk);
        } else {
          copy_or_clear(shared_address(&tile) + QueryTile::offset(row, thread_ & 7) + further,
                        query.at(chunk * kChunk), has_chunk);
        }
      }
    }
  }

 private:
  ATTN_DEVICE bool exists(const Item& item, int row) const {
    return mine_.first_row() + row < item.row_count;
  }

  ATTN_DEVICE QueryBytes bytes_of(const Item& item, int row) const {
    return {p_, query_row(p_.problem, item.q_begin, mine_.head_of(item),
                          item.row_begin + mine_.first_row() + row)};
  }

  const RunParams& p_;
  const Assignment& mine_;
  int thread_;
  int bytes_;  // Of a row.
};

}  // namespace attn::sm90::mla
