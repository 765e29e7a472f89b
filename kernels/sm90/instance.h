// The compiled instances of the Hopper kernels. Each is defined by explicit instantiation in a
// small file that CMakeLists.txt writes, so that they compile in parallel.
#pragma once

#include "kernels/common/params.h"

namespace attn::sm90 {

// TMA serves pages that are a multiple of this many keys.
constexpr int kMinBoxKeys = 8;

// Of a head in one block of the decode or prefill kernel. Larger ones take two: see twins.h.
constexpr int kMaxDim = 256;
constexpr int kTwinDim = 2 * kMaxDim;

constexpr bool has_small_pages(const Problem& problem) {
  return problem.paged && problem.page_size.value % kMinBoxKeys != 0;
}

struct Instance {
  void (*load)();
  void (*launch)(const RunParams& params, void* stream);
};

namespace decode {
template <attn_dtype kKvType, int kDim>
Instance instance();
}

namespace prefill {
enum class Variant;
template <attn_dtype kQkType, attn_dtype kKvType, int kDim, Variant kVariant>
Instance instance();
}  // namespace prefill

namespace drafts {
using prefill::Variant;
template <attn_dtype kType, int kDim, Variant kVariant>
Instance instance();
}  // namespace drafts

namespace mla {
enum class Variant;
template <attn_dtype kKvType, int kDimQk, Variant kVariant>
Instance instance();
}  // namespace mla

namespace mla_fp8 {
using mla::Variant;
template <int kDimQk, Variant kVariant, int kColumns>
Instance instance();
}  // namespace mla_fp8

}  // namespace attn::sm90
