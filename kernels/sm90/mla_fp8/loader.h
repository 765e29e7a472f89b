// The loading warpgroup copies the rows of each tile as they are.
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
        row = finder.bytes_of(found);
        rest = row != nullptr ? rest_of(found, head, row) : nullptr;
      }
      Stage<C>& stage = shared_.stages[place_.stage];
      shared_.ring.wait_empty(place_);
      if (C::kSparse || !p_.kv.k_rope) {
        copy(stage, tile, row, {0, C::kRowBytes});
      } else {
        copy(stage, tile, row, {0, p_.kv.k_dim});
        copy(stage, tile, rest, {p_.kv.k_dim, C::kRowBytes});
      }
      if (C::kSparse && Finder::finds(tile)) {
        stage.listed[Finder::own_row()] = row != nullptr;
        if constexpr (C::kExponents) {
          char* const scales = stage.rows[Finder::own_row()] + C::kScalesOffset;
          if (row == nullptr) store_as(scales, uint2{});
          copy_word<C::format().scale_bytes()>(scales, rest, row != nullptr);
        }
      }
      shared_.ring.full[place_.stage].expect_copies();
      shared_.ring.publish(place_);
    }
  }

 private:
  using Finder = mla::RowFinder<C::kSparse>;

  ATTN_DEVICE const char* rest_of(const ListedRow& found, int head, const char* row) const {
    if constexpr (C::kExponents)
      return row + C::format().scales_offset(found.cache(p_).page_tokens, found.slot.token);
    return !C::kSparse && p_.kv.k_rope ? p_.kv.k_rope.at(found.slot, head) : nullptr;
  }

  // Fills `bytes` of each row. `found` is where they start in the one that this lane has found.
  // Eight lanes take one line of memory at a time, as L2 serves a part of one no faster.
  ATTN_DEVICE static void copy(Stage<C>& stage, int tile, const char* found, Range bytes) {
    const int own = thread_id() % 8 * kChunk;
    const uint32_t target = shared_address(stage.rows[Finder::first_row()]) + bytes.begin;
    const char* sources[Finder::kRows];
#pragma unroll
    for (int n = 0; n < Finder::kRows; ++n) sources[n] = Finder::of_row(found, tile, n);
#pragma unroll
    for (int n = 0; n < Finder::kRows; ++n) {
      const int first = own - static_cast<int>(reinterpret_cast<uintptr_t>(sources[n]) % kLine);
#pragma unroll
      for (int line = 0; line < C::kRowBytes + kLine - kChunk; line += kLine) {
        if (line == 0 && first < 0) continue;
        if (line + kLine > bytes.size() && first + line >= bytes.size()) continue;
        copy_or_clear(target + first + n * Finder::kRowStep * C::kRowStride + line,
                      sources[n] + first + line, sources[n] != nullptr);
      }
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  Place<C::kStages> place_;
};

}  // namespace attn::sm90::mla_fp8
