// Feeds a warp its tiles of K and V through a ring of stages, by cp.async, which serves any page
// size and writes zeros for absent keys. It runs ahead across the ends of items.
#pragma once

#include "kernels/sm90/decode/block_finder.h"
#include "kernels/sm90/decode/row_finder.h"

namespace attn::sm90::decode {

template <class C>
class Feed {
 public:
  // For the gang's share of the first `items` of shared.items.
  ATTN_DEVICE Feed(const RunParams& p, Shared<C>& shared, const Gang<C>& gang, int items)
      : p_(p), shared_(shared), finder_(p, shared, gang, items) {
#pragma unroll 1
    for (int stage = 0; stage < C::kStages; ++stage) {
      finder_.look_up(stage);
      commit_copies();
    }
  }

  // Starts to fill the present stage again, and moves to the next.
  ATTN_DEVICE void advance() {
    __syncwarp();                        // All lanes are done with the stage.
    wait_for_commits<C::kStages - 1>();  // For its pages.
    copy_tile();
    finder_.look_up(stage_);
    commit_copies();
    stage_ = stage_ == C::kStages - 1 ? 0 : stage_ + 1;
  }

  // The same, but the first call fills all stages.
  ATTN_DEVICE void refill() {
#pragma unroll 1
    for (; empty_stages_ > 0; --empty_stages_) advance();
    empty_stages_ = 1;
  }

  // Returns when the present stage is full.
  ATTN_DEVICE void wait() const {
    wait_for_commits<C::kStages - 1>();
    __syncwarp();  // For the other lanes' copies.
  }

  ATTN_DEVICE int stage() const { return stage_; }
  ATTN_DEVICE uint32_t k_tile() const { return shared_address(&shared_.stages[warp()][stage_]); }
  ATTN_DEVICE uint32_t v_tile() const { return k_tile() + C::kTileKeys * C::kKBytes; }
  ATTN_DEVICE const int32_t* keys() const { return shared_.keys[warp()][stage_]; }

  ATTN_DEVICE void report_faults() const { finder_.report_faults(); }

 private:
  ATTN_DEVICE static int warp() { return thread_id() / kLanes; }

  ATTN_DEVICE void copy_tile() {
    const auto [item, key, slot, is_real] = finder_.take(stage_);
    shared_.keys[warp()][stage_][lane_id()] = is_real ? key : -1;
    const unsigned real_rows = __ballot_sync(kAllLanes, is_real);
    if (real_rows == 0) return;

    const KvView& kv = p_.kv;
    const int head = C::head_of(shared_.items[item]);
    if (C::kWholeTiles && real_rows == kAllLanes &&
        lesser(p_.problem.dim_qk, p_.problem.dim_v) == C::kDimQk) {
      const Slot first{slot.page, slot.token - lane_id() % C::kTileKeys};
      copy_whole<C::kKBytes>(k_tile(), kv.k, first, head);
      copy_whole<C::kVBytes>(v_tile(), kv.v, first, head);
      return;
    }
    const int skipped = C::Worker::first_column() * C::kValueBytes;
    const int k_bytes = p_.problem.dim_qk * C::kValueBytes - skipped;
    const int split = C::kGeneral && kv.k_rope ? kv.k_dim * C::kValueBytes - skipped : C::kKBytes;
    copy_rows<C::kKBytes>(k_tile(), kv.k.at(slot, head) + skipped, real_rows, {0, split}, k_bytes);
    if (split < C::kKBytes) {
      copy_rows<C::kKBytes>(k_tile(), kv.k_rope.at(slot, head) - split, real_rows,
                            {split, C::kKBytes}, k_bytes);
    }
    copy_rows<C::kVBytes>(v_tile(), kv.v.at(slot, head) + skipped, real_rows, {0, C::kVBytes},
                          p_.problem.dim_v * C::kValueBytes - skipped);
  }

  // Fills bytes `span` of each row from the address that the row's lane holds, and from `end` on
  // with zeros. Up to eight lanes share a row.
  template <int kBytes>
  ATTN_DEVICE static void copy_rows(uint32_t tile, const char* source, unsigned real_rows,
                                    Range span, int end) {
    constexpr int kRowLanes = lesser(kBytes / kChunk, 8);
    const int own_row = lane_id() / kRowLanes;
    const int own_byte = lane_id() % kRowLanes * kChunk;
    // Heads of 80 or 96 values start inside a line of memory, and L2 serves a part of one no
    // faster. So the lanes whose first chunks lie in the next line take them last.
    const auto in_line = static_cast<int>(reinterpret_cast<uintptr_t>(source) % kLine);
    const int swap =
        kBytes == 2 * kLine && !C::kGeneral && !C::kTwins ? (in_line + own_byte) & kLine : 0;
    const Spot<kBytes> target(tile, own_row, lane_id() % kRowLanes);
    real_rows >>= own_row;
#pragma unroll
    for (int row = 0; row < C::kTileKeys; row += kLanes / kRowLanes) {
      const char* from = from_lane(source, row + own_row) + own_byte;
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += kRowLanes * kChunk) {
        if (!span.contains(byte)) continue;
        stream_chunk(target.plus(row, byte / kChunk) ^ swap, from + (byte ^ swap),
                     (real_rows >> row & 1) != 0 && own_byte < end - (byte ^ swap));
      }
    }
  }

  // The same for whole rows that follow each other, in a third of the instructions.
  template <int kBytes>
  ATTN_DEVICE static void copy_whole(uint32_t tile, const Pages& pages, Slot first, int head) {
    const int own_row = lane_id() / 8;
    const Spot<kBytes> target(tile, own_row, lane_id() % 8);
    const char* const from =
        pages.at({first.page, first.token + own_row}, head) + lane_id() % 8 * kChunk;
    const auto stride = static_cast<int32_t>(pages.token_stride);
#pragma unroll
    for (int row = 0; row < C::kTileKeys; row += 4) {
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += 8 * kChunk)
        stream_chunk(target.plus(row, byte / kChunk), from + int64_t{row} * stride + byte, true);
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  std::conditional_t<C::kWholeTiles, BlockFinder<C>, RowFinder<C>> finder_;
  int stage_ = 0;
  int empty_stages_ = C::kStages;
};

}  // namespace attn::sm90::decode
