// The queries of a gang's item, in shared memory. Over an FP8 cache they become fp16, in the
// permuted order of products.h.
#pragma once

#include "kernels/sm90/common/narrow.h"
#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/decode/gang.h"

namespace attn::sm90::decode {

template <class C>
class Queries {
 public:
  ATTN_DEVICE Queries(const RunParams& p, Shared<C>& shared, const Gang<C>& gang)
      : p_(p), shared_(shared.queries[gang.index]), gang_(gang) {}

  // Starts to copy them, as one commit. The gang is done with those of the item before.
  ATTN_DEVICE void fetch(const Item& item, int kv_head) const {
    const int bytes = p_.problem.dim_qk * dtype_bytes(p_.problem.q_dtype);
    const int skipped = C::Worker::first_column() * dtype_bytes(p_.problem.q_dtype);
    for_own_rows(item, [&](int row, int part) {
      const QueryRow query = query_row(p_.problem, item.q_begin, kv_head, item.row_begin + row);
      const int offset = skipped + part * kChunk;
      const char* source = C::kGeneral ? QueryBytes(p_, query).at(offset)
                                       : p_.q.at(query.token, query.head) + offset;
      if (row < item.row_count && part < C::kDimQk / 8)
        copy_chunk(shared_address(shared_.rows[row]) + part * kChunk, source, offset < bytes);
    });
    commit_copies();
  }

  // Returns when they can be read. The feed has refilled since: all its stages, or later on one.
  ATTN_DEVICE void prepare(const Item& item) {
#pragma unroll
    for (int r = 0; r < C::kRowTiles; ++r) {
      // Rows past the last repeat it.
      const int row = lesser(r * kTileRows + lane_id() % 16, item.row_count - 1);
      addresses_[r] = shared_address(shared_.rows[row]) + lane_id() / 16 * kChunk;
    }
    if (item_is_first_) {
      wait_for_commits<C::kStages>();
    } else {
      wait_for_commits<1>();
    }
    item_is_first_ = false;
    if constexpr (C::kFp8) {
      __syncwarp();  // For the other lanes' copies.
      for_own_rows(item, [&](int row, int part) { convert(row, part, item.row_count); });
    }
    gang_.sync();  // Publishes the rows.
  }

  // What the scores of a row must be multiplied by.
  ATTN_DEVICE float unit(int row) const { return C::kFp8 ? shared_.units[row] : 1; }

  // The left operand for 16 values of a tile of rows. Reading it for every tile of keys spares 32
  // registers or more.
  ATTN_DEVICE void read(uint32_t (&operand)[4], int row_tile, int step) const {
    load_tiles(operand, addresses_[row_tile] + step * 2 * kChunk);
  }

 private:
  static constexpr int kRowLanes = C::kDimQk <= 128 ? C::kDimQk / 8 : kLanes;

  // Calls visit(row, part) in whole warps, so also with some rows past the last. A part is 8
  // values.
  template <class Visit>
  ATTN_DEVICE void for_own_rows(const Item& item, Visit visit) const {
    constexpr int kWarpRows = kLanes / kRowLanes;
#pragma unroll 1
    for (int first = (gang_.size - 1 - gang_.rank) * kWarpRows; first < item.row_count;
         first += gang_.size * kWarpRows) {
      visit(first + lane_id() / kRowLanes, lane_id() % kRowLanes);
    }
  }

  ATTN_DEVICE void convert(int row, int part, int rows) const {
    char* const bytes = shared_.rows[row];
    const attn_dtype dtype = p_.problem.q_dtype;
    uint4 words = load_as<uint4>(bytes + kChunk * (is_fp8(dtype) ? part / 2 : part));
    if (is_fp8(dtype) && part % 2 == 1) words = {words.z, words.w};
    const float gain = dtype == ATTN_DTYPE_BF16 ? fp16_gain<kRowLanes>(with_tops(0, words)) : 1;
    const uint4 pairs = as_fp16(words, dtype, gain);
    __syncwarp();  // The whole row has been read.
    if (row >= rows) return;
    char* const sixteen = bytes + part / 2 * 2 * kChunk + part % 2 * 8;
    store_as(sixteen, uint2{pairs.x, pairs.z});
    store_as(sixteen + kChunk, uint2{pairs.y, pairs.w});
    if (part == 0) shared_.units[row] = __fdividef(1, gain);
  }

  const RunParams& p_;
  typename Shared<C>::Queries& shared_;
  const Gang<C>& gang_;
  bool item_is_first_ = true;
  uint32_t addresses_[C::kRowTiles];  // This lane's, for ldmatrix.
};

}  // namespace attn::sm90::decode
