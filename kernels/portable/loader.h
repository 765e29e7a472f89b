// Brings Q, K and V into shared memory. Whatever must not be read becomes zeros there: rows past
// the item's, keys outside it or on a bad page, and the padding of a head.
#pragma once

#include "kernels/common/key_list.h"
#include "kernels/common/packed_row.h"
#include "kernels/portable/copier.h"

namespace attn::portable {

// Maps an index in the item's range of keys to a key, or to -1 for none.
template <class C>
class KeyMap {
 public:
  ATTN_DEVICE explicit KeyMap(const Task<C>& task) : end_(task.item.keys.end) {
    if (!task.sparse()) return;
    list_ = KeyList(task.p, task.item, task.head);
    // It comes from memory, so a compiler would take every loop up to it for a divergent one.
    end_ = static_cast<int32_t>(C::Wave::uniform(list_.end()));
  }

  ATTN_DEVICE int32_t end() const { return end_; }
  ATTN_DEVICE const KeyList& list() const { return list_; }

  ATTN_DEVICE int32_t key(const Task<C>& task, int32_t index) const {
    if (index >= end_) return -1;
    if (!task.sparse()) return index;
    const RunParams& p = *C::Wave::reread(&task.p);
    return KeyList::key(p, task.item, index, list_.entry(p, task.item, index));
  }

 private:
  int32_t end_;
  KeyList list_;
};

// Each wave brings an equal share of the rows.
template <class C>
class QueryLoader {
 public:
  ATTN_DEVICE QueryLoader(const Task<C>& task, typename C::KTile tile)
      : task_(task), tile_(tile), copier_(tile, task.wave) {
    const RunParams& p = task.p;
    const int32_t row = task.wave * kCount + static_cast<int32_t>(C::Wave::lane());
    if (row >= task.item.row_count) return;
    const QueryRow place = task.place(row);
    source_.first = address_of(p.q.at(place.token, place.head));
    if (!C::kPlain && p.q_rope) source_.second = address_of(p.q_rope.at(place.token, place.head));
  }

  ATTN_DEVICE typename C::KTile tile() const { return tile_; }

  ATTN_DEVICE void prefetch() const {
    if (source_.first != 0) prefetch_row<C, C::kDimQk>(source_.first);
  }

  ATTN_DEVICE void copy() const {
    if (!needed()) return;
    const RunParams& p = task_.p;
    copier_.copy(source_, C::kPlain ? RowFormat{C::Wave::kType, C::kDimQk, C::kDimQk}
                                    : RowFormat{p.problem.q_dtype, p.q_dim, p.problem.dim_qk});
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
  RowSource source_;
};

// One stage of shared memory.
template <class C>
struct Stage {
  uint32_t index;

  ATTN_DEVICE typename C::KTile k() const { return {index * C::kStageBytes}; }
  ATTN_DEVICE typename C::VTile v() const { return {k().from(C::kVInK ? 0 : C::kKeys).base}; }
};

// Brings all of an item's keys into L2. The page table may still be being written, so a bad entry
// is no fault here.
template <class C>
ATTN_DEVICE void prefetch_keys(const Task<C>& task) {
  const RunParams& p = task.p;
  const TableRow table = table_row(p, task.item);
  const auto thread = static_cast<int32_t>(C::Wave::thread());
#pragma unroll 1
  for (int32_t key = task.item.keys.begin + thread; key < task.item.keys.end; key += C::kThreads) {
    const Slot slot = checked_slot(p, table, key, page_entry(p, table, key));
    if (!slot.valid()) continue;
    prefetch_row<C, C::kDimQk>(address_of(p.kv.k.at(slot, task.head)));
    prefetch_row<C, C::kDimV>(address_of(p.kv.v.at(slot, task.head)));
  }
}

// Streams K and V. The page table is read one stage ahead of the copies that need it.
template <class C>
class KeyLoader {
 public:
  ATTN_DEVICE KeyLoader(const Task<C>& task, const KeyMap<C>& map)
      : task_(task), map_(map), table_(table_row(task.p, task.item)) {}

