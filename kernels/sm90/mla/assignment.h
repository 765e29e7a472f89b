// The items that a block of an MLA kernel takes.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/common/key_list.h"
#include "kernels/common/warmer.h"
#include "kernels/schedule/rules.h"
#include "kernels/sm90/mla/shape.h"
#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90::mla {

// A block's share of its worker's items. It lies in shared memory.
class Assignment {
 public:
  // A block takes `rows` of each item's.
  static dim3 grid(const RunParams& p, int rows) {
    const Workspace& ws = p.workspace;
    return dim3(ceil_div(lesser(ws.decode.rows, most_rows(p.problem)), rows), ws.team_size,
                most_decode_teams(p.problem, ws, p.num_tokens));
  }

  // All threads call it first. It runs `set_up` while the schedule is on its way from memory, waits
  // for the prior kernel, and returns whether the block has work.
  template <class SetUp>
  ATTN_DEVICE bool start(const RunParams& p, int rows, const SetUp& set_up) {
    const Workspace& ws = p.workspace;
    const auto team = static_cast<int>(blockIdx.z);
    const Header header = *ws.header;
    const Range items = ws.team_items[team];
    // Where each team has one item, it is this one. Reading it now brings it into L1.
    const int32_t word = reinterpret_cast<const int32_t*>(
        &ws.decode_items[2 * team + 1])[lane_id() % (sizeof(Item) / 4)];
    if (threadIdx.x < kWarmingWarps * kLanes) warmer_.warm(p);
    set_up();
    wait_for_prior_kernel();
    if (!p.can_follow(header) || team >= header.decode_teams) return false;
    if (threadIdx.x == blockDim.x - 1) {
      items_ = items;
      head_in_team_ = static_cast<int>(blockIdx.y);
      first_row_ = static_cast<int>(blockIdx.x) * rows;
    }
    if (threadIdx.x < kLanes) unread_ = word;
    __syncthreads();  // Publishes those, and all that `set_up` has written.
    return true;
  }

  ATTN_DEVICE int first_row() const { return first_row_; }
  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + head_in_team_; }

  // The first item from `index` on that has rows for this block, if it `has` one.
  ATTN_DEVICE int next(const RunParams& p, int index) const {
    while (has(index) && p.workspace.decode_items[index].row_count <= first_row_) ++index;
    return index;
  }

  ATTN_DEVICE int first(const RunParams& p) const { return next(p, items_.begin); }
  ATTN_DEVICE bool has(int index) const { return index < items_.end; }

  // Calls serve(item, KV head) for each.
  template <class Serve>
  ATTN_DEVICE void for_each(const RunParams& p, Serve serve) const {
    for (int index = first(p); has(index); index = next(p, index + 1)) {
      const Item item = p.workspace.decode_items[index];
      serve(item, head_of(item));
    }
  }

 private:
  static constexpr int kWarmingWarps = 12;

  Range items_;
  int head_in_team_;
  int first_row_;
  volatile int32_t unread_;
  ParameterWarmer<kWarmingWarps> warmer_;
};

// Whether no other block reads a dense item's keys. A whole warp calls it.
ATTN_DEVICE bool reads_alone(const RunParams& p, const Item& item) {
  return uniform(item.q_len) * p.problem.group.value <= kBlockRows;
}

// An item's keys, or in a sparse plan the places of its list that may hold one.
template <bool kSparse>
ATTN_DEVICE Range places_of(const RunParams& p, const Item& item, int head) {
  return {item.keys.begin, kSparse ? KeyList(p, item, head).end() : item.keys.end};
}

// An item with no keys still takes one, and so ends like any other.
ATTN_DEVICE int tiles_in(Range places) {
  return ceil_div(greater(places.end - places.begin, 1), kKeys);
}

}  // namespace attn::sm90::mla
