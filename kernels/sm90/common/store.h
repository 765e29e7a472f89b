// Stores a warp's accumulator rows.
#pragma once

#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/common/softmax.h"

namespace attn::sm90 {

// Where a row's accumulator goes, and what it is multiplied by.
struct alignas(16) EndedRow {
  char* values;
  float factor;
  attn_dtype dtype;
};

// `sink` is from sink_bits.
ATTN_DEVICE EndedRow end_item_row(const RunParams& p, const Item& item, int kv_head, int row,
                                  RowTotal total, uint32_t sink, bool stores_lse) {
  if (item.partial >= 0) {
    const RowTarget target = partial_target(p, item, kv_head, row);
    const RowEnd end = end_row(total.base2, total.sum, -INFINITY);
    if (stores_lse) target.store_lse(end.lse2);
    return {target.values, end.factor * p.kv.v_scale[kv_head], target.dtype};
  }
  const QueryRow query = query_row(p.problem, item.q_begin, kv_head, item.row_begin + row);
  const RowEnd end = end_row(total.base2, total.sum, sink_from_bits(p.out.sinks, sink));
  float factor = end.factor;
  if (p.out.lse || p.kv.v_scale.data != nullptr || p.out.scale.data != nullptr) {
    if (stores_lse) output_target(p, query).store_lse(end.lse2);
    factor *= __fdividef(p.kv.v_scale[kv_head], p.out.scale[query.head]);
  }
  return {p.out.values.at(query.token, query.head), factor, p.out.dtype};
}

// A transposer regroups four sets of words, each with 32 columns of the quad's row, so that the
// quad stores whole sectors. A lane's words end in runs of kRun neighbours.

// Neighbouring lanes trade every other word.
struct ShuffleTransposer {
  static constexpr int kRun = 2;

  // Where the lane's first run starts.
  ATTN_DEVICE static int column() { return lane_id() % 2 * 8 + lane_id() % 4 / 2 * 4; }

  ATTN_DEVICE void operator()(uint32_t (&sets)[4][4]) const {
    const bool odd = lane_id() % 2 == 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& low = sets[i / 2][i % 2 * 2];
      uint32_t& high = sets[i / 2][i % 2 * 2 + 1];
      const uint32_t other = from_lane_xor(odd ? low : high, 1);
      low = odd ? other : low;
      high = odd ? high : other;
    }
  }
};

// In a quarter of the instructions, for a warp with shared memory to spare.
class ScratchTransposer {
 public:
  using Memory = uint4[4][kLanes];
  static constexpr int kRun = 4;

  ATTN_DEVICE static int column() { return lane_id() % 4 * 8; }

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
    const EndedRow ended = end_item_row(p, item, kv_head, row, total, sink, stores_lse);
    dtype_ = ended.dtype;
    char* const values = ended.values + column * dtype_bytes(dtype_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = (lane_id() & ~1) + h;
      values_[h] = from_lane(values, lane);
      factors_[h] = from_lane(ended.factor, lane);
      widths_[h] = first + lane_id() / 4 + 8 * h < item.row_count ? p.problem.dim_v - column : 0;
    }
  }

  // With `streams`, L2 evicts them first if they have 16 bits.
  template <int kValues, class Transposer>
  ATTN_DEVICE void store(const float (&o)[kValues], const Transposer& transpose,
                         bool streams = false) const {
    if (dtype_ == ATTN_DTYPE_BF16) {
      store_narrow<ATTN_DTYPE_BF16>(o, transpose, streams);
    } else if (dtype_ == ATTN_DTYPE_F16) {
      store_narrow<ATTN_DTYPE_F16>(o, transpose, streams);
    } else if (dtype_ == ATTN_DTYPE_E4M3) {
      store_narrow<ATTN_DTYPE_E4M3>(o, transpose, false);
    } else {
      store_floats(o);
    }
  }

 private:
  // Four lanes share two rows, so each ends only one.
  ATTN_DEVICE static int own_row(int first) { return first + lane_id() / 4 + lane_id() % 2 * 8; }

  template <attn_dtype kType, int kValues, class Transposer>
  ATTN_DEVICE void store_narrow(const float (&o)[kValues], const Transposer& transpose,
                                bool streams) const {
    constexpr int kRun = Transposer::kRun;
    const int own = Transposer::column();
#pragma unroll
    for (int first = 0; first < 2 * kValues; first += 64) {
      uint32_t sets[4][4];  // 32 columns of one row each.
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int h = i / 8;
        // A size that is no multiple of 64 repeats its last columns, which are not stored.
        const float* pair = o + lesser(first / 2 + 4 * (i % 8), kValues - 4) + 2 * h;
        sets[i / 4][i % 4] = pack_output<kType>(pair[0] * factors_[h], pair[1] * factors_[h]);
      }
      transpose(sets);
#pragma unroll
      for (int i = 0; i < 16; i += kRun) {
        const int h = i / 8;
        const int column = first + 8 * (i % 8);
        const uint32_t* words = &sets[i / 4][i % 4];
        char* const target = values_[h] + own * dtype_bytes(kType) + column * dtype_bytes(kType);
        __builtin_assume(__isGlobal(target));
        if (column >= 2 * kValues || column >= widths_[h] - own) continue;
        // FP8 pairs fill half a word.
        Packed<uint32_t, kRun * dtype_bytes(kType) / 2> run;
#pragma unroll
        for (int n = 0; n < kRun * dtype_bytes(kType) / 2; ++n)
          run.part[n] = is_fp8(kType) ? words[2 * n] | words[2 * n + 1] << 16 : words[n];
        if constexpr (sizeof run == sizeof(uint2)) {
          if (streams) {
            store_streaming(target, {run.part[0], run.part[1]});
            continue;
          }
        }
        store_as(target, run);
      }
    }
  }

  template <int kValues>
  ATTN_DEVICE void store_floats(const float (&o)[kValues]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      auto* pairs = reinterpret_cast<float2*>(values_[h]) + lane_id() % 4;
      __builtin_assume(__isGlobal(pairs));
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
