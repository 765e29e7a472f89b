// The loading warpgroup copies the rows of each tile as they are, each with one TMA copy. cp.async
// would hold up the computing warps' reads of shared memory.
#pragma once

#include "kernels/sm90/mla/row_finder.h"
#include "kernels/sm90/mla_fp8/shared.h"

namespace attn::sm90::mla_fp8 {

template <class C>
class Loader {
 public:
  ATTN_DEVICE Loader(const RunParams& p, Shared<C>& shared) : p_(p), shared_(shared) {}

  ATTN_DEVICE void load(const Item& given, int head) {
    // The registers have no room for it, and a read of global memory would queue behind the copies.
    Item& item = shared_.loading[thread_id() / kLanes];
    __syncwarp();
    item = given;
    __syncwarp();
    Finder finder(p_, item, head);
    const char* row = nullptr;
    const char* rest = nullptr;  // Its second part, or the scales that lie apart.
#pragma unroll 1
    for (int tile = 0; tile < finder.tiles(); ++tile) {
      if (tile % 2 == 0) {
        const ListedRow found = finder.next();
        if constexpr (!C::kSparse) finder.look_ahead();
        row = finder.bytes_of(found);
        rest = row != nullptr ? rest_of(found, head, row) : nullptr;
      }
      shared_.ring.wait_empty(place_);
      const int rows = __popc(__ballot_sync(kAllLanes, Finder::finds(tile) && row != nullptr));
      if (elect_one()) full().expect_bytes(rows * C::kRowBytes);
      __syncwarp();
      if (Finder::finds(tile)) fill(row, rest);
      shared_.ring.publish(place_);
      if (C::kSparse && tile % 2 == 0 && tile + 2 < finder.tiles()) finder.look_ahead();
    }
  }

 private:
  using Finder = mla::RowFinder<C::kSparse>;

  ATTN_DEVICE const char* rest_of(const ListedRow& found, int head, const char* row) const {
    if constexpr (C::kExponents)
      return row + C::format().scales_offset(found.cache(p_).page_tokens, found.slot.token);
    return !C::kSparse && p_.kv.k_rope ? p_.kv.k_rope.at(found.slot, head) : nullptr;
  }

  ATTN_DEVICE Barrier& full() const { return shared_.ring.full[place_.stage]; }

  // The lane's own row of the stage, with zeros for null.
  ATTN_DEVICE void fill(const char* row, const char* rest) const {
    Stage<C>& stage = shared_.stages[place_.stage];
    char* const target = stage.rows[Finder::own_row()];
    if (C::kSparse) stage.listed[Finder::own_row()] = row != nullptr;
    if (row == nullptr) {
#pragma unroll
      for (int byte = 0; byte < C::kRowStride; byte += kChunk) store_as(target + byte, uint4{});
      fence_async_proxy();  // Before TMA overwrites them.
      return;
    }
    const int first_part = !C::kSparse && p_.kv.k_rope ? p_.kv.k_dim : C::kRowBytes;
    copy_run(target, row, first_part, full());
    if (first_part < C::kRowBytes)
      copy_run(target + first_part, rest, C::kRowBytes - first_part, full());
    if constexpr (C::kExponents) {
      copy_word<C::format().scale_bytes()>(target + C::kScalesOffset, rest, true);
      full().expect_copies();
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  Place<C::kStages> place_;
};

}  // namespace attn::sm90::mla_fp8
