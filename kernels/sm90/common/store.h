// Stores a warp's accumulator rows.
#pragma once

#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/common/softmax.h"

namespace attn::sm90 {

// In each set, among the four lanes of a row, word i of lane t becomes word t of lane i.
struct ShuffleTransposer {
  ATTN_DEVICE void operator()(uint32_t (&sets)[4][4]) const {
#pragma unroll
    for (uint32_t (&words)[4] : sets) {
#pragma unroll
      for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = (lane_id() & bit) != 0;
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          uint32_t& low = words[bit == 1 ? 2 * n : n];
          uint32_t& high = words[(bit == 1 ? 2 * n : n) + bit];
          const uint32_t other = from_lane_xor(upper ? low : high, bit);
          low = upper ? other : low;
          high = upper ? high : other;
        }
      }
    }
  }
};

// The same in an eighth of the instructions, for a warp with shared memory to spare.
class ScratchTransposer {
 public:
  using Memory = uint4[4][kLanes];

  ATTN_DEVICE explicit ScratchTransposer(Memory& memory) : memory_(memory) {}

  ATTN_DEVICE void operator()(uint32_t (&sets)[4][4]) const {
    const int lane = lane_id();
    __syncwarp();  // The last sets have been read.
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_tiles(shared_address(&memory_[i][place(lane / 8, lane % 8)]), sets[i]);
    __syncwarp();  // These have been written.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 mine = memory_[i][place(lane % 4, lane / 4)];
      sets[i][0] = mine.x, sets[i][1] = mine.y, sets[i][2] = mine.z, sets[i][3] = mine.w;
    }
  }

 private:
  // Rows are swizzled against bank conflicts.
  ATTN_DEVICE static int place(unsigned tile, unsigned row) { return 8 * tile + (row ^ 2 * tile); }

  Memory& memory_;
};

// The thread's two rows of an accumulator, ended and ready to be stored.
class RowPair {
 public:
  // The `sink` of the constructor. Reading it does not wait for the load.
  ATTN_DEVICE static uint32_t read_sink(const RunParams& p, const Item& item, int kv_head,
                                        int first) {
    if (p.out.sinks.data == nullptr) return 0;
    return sink_bits(p.out.sinks,
                     query_row(p.problem, 0, kv_head, item.row_begin + own_row(first)).head);
  }

  // The warp has the item's 16 rows from `first` on, and their columns from `column` on.
  ATTN_DEVICE RowPair(const RunParams& p, const Item& item, int kv_head, int first, int column,
                      const RowTotal (&totals)[2], uint32_t sink) {
    const int row = own_row(first);
    const RowTotal total = lane_id() % 2 == 1 ? totals[1] : totals[0];
    const bool stores_lse = row < item.row_count && column == 0 && lane_id() % 4 < 2;
    float factor = 0;
    char* values = nullptr;
    if (item.partial >= 0) {
      const RowTarget target = partial_target(p, item, kv_head, row);
      const RowEnd end = end_row(total.base2, total.sum, -INFINITY);
      if (stores_lse) target.store_lse(end.lse2);
      factor = end.factor * p.kv.v_scale[kv_head];
      values = target.values;
      dtype_ = target.dtype;
    } else {
      const QueryRow query = query_row(p.problem, item.q_begin, kv_head, item.row_begin + row);
      const RowEnd end = end_row(total.base2, total.sum, sink_from_bits(p.out.sinks, sink));
      factor = end.factor;
      if (p.out.lse || p.kv.v_scale.data != nullptr || p.out.scale.data != nullptr) {
        if (stores_lse) output_target(p, query).store_lse(end.lse2);
        factor *= __fdividef(p.kv.v_scale[kv_head], p.out.scale[query.head]);
      }
      values = p.out.values.at(query.token, query.head);
      dtype_ = p.out.dtype;
    }
    values += column * dtype_bytes(dtype_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = (lane_id() & ~1) + h;
      values_[h] = from_lane(values, lane);
      factors_[h] = from_lane(factor, lane);
      widths_[h] = first + lane_id() / 4 + 8 * h < item.row_count ? p.problem.dim_v - column : 0;
    }
  }

  template <int kValues, class Transposer>
  ATTN_DEVICE void store(const float (&o)[kValues], const Transposer& transpose) const {
    if (dtype_ == ATTN_DTYPE_BF16) {
      store_narrow<ATTN_DTYPE_BF16>(o, transpose);
    } else if (dtype_ == ATTN_DTYPE_F16) {
      store_narrow<ATTN_DTYPE_F16>(o, transpose);
    } else if (dtype_ == ATTN_DTYPE_E4M3) {
      store_narrow<ATTN_DTYPE_E4M3>(o, transpose);
    } else {
      store_floats(o);
    }
  }

 private:
  // Four lanes share two rows, so each ends only one.
  ATTN_DEVICE static int own_row(int first) { return first + lane_id() / 4 + lane_id() % 2 * 8; }

  // Each lane ends with eight neighbouring values, so that a row's lanes write whole sectors.
  template <attn_dtype kType, int kValues, class Transposer>
  ATTN_DEVICE void store_narrow(const float (&o)[kValues], const Transposer& transpose) const {
    const int own = 8 * (lane_id() % 4);
#pragma unroll
    for (int first = 0; first < 2 * kValues; first += 64) {
      uint32_t sets[4][4];  // 32 columns of one row each.
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int h = i / 8;
        const float* pair = o + first / 2 + 4 * (i % 8) + 2 * h;
        sets[i / 4][i % 4] = pack<kType>(pair[0] * factors_[h], pair[1] * factors_[h]);
      }
      transpose(sets);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i % 2 * 32;
        const uint32_t (&words)[4] = sets[i];
        char* const target =
            values_[i / 2] + own * dtype_bytes(kType) + column * dtype_bytes(kType);
        __builtin_assume(__isGlobal(target));
        if (column >= widths_[i / 2] - own) continue;
        if constexpr (is_fp8(kType)) {
          store_as(target, uint2{words[0] | words[1] << 16, words[2] | words[3] << 16});
        } else {
          store_as(target, uint4{words[0], words[1], words[2], words[3]});
        }
      }
    }
  }

  template <int kValues>
  ATTN_DEVICE void store_floats(const float (&o)[kValues]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      auto* pairs = reinterpret_cast<float2*>(values_[h]) + lane_id() % 4;
#pragma unroll
      for (int j = 0; j < kValues / 4; ++j) {
        const float* pair = o + 4 * j + 2 * h;
        if (8 * j < widths_[h]) pairs[4 * j] = {pair[0] * factors_[h], pair[1] * factors_[h]};
      }
    }
  }

  attn_dtype dtype_;
  char* values_[2];
  float factors_[2];
  int widths_[2];
};

}  // namespace attn::sm90
