// The entry points of attn_merge.
//
// The core has checked the extent of each tensor here, and that on a GPU the rows of values start
// on multiples of 16 bytes. Any `dim` and any count of rows from 0 work.
#pragma once

#include "kernels/common/views.h"

namespace attn {

class ThreadPool;

struct Partial {
  Rows values;
  Rows lse;  // Natural log.
  attn_dtype dtype = 0;
};

struct MergeParams {
  int32_t num_tokens = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  int32_t num_partials = 0;
  // Its values and its LSE may each be a partial's, with the same strides and element size.
  Output out;
  Partial partials[ATTN_MAX_PARTIALS];
};
static_assert(sizeof(MergeParams) < 4000, "it must fit in a GPU kernel's arguments");

// The CPU backend runs the very code of the GPU kernel.
void merge_on_host(const MergeParams& params, ThreadPool& pool);

// Failures throw attn::Error.
void launch_merge(const MergeParams& params, void* stream);

// Loads the kernel, so that its first launch may be captured.
void load_merge_kernels();

}  // namespace attn
