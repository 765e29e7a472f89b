// The warp that loads the prefill kernel's queries.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/narrow.h"
#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/prefill/config.h"

namespace attn::sm90::prefill {

// Where a group's rows start in one part of Q. Four lanes share eight rows, and rows past the
// item's end repeat its last.
struct QuerySources {
  const char* rows[kGroupRows / kLanes];

  ATTN_DEVICE QuerySources(const RunParams& p, const Rows& part, const Work& work, int first) {
    const Item& item = work.item;
#pragma unroll
    for (int i = 0; i < kGroupRows / kLanes; ++i) {
      const int row = lesser(first + lane_id() / 4 * 8 + 4 * i + lane_id() % 4, item.row_count - 1);
      const QueryRow query =
          query_row(p.problem, item.q_begin, work.run.head, item.row_begin + row);
      rows[i] = part.at(query.token, query.head);
    }
  }
};

template <class C>
ATTN_DEVICE void prefetch_queries(const RunParams& p, const Work& work, int skipped, int bytes) {
#pragma unroll 1
  for (int first = 0; first < work.item.row_count; first += kGroupRows) {
    const QuerySources sources(p, p.q, work, first);
#pragma unroll
    for (int offset = 0; offset < C::kQkBytes; offset += 128) {
      prefetch_line(sources.rows[0] + skipped + offset, offset < bytes);
      prefetch_line(sources.rows[1] + skipped + offset, offset < bytes);
    }
  }
}

// Fills bytes `span` of each row, which may start before the tile does: from the sources up to
// `end`, and then with zeros. Eight lanes copy each panel of a row.
template <class TileType>
ATTN_DEVICE void copy_queries(TileType& tile, const QuerySources& sources, Range span, int end) {
  const int lane = lane_id();
  const int offset = lane % 8 * kChunk;
  const uint32_t targets[2] = {shared_address(&tile) + tile.offset(lane / 8, lane % 8),
                               shared_address(&tile) + tile.offset(lane / 8 + 4, lane % 8)};
#pragma unroll 1
  for (int row = 0; row < kGroupRows; row += 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char* from = from_lane(sources.rows[i], row / 2 + lane / 8) + (offset - span.begin);
#pragma unroll
      for (int panel = 0; panel < TileType::kPanels; ++panel) {
        if (!span.contains(panel * kPanelRow)) continue;
        copy_or_clear(targets[i] + row * kPanelRow + panel * TileType::kPanelBytes,
                      from + panel * kPanelRow, panel * kPanelRow + offset < end);
      }
    }
  }
}

// By TMA. Rows past the item's end hold whatever follows it.
template <class C>
ATTN_DEVICE void load_query_boxes(const RunParams& p, const TensorMaps& maps, Shared<C>& shared) {
  Place<C::kQueryStages> at;
  for_each_work(shared, [&](const Work& work, int /*stage*/) {
    const Divisor& heads = p.problem.group;
    const int head = uniform(work.run.head * heads.value);
    int first = uniform(work.item.q_begin + heads.quotient(work.item.row_begin));
#pragma unroll 1
    for (int group = 0; group < C::kGroups; ++group, first += maps.query_box) {
      auto& tile = shared.q[group][at.stage];
      Barrier& full = shared.q_ring[group].full[at.stage];
      shared.q_ring[group].wait_empty(at);
      if (!elect_one()) continue;
      full.arrive_expecting(sizeof tile);
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        copy_box(
            shared_address(&tile) + panel * tile.kPanelBytes, maps.q, full,
            {C::Worker::first_column() + panel * kPanelRow / dtype_bytes(C::kQkType), head, first});
      }
    }
    at.advance();
  });
}

// By cp.async, for any layout.
template <class C>
ATTN_DEVICE void load_query_rows(const RunParams& p, Shared<C>& shared) {
  Place<C::kQueryStages> at;
  for_each_work(shared, [&](const Work& work, int /*stage*/) {
    const int skipped = C::Worker::first_column() * dtype_bytes(p.problem.q_dtype);
    const int first_part = p.q_dim * dtype_bytes(p.problem.q_dtype) - skipped;
    // Without Q in registers, they have to wait for their buffer.
    if (!C::kQueryInRegisters) prefetch_queries<C>(p, work, skipped, first_part);
#pragma unroll 1
    for (int group = 0; group < C::kGroups; ++group) {
      auto& tile = shared.q[group][at.stage];
      const QuerySources sources(p, p.q, work, group * kGroupRows);
      shared.q_ring[group].wait_empty(at);
      if (!p.q_rope) {
        copy_queries(tile, sources, {-skipped, C::kQkBytes}, first_part);
      } else {
        copy_queries(tile, sources, {-skipped, first_part}, first_part);
        copy_queries(tile, QuerySources(p, p.q_rope, work, group * kGroupRows),
                     {first_part, C::kQkBytes},
                     p.problem.dim_qk * dtype_bytes(p.problem.q_dtype) - skipped);
      }
      if constexpr (C::kWidensK) {
        wait_for_copies();
        __syncwarp();  // Lanes convert rows that other lanes copied.
#pragma unroll 1
        for (int row = lane_id(); row < kGroupRows; row += kLanes)
          shared.query_units[group][at.stage][row] = convert_row<1>(tile, row, p.problem.q_dtype);
        shared.q_ring[group].full[at.stage].arrive();
      } else {
        shared.q_ring[group].full[at.stage].arrive_after_copies();
      }
    }
    at.advance();
  });
}

}  // namespace attn::sm90::prefill
