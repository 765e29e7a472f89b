// Normal random values in their stored form, far quicker than drawing and rounding each one.
#pragma once

#include "attn/attn.h"

namespace attn::test {

// kPoolSize values with a standard deviation of `spread`. They last as long as the process.
// `coarse` ones are also values of e4m3.
const uint8_t* normal_pool(attn_dtype dtype, double spread, bool coarse = false);

// Writes elements [first, first + count) of the endless tensor that `seed` draws from the pool.
void draw_values(const uint8_t* pool, int width, uint64_t seed, uint64_t first, uint64_t count,
                 uint8_t* to);

}  // namespace attn::test
