// Cuts the heads of a write into parts that a warp can take whole, with a piece for each lane.
#pragma once

#include "kernels/cache/write_piece.h"
#include "kernels/common/lanes.h"

#include <bit>

namespace attn {

// The same values of all heads of one tensor. They have one source, and a norm has all or none.
struct HeadPart {
  Rows from;
  Pages to;  // Q is one page.
  Scales scale;
  Norm norm;
  HeadShape shape;
  int32_t heads;
  int32_t pieces;
  int32_t lane_bits;  // 2^lane_bits lanes share a head.
  bool is_q;
  Range blocks;  // Along the grid's x.
};

template <class Format>
class HeadParts : public PieceWriter<Format> {
 public:
  // A part has a block for each warp's worth of heads, up to `most_blocks`.
  HeadParts(const WriteParams& p, int32_t most_blocks)
      : PieceWriter<Format>(p), most_blocks_(most_blocks) {
    const CacheView& cache = p.cache;
    const int32_t dim = cache.dim_qk;
    const int32_t cut = p.k_rope   ? dim - p.rope_dim
                        : p.k_norm ? p.k_norm.dim
                                   : lesser(dim, 2 * kLanes * Format::kWidth);
    if (p.k) {
      HeadPart k{.from = p.k, .to = cache.kv.k, .scale = cache.kv.k_scale, .norm = p.k_norm};
      add(k, cache.kv_heads, {0, cut}, p.rotary.dim);
      k.from.data += 2 * int64_t{cut};
      k.from = p.k_rope ? p.k_rope : k.from;
      k.to.data += int64_t{cut} * dtype_bytes(cache.dtype);
      k.norm = {};
      add(k, cache.kv_heads, {cut, dim}, p.rotary.dim);
    }
    if (p.v) {
      add({.from = p.v, .to = cache.kv.v, .scale = cache.kv.v_scale, .norm = p.v_norm},
          cache.kv_heads, {0, cache.dim_v}, 0);
    }
    const Pages q{p.q.data, 0, p.q.token_stride, p.q.head_stride};
    add({.from = p.q, .to = q, .norm = p.q_norm, .is_q = true}, p.q_heads, {0, dim}, p.rotary.dim);
  }

  // Whether the heads can be cut so.
  bool fit() const { return fit_; }
  int32_t blocks() const { return blocks_; }

 protected:
  ATTN_HD const HeadPart& part_of(int32_t block) const {
    int n = 0;
    for (int i = 0; i < kMostParts - 1; ++i) n += block >= ends_[i] ? 1 : 0;
    return parts_[n];
  }

 private:
  static constexpr int kMostParts = 4;

  void add(HeadPart part, int32_t heads, Range values, int32_t rotary_dim) {
    if (heads == 0 || values.empty()) return;
    const int32_t offset = this->params().rotary.offset;
    const int32_t turned = intersection(values, {offset, offset + rotary_dim}).size();
    const int32_t still = part.is_q && !part.norm ? 0 : values.size() - turned;
    part.shape = {turned / 2, offset - values.begin, still / Format::kWidth};
    part.heads = heads;
    part.pieces = this->pieces_in(part.shape);
    fit_ &= part.pieces <= kLanes && (turned == 0 || turned == rotary_dim) &&
            (!part.norm || part.norm.dim == values.size());
    if (!fit_ || part.pieces == 0) return;
    part.lane_bits = static_cast<int32_t>(std::bit_width(1U * part.pieces - 1));
    const int32_t blocks = lesser(ceil_div(heads, kLanes >> part.lane_bits), most_blocks_);
    part.blocks = {blocks_, blocks_ + blocks};
    ends_[count_] = blocks_ += blocks;
    parts_[count_++] = part;
  }

  int32_t ends_[kMostParts] = {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX};  // Of their blocks.
  HeadPart parts_[kMostParts] = {};
  int32_t most_blocks_;
  int32_t count_ = 0;
  int32_t blocks_ = 0;
  bool fit_ = true;
};

}  // namespace attn