  // Prepares the copy of the keys from index `first` on.
  ATTN_DEVICE void look_up(int32_t first) {
    const auto lane = static_cast<int32_t>(C::Wave::lane());
    const int32_t index = first + task_.wave * kCount + lane;
    if (task_.sparse()) {
      const RunParams& p = *C::Wave::reread(&task_.p);
      next_ = map_.list().look_up(p, task_.item, lane < kCount ? index : map_.end());
      return;
    }
    next_.key = lane < kCount ? map_.key(task_, index) : -1;
    if (next_.key >= 0) next_.entry = PendingEntry(task_.p, table_, next_.key);
  }

  ATTN_DEVICE void copy(Stage<C> stage) const {
    const RunParams& p = *C::Wave::reread(&task_.p);
    const ListedRow found = next_row();
    const Slot slot = found.slot;
    const KCopier k_copier(stage.k(), task_.wave);
    if constexpr (C::kPlain) {
      k_copier.copy_twins(slot.valid() ? address_of(p.kv.k.at(slot, task_.head)) : 0, stage.v(),
                          address_of(p.kv.v.data) - address_of(p.kv.k.data));
      return;
    }
    if (is_packed()) return unpack(stage.k(), found);
    RowSource k;
    RowSource v;
    if (slot.valid()) {
      k.first = address_of(found.cache(p).k.at(slot, task_.head));
      v.first = address_of(found.cache(p).v.at(slot, task_.head));
      if (p.kv.k_rope) k.second = address_of(p.kv.k_rope.at(slot, task_.head));
    }
    const Problem& problem = p.problem;
    k_copier.copy(k, {problem.kv_dtype, p.kv.k_dim, problem.dim_qk});
    if constexpr (!C::kVInK) {
      VCopier(stage.v(), task_.wave).copy(v, {problem.kv_dtype, C::kDimV, problem.dim_v});
    }
  }

  ATTN_DEVICE void widen(Stage<C> stage) const {
    if (C::kPlain || is_packed()) return;
    KCopier(stage.k(), task_.wave).widen(task_.p.problem.kv_dtype);
    if constexpr (!C::kVInK) VCopier(stage.v(), task_.wave).widen(task_.p.problem.kv_dtype);
  }

 private:
  static constexpr int kCount = C::kKeys / C::kWaves;
  using KCopier = RowCopier<typename C::Wave, kCount, C::kDimQk>;
  using VCopier = RowCopier<typename C::Wave, kCount, C::kDimV>;

  ATTN_DEVICE ListedRow next_row() const {
    if (task_.sparse()) return KeyList::row(*C::Wave::reread(&task_.p), task_.item, next_);
    if (next_.key < 0) return {};
    return {slot_in(task_.p, task_.item.request, table_, next_.key, next_.entry.page())};
  }

  ATTN_DEVICE bool is_packed() const {
    return C::kVInK && C::kDimV == PackedFormat::kDimV && C::Wave::kType == ATTN_DTYPE_BF16 &&
           task_.p.problem.packed();
  }

  // Packed rows go through registers. Lane i has found the wave's row i.
  ATTN_DEVICE void unpack(typename C::KTile tile, ListedRow own) const {
    using Wave = typename C::Wave;
    constexpr int kChunks = C::kDimQk / 8;
    const RunParams& p = task_.p;
#pragma unroll 1
    for (int first = 0; first < kCount * kChunks; first += Wave::kLanes) {
      const int index = first + static_cast<int>(Wave::lane());
      const int row = lesser(index / kChunks, kCount - 1);
      const int chunk = index % kChunks;
      const auto of_row = [row](int32_t x) { return static_cast<int32_t>(Wave::shuffle(x, row)); };
      const ListedRow from{{of_row(own.slot.page), of_row(own.slot.token)}, of_row(own.extra) != 0};
      if (index >= kCount * kChunks) continue;
      float values[8] = {};
      if (from.slot.valid() && 8 * chunk < p.problem.dim_qk) {
        PackedRow(packed_format(p.problem.row_format), from.cache(p), from.slot)
            .load(8 * chunk, values);
      }
      store_values(Wave::shared() + tile.at(task_.wave * kCount + row, chunk), ATTN_DTYPE_BF16, 0,
                   values);
    }
  }

  const Task<C>& task_;
  const KeyMap<C>& map_;
  TableRow table_;
  KeyLookup next_;
};

}  // namespace attn::portable
