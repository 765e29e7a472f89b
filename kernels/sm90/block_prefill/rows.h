// A computing warp's 16 rows of a tile. Each eight are query heads of one pair.
#pragma once

#include "kernels/sm90/block_prefill/share.h"
#include "kernels/sm90/common/rows.h"

namespace attn::sm90::block_prefill {

struct Row {
  int32_t partial;  // Its place among the round's weights. -1: it only fills the tile.
  int32_t values;   // Where its first quarter lies in the round's.
  Range visible;
  float scale;
};

class WarpRows {
 public:
  // `warp` counts among those that compute.
  ATTN_DEVICE WarpRows(const RunParams& p, const Round& round, Shared& shared, int warp)
      : p_(p),
        round_(round),
        share_(shared.share),
        queries_(shared_address(&shared.q[warp])),
        first_(warp % 4 * kWarpRows) {}

  // The thread's row in half h of an accumulator.
  ATTN_DEVICE Row held(const RowTile& tile, int h) const {
    const Pair pair = pair_in(tile, h);
    const int head = first_head(h) + lane_id() / 4;
    const bool is_real = head < group() && place_in_tile(h) < tile.pairs.size();
    const int first = pair.index * group();
    return {is_real ? first + head : -1, (4 * first + head) * kQuarterBytes, pair.visible,
            score_scale(p_, tile.head, tile.head * group() + lesser(head, group() - 1))};
  }

  ATTN_DEVICE void find_tokens(const RowTile& tile, int32_t (&tokens)[2]) const {
    for (int h = 0; h < 2; ++h) tokens[h] = pair_in(tile, h).token;
  }

  // Starts the copies. A lane takes one chunk of every other row, in whichever part of Q has it.
  ATTN_DEVICE void copy_queries(const RowTile& tile, const int32_t (&tokens)[2]) const {
    const int lane = lane_id();
    const int in_rope = lane % 16 * kChunk - 2 * p_.q_dim;
    Rows q = in_rope >= 0 ? p_.q_rope : p_.q;
    q.data += in_rope >= 0 ? in_rope : lane % 16 * kChunk;
    const uint32_t own = queries_ + QueryTile::offset(lane / 16, lane % 16);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int head = first_head(h) + lane / 16;
      const int heads_left = tile.pairs.empty() ? 0 : group() - head;
      const char* source = q.at(tokens[h], tile.head * group() + head);
#pragma unroll
      for (int row = 0; row < 8; row += 2, source += 2 * q.head_stride)
        copy_or_clear((own ^ row * kChunk) + (8 * h + row) * kPanelRow, source, row < heads_left);
    }
  }

  // The left operands of Q K^T.
  ATTN_DEVICE void read_queries(uint32_t (&q)[kDim / 16][4]) const {
    wait_for_copies();
    __syncwarp();  // For the other lanes' copies.
    const uint32_t own = queries_ + QueryTile::offset(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      load_tiles(q[i], (own ^ i % 4 * 2 * kChunk) + i / 4 * QueryTile::kPanelBytes);
    __syncwarp();  // All lanes have read them.
  }

 private:
  ATTN_DEVICE int group() const { return p_.problem.group.value; }
  ATTN_DEVICE int place_in_tile(int h) const { return (first_ + 8 * h) >> round_.group_bits; }
  ATTN_DEVICE int first_head(int h) const {
    return (first_ + 8 * h) & ((1 << round_.group_bits) - 1);
  }

  // A tile that is not full repeats its last.
  ATTN_DEVICE const Pair& pair_in(const RowTile& tile, int h) const {
    return share_.pair(greater(lesser(tile.pairs.begin + place_in_tile(h), tile.pairs.end - 1), 0));
  }

  const RunParams& p_;
  const Round& round_;
  const Share& share_;
  uint32_t queries_;
  int first_;  // Of the tile's rows.
};

}  // namespace attn::sm90::block_prefill
