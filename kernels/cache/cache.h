// The entry points of attn_cache_write, attn_cache_gather and attn_cache_copy.
//
// The core has checked that each array and tensor here is long enough for its count, and that on a
// GPU the rows of K, V and Q start on multiples of 16 bytes. Any head size and any count from 0
// work.
#pragma once

#include "kernels/common/views.h"

namespace attn {

class ThreadPool;

struct CacheView {
  KvView kv;  // With no k_rope.
  attn_dtype dtype = 0;
  int32_t kv_heads = 0;
  int32_t dim_qk = 0;
  int32_t dim_v = 0;
  bool v_in_k = false;  // V is the first dim_v values of K.
  attn_row_format row_format = ATTN_ROW_PLAIN;
};

// RoPE on values `offset` to offset + dim of each head.
struct Rotary {
  attn_rotary pairing = ATTN_ROTARY_NONE;
  int32_t dim = 0;  // Even.
  int32_t offset = 0;
  attn_dtype cos_sin_dtype = ATTN_DTYPE_F32;
  const void* cos_sin = nullptr;  // Packed [table_rows, dim].
  int64_t table_rows = 0;
  IndexArray positions;  // [axes, tokens]

  int32_t axes = 1;          // 3 for M-RoPE.
  int32_t sections[3] = {};  // The pairs that follow each axis.
  bool interleaved_axes = false;
  int64_t axis_stride = 0;
};

// Makes the first `dim` values of each head rms(x) * (bias + weight).
struct Norm {
  int32_t dim = 0;
  float bias = 0;
  const void* weight = nullptr;  // Optional [dim].

  ATTN_HD explicit operator bool() const { return dim > 0; }

  ATTN_HD float inverse_rms(float sum_of_squares, float eps) const {
    return inverse_root(rough_ratio(sum_of_squares, static_cast<float>(greater(dim, 1))) + eps);
  }
};

struct WriteParams {
  CacheView cache;
  attn_dtype dtype = 0;  // Of k, k_rope, v and q. If FP8, it is the cache's and is only copied.
  int32_t num_tokens = 0;
  IndexArray slots;

  Rows k;       // Absent, with slots and v, in a call for Q alone.
  Rows k_rope;  // Optional: the last rope_dim values of K.
  Rows v;       // Absent where V is part of K.
  int32_t rope_dim = 0;

  Rotary rotary;
  Rows q;  // Optional, normed and rotated in place.
  int32_t q_heads = 0;

  uint64_t* status = nullptr;

  Norm q_norm;
  Norm k_norm;
  Norm v_norm;
  attn_dtype norm_dtype = 0;
  float norm_eps = 0;
};

struct GatherParams {
  CacheView cache;
  attn_dtype dtype = 0;  // Of k and v. If FP8, it is the cache's.
  int32_t num_requests = 0;
  int32_t num_tokens = 0;
  PageTable table;
  IndexArray offsets;
  IndexArray starts;  // Optional.

  Rows k;  // Optional.
  Rows v;  // Optional.

  uint64_t* status = nullptr;
};

struct CopyParams {
  CacheView cache;
  int32_t num_pairs = 0;
  bool whole_pages = false;
  IndexArray sources;
  IndexArray destinations;

  uint64_t* status = nullptr;
};

// The CPU backend runs the very code of the GPU kernels.
void write_on_host(const WriteParams& params, ThreadPool& pool);
void gather_on_host(const GatherParams& params, ThreadPool& pool);
void copy_on_host(const CopyParams& params, ThreadPool& pool);

// Failures throw attn::Error.
void launch_write(const WriteParams& params, void* stream);
void launch_gather(const GatherParams& params, void* stream);
void launch_copy(const CopyParams& params, void* stream);

// Loads the kernels, so that their first launch may be captured.
void load_cache_kernels();

}  // namespace attn
