// Finds a warp's tiles in a list of blocks, where each tile is neighbouring rows of one page. A
// lane then looks up a whole tile. A call with many tokens reads its keys from L2, so instructions
// bound it.
#pragma once

#include "kernels/sm90/decode/row_finder.h"

namespace attn::sm90::decode {

// It has RowFinder's interface.
template <class C>
class BlockFinder {
 public:
  ATTN_DEVICE BlockFinder(const RunParams& p, Shared<C>& shared, const Gang<C>& gang, int items)
      : p_(p), shared_(shared), gang_(gang), items_(items), item_(gang.index - gang.count) {}

  // It waits for its loads, which only a call with many items for each block can hide.
  static bool suits(const RunParams& p) {
    constexpr int kManyItems = 4;
    const Problem& problem = p.problem;
    const auto is_short = [](int64_t stride) { return stride == static_cast<int32_t>(stride); };
    return problem.paged && problem.shard.size.value == 1 &&
           (problem.block_size.value | problem.page_size.value) % C::kTileKeys == 0 &&
           is_short(p.kv.k.token_stride) && is_short(p.kv.v.token_stride) &&
           int64_t{p.num_tokens} * problem.kv_heads >= kManyItems * p.workspace.decode.workers;
  }

  ATTN_DEVICE void look_up(int /*stage*/) const {}
  ATTN_DEVICE void report_faults() const {}

  ATTN_DEVICE FoundRow take(int /*stage*/) {
    if (taken_ == found_) find_tiles();
    const int row = lane_id() % C::kTileKeys;
    const int key = from_lane(key_, taken_) + row;
    const Slot first{from_lane(slot_.page, taken_), from_lane(slot_.token, taken_)};
    ++taken_;
    return {lesser(item_, items_ - 1),
            key,
            {first.page, first.token + row},
            first.valid() && stored_.contains(key)};
  }

 private:
  // Of the next 32 steps, or the rest of an item.
  ATTN_DEVICE void find_tiles() {
    if (places_.empty()) {
      item_ += gang_.count;
      places_ = item_ < items_ ? shared_.items[item_].keys : Range{};
    }
    const int place = places_.begin + gang_.rank * C::kTileKeys + lane_id() * gang_.step_keys();
    slot_ = {};
    if (place < places_.end) {
      const Item& item = shared_.items[item_];
      const int entry = p_.problem.block_size.quotient(place);
      const int block = selected_blocks(p_, item, C::head_of(item))[entry];
      key_ = selected_key(p_, item, {0, INT32_MAX}, block, place);
      if (key_ >= 0 && !intersection(item.stored, {key_, key_ + C::kTileKeys}).empty())
        slot_ = find_slot(p_, item.request, shared_.table_rows[item_], key_);
    }
    stored_ = shared_.items[lesser(item_, items_ - 1)].stored;
    taken_ = 0;
    found_ = lesser(gang_.steps_for(places_.size()), kLanes);
    places_.begin += kLanes * gang_.step_keys();
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Gang<C>& gang_;
  int items_;
  int item_;
  Range stored_;  // Of that item.
  Range places_;  // In its list, that are left to look up.
  int found_ = 0;
  int taken_ = 0;
  int key_ = 0;  // Where this lane's tile starts.
  Slot slot_;
};

}  // namespace attn::sm90::decode
