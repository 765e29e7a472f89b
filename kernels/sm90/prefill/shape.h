// The variants and tile sizes of the prefill kernel. Plain C++, since the schedule needs them too.
#pragma once

#include "kernels/sm90/instance.h"

namespace attn::sm90::prefill {

constexpr int kGroupRows = 64;  // Of a computing warpgroup.

// The general variant serves every plan. Each of the others serves the plain ones and one option.
// The short one has other tiles, for plans whose works the plain one's would leave half empty.
// The last two are for drafts/kernel.h.
enum class Variant { kPlain, kShort, kCapped, kSmallPages, kGeneral, kDrafts, kTallDrafts };

// Tiles decide a result's bits, so with batch invariance they must not follow the capacities.
constexpr bool has_short_works(const Problem& problem) {
  if (is_fp8(problem.kv_dtype)) return false;
  const int dim = greater(problem.dim_qk, problem.dim_v);
  if (dim <= 64) {
    return !problem.batch_invariant &&
           problem.max_query_len * problem.group.value <= 2 * kGroupRows;
  }
  return dim > 96 && dim <= 192 && problem.dim_v <= 128 && problem.causal && problem.window > 0 &&
         problem.window <= 128;
}

constexpr Variant variant_for(const Problem& problem) {
  const bool capped = problem.softcap > 0;
  const bool small_pages = has_small_pages(problem);
  if (problem.alibi || problem.spans || problem.max_tree_len > 0) return Variant::kGeneral;
  const int dim = greater(problem.dim_qk, problem.dim_v);
  if (dim > kMaxDim && (capped || small_pages || is_fp8(problem.kv_dtype)))
    return Variant::kGeneral;
  if (!capped && !small_pages) return has_short_works(problem) ? Variant::kShort : Variant::kPlain;
  if (is_fp8(problem.kv_dtype) || (capped && small_pages)) return Variant::kGeneral;
  if (!capped) return Variant::kSmallPages;
  return dim > 64 ? Variant::kCapped : Variant::kGeneral;
}

constexpr Variant drafts_variant_for(const Problem& problem) {
  const bool fits = problem.max_query_len * problem.group.value <= kGroupRows;
  return fits ? Variant::kDrafts : Variant::kTallDrafts;
}

// Whether Q K^T is computed in FP8.
constexpr bool has_fp8_scores(const Problem& problem) {
  return is_fp8(problem.q_dtype) && variant_for(problem) == Variant::kPlain;
}

// 192 stands for 192/128. Only 16-bit caches have sizes other than powers of two.
constexpr int padded_dim(const Problem& problem) {
  const int dim = greater(problem.dim_qk, problem.dim_v);
  const Variant variant = is_fp8(problem.kv_dtype) ? Variant::kGeneral : variant_for(problem);
  if (dim > kMaxDim) return kTwinDim;
  if (dim <= 64) return 64;
  if (dim <= 96 && variant == Variant::kPlain) return dim <= 80 ? 80 : 96;
  if (dim <= 128) return 128;
  const bool plain_scores = variant != Variant::kGeneral && variant != Variant::kCapped;
  return dim <= 192 && problem.dim_v <= 128 && plain_scores ? 192 : 256;
}

// Whether an instance's blocks can work as pairs: see pair.h. The others would gain nothing.
constexpr bool can_pair(attn_dtype kv_dtype, int dim, Variant variant) {
  return variant == Variant::kPlain && !is_fp8(kv_dtype) && dim > 64 && dim <= kMaxDim;
}

struct TileShape {
  int groups;  // Computing warpgroups.
  int keys;
};

// `widens_k`: an FP8 cache without FP8 scores.
constexpr TileShape tile_shape(int dim, Variant variant, bool widens_k, bool fp8_scores) {
  if (variant == Variant::kDrafts) return {1, dim == 256 ? 48 : 64};
  if (variant == Variant::kShort) return {2, dim == 64 ? 128 : 80};
  // At small sizes the softmax takes longer than the products, and a third warpgroup hides that.
  if (dim <= 80 && !widens_k) return {3, 80};
  if (dim == kTwinDim) return {2, widens_k ? 48 : 64};  // Leaves room for their mailboxes.
  if (dim == 256) return {2, widens_k ? 64 : 80};
  return {2, fp8_scores ? 160 : 128};
}

}  // namespace attn::sm90::prefill
