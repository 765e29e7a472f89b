// Computes one item of the schedule on one thread.
#pragma once

#include "kernels/common/params.h"
#include "kernels/cpu/simd/tile_math.h"

namespace attn::cpu {

constexpr int32_t kMaxHeadSize = 2048;

// The most rows that an item may have.
int32_t max_item_rows(const Problem& problem);

// Writes the item's output or partial rows for the KV heads `heads`. `scratch` is a pool task's.
void attend(const RunParams& params, const Item& item, Range heads, const TileMath& math,
            void* scratch);

}  // namespace attn::cpu
