// Normalises an item's rows and stores them, as output or as partial rows. Values pass through
// shared memory, which adds up the waves that shared the keys and gives each lane eight neighbours.
#pragma once

#include "kernels/portable/softmax.h"

namespace attn::portable {

template <class C>
class Epilogue {
 public:
  ATTN_DEVICE explicit Epilogue(const Task<C>& task) : task_(task) {}

  // The whole block calls this when shared memory is free, and it is free again afterwards.
  ATTN_DEVICE void store(const Softmax<C>& softmax) const {
    float factors[C::kLaneRows];
    end_rows(softmax, factors);
#pragma unroll
    for (int m = 0; m < C::kRowFragments; ++m) {
#pragma unroll
      for (int value = 0; value < C::kWaveValues; value += kStagedValues) {
        stage(softmax, factors, m, value);
        Wave::barrier();  // Staged values are written.
        store_staged(task_.first_row() + m * kFragment, task_.first_value() + value);
        Wave::barrier();  // They have been read.
      }
    }
  }

 private:
  using Wave = typename C::Wave;
  static constexpr int kRun = 8;  // Values that a lane stores at once.
  static constexpr int kRowRuns = kStagedValues / kRun;

  struct alignas(8) Total {
    float max2;
    float sum;
  };

  ATTN_DEVICE static char* staged(int32_t wave, int32_t row, int32_t value) {
    return Wave::shared() + (wave * kStagedBytes + (row * kStagedRowFloats + value) * 4);
  }

  ATTN_DEVICE int32_t first_key_wave() const { return task_.wave - task_.key_wave(); }
  ATTN_DEVICE bool partial() const { return task_.item.partial >= 0; }

  ATTN_DEVICE int64_t partial_row(int32_t row) const {
    const Item& item = task_.item;
    return item.partial + (task_.head - item.head_begin) * item.partial_head_stride + row;
  }

  ATTN_DEVICE void* destination(int32_t row) const {
    const RunParams& p = task_.p;
    if (partial()) return p.workspace.partial_out + partial_row(row) * p.problem.dim_v;
    const QueryRow place = task_.place(row);
    return p.out.values.at(place.token, place.head);
  }

  // Stores each row's LSE, and finds what to multiply this wave's values by.
  ATTN_DEVICE void end_rows(const Softmax<C>& softmax, float (&factors)[C::kLaneRows]) const {
    const RunParams& p = task_.p;
    const bool leads_row = Wave::column(0) == 0;
    Total own[C::kLaneRows];
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      own[r] = {softmax.maximum[r] * softmax.scale2[r],
                across_row<Wave>(softmax.sum[r], [](float a, float b) { return a + b; })};
      if (C::kDecodes && leads_row)
        store_as(staged(task_.wave, Wave::row(r), kStagedValues), own[r]);
    }
    if constexpr (C::kDecodes) Wave::barrier();  // Totals are written, in the rows' padding.
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      const int32_t row = task_.lane_row(r);
      const int32_t q_head = task_.place(row).head;
      const Total all = C::kDecodes ? total_of_key_waves(Wave::row(r)) : own[r];
      const RowEnd end =
          end_row(all.max2, all.sum, partial() ? -INFINITY : sink_log2(p.out.sinks, q_head));
      factors[r] = end.factor * share(own[r].max2, all.max2) *
                   Wave::divide(p.kv.v_scale[task_.head], partial() ? 1 : p.out.scale[q_head]);
      if (leads_row && task_.key_wave() == 0 && task_.first_value() == 0) store_lse(row, end.lse2);
    }
  }

  ATTN_DEVICE static float share(float max2, float top) {
    return max2 == top ? 1 : weight_of(max2 - top);
  }

  ATTN_DEVICE Total total_of_key_waves(int32_t row) const {
    Total all{-INFINITY, 0};
#pragma unroll 1
    for (int32_t k = 0; k < task_.key_waves(); ++k) {
      const auto part = load_as<Total>(staged(first_key_wave() + k, row, kStagedValues));
      const float top = fmaxf(all.max2, part.max2);
      all = {top, all.sum * share(all.max2, top) + part.sum * share(part.max2, top)};
    }
    return all;
  }

  ATTN_DEVICE void store_lse(int32_t row, float lse2) const {
    const RunParams& p = task_.p;
    if (row >= task_.item.row_count) return;
    if (partial()) {
      p.workspace.partial_lse[partial_row(row)] = lse2;
    } else if (p.out.lse) {
      const QueryRow place = task_.place(row);
      *p.out.lse.at<float>(place.token, place.head) = lse2 * kLn2;
    }
  }

  // Row fragment m, from the wave's value `first` on.
  ATTN_DEVICE void stage(const Softmax<C>& softmax, const float (&factors)[C::kLaneRows], int m,
                         int first) const {
#pragma unroll
    for (int i = 0; i < Wave::kLaneRows; ++i) {
      const int r = m * Wave::kLaneRows + i;
#pragma unroll
      for (int c = 0; c < kStagedValues / 4; c += 2) {
        const float* x = &softmax.values[first / kFragment + c / 4][r][c % 4];
        store_as(staged(task_.wave, Wave::row(i), c / 4 * kFragment + Wave::column(c % 4)),
                 Packed<float, 2>{{x[0] * factors[r], x[1] * factors[r]}});
      }
    }
  }

  ATTN_DEVICE void store_staged(int32_t first_row, int32_t first_value) const {
    constexpr int kPassRows = Wave::kLanes / kRowRuns;
    const RunParams& p = task_.p;
    const auto lane = static_cast<int32_t>(Wave::lane());
    const int32_t offset = lane % kRowRuns * kRun;
    if (first_value + offset >= p.problem.dim_v) return;
    const int32_t rows = lesser(kFragment, task_.item.row_count - first_row);
#pragma unroll 1
    for (int32_t i = task_.key_wave() * kPassRows + lane / kRowRuns; i < rows;
         i += task_.key_waves() * kPassRows) {
      float run[kRun] = {};
#pragma unroll 1
      for (int32_t k = 0; k < task_.key_waves(); ++k) {
        float part[kRun];
        load_values(staged(first_key_wave() + k, i, 0), ATTN_DTYPE_F32, offset, part);
#pragma unroll
        for (int c = 0; c < kRun; ++c) run[c] += part[c];
      }
      store_values(destination(first_row + i), partial() ? ATTN_DTYPE_F32 : p.out.dtype,
                   first_value + offset, run);
    }
  }

  const Task<C>& task_;
};

}  // namespace attn::portable
