// The four warps that feed the prefill kernel: one finds work, and the others load Q, K and V.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/prefill/config.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90::prefill {

// Work is taken by ticket, late enough that a block with long work leaves the rest to others.
// Blocks that start together skip the first ticket. Beside a decode kernel they do not start
// together.
template <class C>
ATTN_DEVICE void find_work(const RunParams& p, const KvMaps& maps, const Header& header,
                           Shared<C>& shared) {
  const bool beside_decode = header.decode_teams > 0;
  int32_t* ticket = &p.workspace.header->prefill_ticket;
  const int32_t works = header.prefill_items * p.problem.kv_heads;
  const int32_t skipped = beside_decode ? 0 : static_cast<int32_t>(gridDim.x);
  const auto draw = [&] {
    const int32_t drawn = atomicAdd(ticket, 1);
    // Each block's last draw finds no work.
    if (skipped + drawn == works + static_cast<int32_t>(gridDim.x) - 1) *ticket = 0;
    return skipped + drawn;
  };
  int32_t index = beside_decode ? draw() : static_cast<int32_t>(blockIdx.x);
  Place<kWorkStages> at;
  for (uint32_t parity = 0;; parity ^= 1, at.advance()) {
    shared.work_ring.wait_empty(at);
    Work& work = shared.works[at.stage];
    work.run.tiles = 0;
    if (index < works) {
      const PrefillWork next = prefill_work(header.prefill_items, header.section_heads, index);
      work.item = p.workspace.prefill_items[next.item];
      work.run = KeyRun(p, maps, work.item, next.head, C::kKeys);
    }
    shared.work_ring.full[at.stage].arrive();
    if (index >= works) return;
    shared.work_wanted.wait(parity);  // The K loader has also waited for the prior kernel.
    index = works <= skipped ? works : draw();
  }
}

// `wait` returns when the kernel may read Q, K and V.
template <class C, bool kIsV, class TileType, int kStages, class Wait>
ATTN_DEVICE void load_keys(const RunParams& p, const KvMaps& maps, Shared<C>& shared,
                           TileType* tiles, Ring<kStages>& ring, Wait wait) {
  constexpr int kLookahead = 2;
  Place<kStages> at;
  int loaded = 0;
  for_each_work(shared, [&](const Work& work) {
    const int count = uniform(work.run.tiles);
    with_loader<TileType, C::kStoredBytes, kIsV, C::kGeneral>(
        p, maps, work.item, work.run, {}, [&](auto loader) {
          for (int left = count; left > 0; --left, at.advance()) {
            loader.prepare();
            if (loaded < 2) {
              wait();
              // The first tile of K has the way to itself.
              if (kIsV || loaded == 1) shared.started.wait(0);
              ++loaded;
            }
            if (!kIsV && left == lesser(count, kLookahead)) shared.work_wanted.arrive_as_warp();
            ring.wait_empty(at);
            loader.load(tiles[at.stage], ring.full[at.stage]);
          }
        });
  });
}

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
ATTN_DEVICE void prefetch_queries(const RunParams& p, const Work& work, int bytes) {
#pragma unroll 1
  for (int first = 0; first < work.item.row_count; first += kGroupRows) {
    const QuerySources sources(p, p.q, work, first);
#pragma unroll
    for (int offset = 0; offset < C::kQkBytes; offset += 128) {
      prefetch_line(sources.rows[0] + offset, offset < bytes);
      prefetch_line(sources.rows[1] + offset, offset < bytes);
    }
  }
}

// Fills bytes `span` of each row: from the sources up to `end`, and then with zeros. Eight lanes
// copy each panel of a row.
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
        copy_chunk(targets[i] + row * kPanelRow + panel * TileType::kPanelBytes,
                   from + panel * kPanelRow, panel * kPanelRow + offset < end);
      }
    }
  }
}

// Rewrites a tile of bf16 or FP8 queries as fp16, in place, a lane for each row.
template <class C>
ATTN_DEVICE void convert_queries(attn_dtype dtype, typename C::QueryTile& tile, float* units) {
  constexpr int kChunks = C::kQkBytes / kChunk;
  for (int row = lane_id(); row < kGroupRows; row += kLanes) {
    const auto chunk_at = [&](int chunk) { return tile.bytes + tile.offset(row, chunk); };
    float gain = 1;
    if (dtype == ATTN_DTYPE_BF16) {
      uint32_t top = 0;
#pragma unroll 2
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto words = load_as<Packed<uint32_t, 4>>(chunk_at(chunk));
        for (const uint32_t word : words.part) top = __vmaxu2(top, word & 0x7FFF7FFFU);
      }
      gain = fp16_gain(float_from_bits(greater(top, top << 16)));
    }
    units[row] = __fdividef(1, gain);
    // From the end, since FP8 values grow.
#pragma unroll 2
    for (int chunk = kChunks - 1; dtype != ATTN_DTYPE_F16 && chunk >= 0; --chunk) {
      float q[8];
      if (dtype == ATTN_DTYPE_BF16) {
        load_values(chunk_at(chunk), ATTN_DTYPE_BF16, 0, q);
      } else {
        load_values(chunk_at(chunk / 2), ATTN_DTYPE_E4M3, chunk % 2 * 8, q);
      }
      Packed<uint32_t, 4> words;
      for (int i = 0; i < 4; ++i)
        words.part[i] = pack<ATTN_DTYPE_F16>(q[2 * i] * gain, q[2 * i + 1] * gain);
      store_as(chunk_at(chunk), words);
    }
  }
}

template <class C, class Wait>
ATTN_DEVICE void load_queries(const RunParams& p, Shared<C>& shared, Wait wait) {
  Place<C::kQueryStages> at;
  bool first_work = true;
  for_each_work(shared, [&](const Work& work) {
    const int first_part = p.q_dim * dtype_bytes(p.problem.q_dtype);
    // The first rows wait for the prior kernel. Without Q in registers, all wait for their buffer.
    if (first_work || !C::kQueryInRegisters) prefetch_queries<C>(p, work, first_part);
    first_work = false;
    wait();
#pragma unroll 1
    for (int group = 0; group < C::kGroups; ++group) {
      auto& tile = shared.q[group][at.stage];
      const QuerySources sources(p, p.q, work, group * kGroupRows);
      shared.q_ring[group].wait_empty(at);
      if (!p.q_rope) {
        copy_queries(tile, sources, {0, C::kQkBytes}, first_part);
      } else {
        copy_queries(tile, sources, {0, first_part}, first_part);
        copy_queries(tile, QuerySources(p, p.q_rope, work, group * kGroupRows),
                     {first_part, C::kQkBytes}, p.problem.dim_qk * dtype_bytes(p.problem.q_dtype));
      }
      if constexpr (C::kWidensK) {
        wait_for_copies();
        __syncwarp();  // Lanes convert rows that other lanes copied.
        convert_queries<C>(p.problem.q_dtype, tile, shared.query_units[group][at.stage]);
        shared.q_ring[group].full[at.stage].arrive();
      } else {
        shared.q_ring[group].full[at.stage].arrive_after_copies();
      }
    }
    at.advance();
  });
}

}  // namespace attn::sm90::prefill
