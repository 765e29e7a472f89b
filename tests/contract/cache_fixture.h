// A small cache, and what the tests of write, gather and copy share.
#pragma once

#include "tests/contract/test.h"

namespace attn::test {

constexpr int32_t kCachePages = 12;

// Only its geometry, cache type, layout and scaling matter.
inline Case random_cache_case(const Target& target, Random& random) {
  Case c{.seed = random.next()};
  c.plan.q_heads = c.plan.kv_heads = random.pick({1, 2, 5});
  c.plan.dim_qk = random.pick({16, 64, 80, 128, 256});
  c.plan.page_size = random.pick({1, 5, 16});
  c.plan.kv_dtype =
      random.pick<attn_dtype>({ATTN_DTYPE_BF16, ATTN_DTYPE_F16, target.fp8(), target.fp8()});
  if (!target.is_gpu() && random.chance(0.3)) {
    c.plan.kv_dtype = random.pick({ATTN_DTYPE_F32, ATTN_DTYPE_E4M3FNUZ});
  }
  c.layout.kv =
      random.pick({KvLayout::kNhd, KvLayout::kHnd, KvLayout::kPackedRows, KvLayout::kInterleaved});
  c.layout.scaling = random.pick({Scaling::kNone, Scaling::kPerTensor, Scaling::kPerHead});
  if (random.chance(0.2)) use_mla(c, 1);
  return c;
}

// The type of the tensors that are written to such a cache, or gathered from it.
inline attn_dtype random_transfer_dtype(const Case& c, Random& random) {
  return random.pick<attn_dtype>(
      {c.plan.kv_dtype, ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32});
}

// The error that fp32 arithmetic on a value may leave.
inline double slack_if(bool computed) { return computed ? 1e-6 : 0; }

inline std::vector<double> row_of(const Tensor& tensor, int32_t token, int32_t head) {
  std::vector<double> row(tensor.whole_dim());
  tensor.read(token, head, row.data());
  return row;
}

}  // namespace attn::test
