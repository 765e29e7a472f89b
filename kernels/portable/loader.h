// Brings Q, K and V into shared memory. Whatever must not be read becomes zeros there: rows past
// the item's, keys outside it or on a bad page, and the padding of a head.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/portable/config.h"

namespace attn::portable {

// The address of a row that may come in two parts. 0 for a part that is not there.
struct RowSource {
  uint64_t first = 0;
  uint64_t second = 0;
};

struct RowFormat {
  attn_dtype dtype;
  int32_t first_dim;  // Values in the first part.
  int32_t dim;
};

// A plain instance knows the format at compile time.
template <class C, int kDim>
ATTN_DEVICE RowFormat format_of(RowFormat given) {
  return C::kPlain ? RowFormat{C::Wave::kType, kDim, kDim} : given;
}

template <class C, int kDim>
ATTN_DEVICE void prefetch_row(const char* row) {
#pragma unroll
  for (int byte = 0; byte < 2 * kDim; byte += kLineBytes) C::Wave::prefetch(row + byte);
}

// A wave fills kCount rows of a tile, eight lanes to a row. Lane i knows where row i comes from.
// FP8 rows arrive in every other chunk, and each lane later widens the chunks that it copied.
template <class Wave, int kCount, int kDim>
class RowCopier {
 public:
  ATTN_DEVICE RowCopier(Tile<kDim> tile, int32_t wave) : tile_(tile), first_row_(wave * kCount) {}

  ATTN_DEVICE void copy(RowSource source, RowFormat format) const {
    if (is_fp8(format.dtype)) {
      copy_lines<1>(source, format);
    } else {
      copy_lines<2>(source, format);
    }
  }

  // Once this lane's copies have landed.
  ATTN_DEVICE void widen(attn_dtype dtype) const {
    if (!is_fp8(dtype)) return;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll 2
      for (int line = 0; line < kLines<1>; ++line) {
        if (!takes_part<1>(pass, line)) continue;
        const uint32_t offset = destination<1>(pass, line);
        const auto codes = load_as<typename Wave::Chunk>(Wave::shared() + offset);
        const auto low = Wave::widen(codes.part[0], codes.part[1], dtype);
        const auto high = Wave::widen(codes.part[2], codes.part[3], dtype);
        store_as(Wave::shared() + (offset ^ (lands_high() * kChunkBytes)), low);
        store_as(Wave::shared() + (offset ^ ((1 - lands_high()) * kChunkBytes)), high);
      }
    }
  }

 private:
  static constexpr int kPassRows = Wave::kLanes / kLineChunks;
  static constexpr int kPasses = ceil_div(kCount, kPassRows);
  template <int kBytes>
  static constexpr int kLines = ceil_div(kDim * kBytes, kLineBytes);

  ATTN_DEVICE static uint32_t row(int pass) {
    return pass * kPassRows + Wave::lane() / kLineChunks;
  }
  ATTN_DEVICE static uint32_t chunk() { return Wave::lane() % kLineChunks; }
  ATTN_DEVICE static int32_t byte(int line) { return line * kLineBytes + chunk() * kChunkBytes; }

  // Half of a row's lanes put FP8 in the second of their two chunks, which avoids bank conflicts.
  ATTN_DEVICE static uint32_t lands_high() { return chunk() / 4; }

  template <int kBytes>
  ATTN_DEVICE static bool takes_part(int pass, int line) {
    return (kCount % kPassRows == 0 || row(pass) < kCount) && byte(line) < kDim * kBytes;
  }

  template <int kBytes>
  ATTN_DEVICE uint32_t destination(int pass, int line) const {
    const uint32_t in_line = kBytes == 2 ? chunk() : 2 * chunk() + lands_high();
    return tile_.at(first_row_ + row(pass), in_line) + line * kLineBytes * 2 / kBytes;
  }

  template <int kBytes>
  ATTN_DEVICE void copy_lines(RowSource source, RowFormat format) const {
    typename Wave::Copy copies[kPasses][kLines<kBytes>];
    uint64_t rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows[pass] = from_lane<Wave>(source.first, row(pass));
#pragma unroll
    for (int line = 0; line < kLines<kBytes>; ++line) {
      if (line > 0 && line * kLineBytes == format.first_dim * kBytes) {
        const uint64_t second = source.second == 0 ? 0 : source.second - line * kLineBytes;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) rows[pass] = from_lane<Wave>(second, row(pass));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (!takes_part<kBytes>(pass, line)) continue;
        copies[pass][line] = Wave::start_copy(destination<kBytes>(pass, line),
                                              rows[pass] + byte(0) + line * kLineBytes,
                                              rows[pass] != 0 && byte(line) < format.dim * kBytes);
      }
    }
#pragma unroll
    for (int i = 0; i < kPasses * kLines<kBytes>; ++i) {
      const int pass = i % kPasses;
      const int line = i / kPasses;
      if (takes_part<kBytes>(pass, line)) {
        Wave::finish_copy(destination<kBytes>(pass, line), copies[pass][line]);
      }
    }
  }

  Tile<kDim> tile_;
  uint32_t first_row_;
};

// Maps an index in the item's range of keys to a key, or to -1 for none.
template <class C>
class KeyMap {
 public:
  ATTN_DEVICE explicit KeyMap(const Task<C>& task) : end_(task.item.keys.end) {
    if (!task.sparse()) return;
    visible_ = task.item.stored;
    blocks_ = selected_blocks(task.p, task.item, task.head);
  }

  ATTN_DEVICE int32_t end() const { return end_; }

  ATTN_DEVICE int32_t key(const Task<C>& task, int32_t index) const {
    if (index >= end_) return -1;
    if (!task.sparse()) return index;
    const int32_t block = blocks_[task.p.problem.block_size.quotient(index)];
    return selected_key(task.p, task.item, visible_, block, index);
  }

 private:
  int32_t end_;
  Range visible_;
  const int32_t* blocks_ = nullptr;
};

// Each wave brings the rows that it will multiply, or in decode its share of them.
template <class C>
class QueryLoader {
 public:
  ATTN_DEVICE QueryLoader(const Task<C>& task, typename C::KTile tile)
      : task_(task), tile_(tile), copier_(tile, task.wave) {}

  ATTN_DEVICE typename C::KTile tile() const { return tile_; }

  ATTN_DEVICE void copy() const {
    if (!needed()) return;
    const RunParams& p = task_.p;
    const int32_t row = task_.wave * kCount + static_cast<int32_t>(C::Wave::lane());
    RowSource source;
    if (row < task_.item.row_count) {
      const QueryRow place = task_.place(row);
      source.first = address_of(p.q.at(place.token, place.head));
      if (p.q_rope) source.second = address_of(p.q_rope.at(place.token, place.head));
    }
    copier_.copy(source, format_of<C, C::kDimQk>({p.problem.q_dtype, p.q_dim, p.problem.dim_qk}));
  }

  ATTN_DEVICE void prefetch() const {
    const QueryRow place = task_.place(static_cast<int32_t>(C::Wave::lane()));
    if (task_.wave == 0) prefetch_row<C, C::kDimQk>(task_.p.q.at(place.token, place.head));
  }

  ATTN_DEVICE void widen() const {
    if (!C::kPlain && needed()) copier_.widen(task_.p.problem.q_dtype);
  }

 private:
  static constexpr int kCount = C::kRows / C::kWaves;

  // Shared memory may end after the rows of the last wave that has any.
  ATTN_DEVICE bool needed() const {
    return task_.wave * kCount / C::kWaveRows * C::kWaveRows < task_.item.row_count;
  }

  const Task<C>& task_;
  typename C::KTile tile_;
  RowCopier<typename C::Wave, kCount, C::kDimQk> copier_;
};

// One stage of shared memory.
template <class C>
struct Stage {
  uint32_t index;

  ATTN_DEVICE typename C::KTile k() const { return {index * C::kStageBytes}; }
  ATTN_DEVICE typename C::VTile v() const { return {k().from(C::kVInK ? 0 : C::kKeys).base}; }
};

// A page_entry that may still be on its way from memory. Nothing waits for it before page().
class PendingEntry {
 public:
  PendingEntry() = default;

  ATTN_DEVICE PendingEntry(const RunParams& p, TableRow row, int32_t key) {
    const int32_t column = p.problem.page_size.quotient(key);
    if (column >= row.size) return;
    low_ = high_ = 0;
    if (!p.problem.paged) return;
    const IndexArray& pages = p.table.pages;
    const uint32_t* words =
        static_cast<const uint32_t*>(pages.data) + (row.begin + column) * (pages.wide ? 2 : 1);
    low_ = words[0];
    if (pages.wide) high_ = words[1];
  }

  // A negative int32 becomes too large a page, which is as bad.
  ATTN_DEVICE int64_t page() const { return static_cast<int64_t>(uint64_t{high_} << 32 | low_); }

 private:
  uint32_t low_ = ~0U;
  uint32_t high_ = ~0U;
};

// Streams K and V. The page table is read one stage ahead of the copies that need it.
template <class C>
class KeyLoader {
 public:
  ATTN_DEVICE KeyLoader(const Task<C>& task, const KeyMap<C>& map)
      : task_(task), map_(map), table_(table_row(task.p, task.item)) {}

  // Prepares the copy of the keys from index `first` on.
  ATTN_DEVICE void look_up(int32_t first) {
    const auto lane = static_cast<int32_t>(C::Wave::lane());
    key_ = lane < kCount ? map_.key(task_, first + task_.wave * kCount + lane) : -1;
    if (key_ >= 0) entry_ = PendingEntry(task_.p, table_, key_);
  }

  // Brings all of the item's keys into L2.
  ATTN_DEVICE void prefetch() const {
    const RunParams& p = task_.p;
    const auto thread = static_cast<int32_t>(C::Wave::thread());
#pragma unroll 1
    for (int32_t key = task_.item.keys.begin + thread; key < map_.end(); key += C::kThreads) {
      const Slot slot = checked_slot(p, table_, key, page_entry(p, table_, key));
      if (!slot.valid()) continue;
      prefetch_row<C, C::kDimQk>(p.kv.k.at(slot, task_.head));
      prefetch_row<C, C::kDimV>(p.kv.v.at(slot, task_.head));
    }
  }

  ATTN_DEVICE void copy(Stage<C> stage) const {
    const RunParams& p = task_.p;
    const Slot slot =
        key_ >= 0 ? slot_in(p, task_.item.request, table_, key_, entry_.page()) : Slot{};
    RowSource k;
    RowSource v;
    if (slot.valid()) {
      k.first = address_of(p.kv.k.at(slot, task_.head));
      v.first = address_of(p.kv.v.at(slot, task_.head));
      if (p.kv.k_rope) k.second = address_of(p.kv.k_rope.at(slot, task_.head));
    }
    const Problem& problem = p.problem;
    KCopier(stage.k(), task_.wave)
        .copy(k, format_of<C, C::kDimQk>({problem.kv_dtype, p.kv.k_dim, problem.dim_qk}));
    if constexpr (!C::kVInK) {
      VCopier(stage.v(), task_.wave)
          .copy(v, format_of<C, C::kDimV>({problem.kv_dtype, C::kDimV, problem.dim_v}));
    }
  }

  ATTN_DEVICE void widen(Stage<C> stage) const {
    if constexpr (C::kPlain) return;
    KCopier(stage.k(), task_.wave).widen(task_.p.problem.kv_dtype);
    if constexpr (!C::kVInK) VCopier(stage.v(), task_.wave).widen(task_.p.problem.kv_dtype);
  }

 private:
  static constexpr int kCount = C::kKeys / C::kWaves;
  using KCopier = RowCopier<typename C::Wave, kCount, C::kDimQk>;
  using VCopier = RowCopier<typename C::Wave, kCount, C::kDimV>;

  const Task<C>& task_;
  const KeyMap<C>& map_;
  TableRow table_;
  int32_t key_ = -1;
  PendingEntry entry_;
};

}  // namespace attn::portable
