// The build compiles this once for each instruction set, and names its table ATTN_SIMD_MATH.
#include "kernels/cpu/simd/tile_math.h"

#include "kernels/cpu/simd/narrow.h"
#include "kernels/cpu/simd/wide.h"

#include <cstring>

namespace attn::cpu {
namespace {

using namespace ATTN_SIMD;  // NOLINT(google-build-using-namespace)

void widen(const TileRows& tile, float* out, int stride) {
  const int dim = tile.dim;
  visit_stored(tile.dtype, [&]<class Type>(Type) {
    for (int key = 0; key < tile.count; ++key, out += stride) {
      if (tile.ahead != nullptr) Type::fetch(tile.ahead[key], 0, dim);
      const char* row = tile.rows[key];
      int i = 0;
      for (; i + kLanes <= dim; i += kLanes) store(out + i, Type::load(row, i));
      if (i < dim) {
        char tail[kLanes * Type::kBytes] = {};
        std::memcpy(tail, row + i * Type::kBytes, (dim - i) * Type::kBytes);
        store(out + i, Type::load(tail, 0));
      }
    }
  });
}

void soft_cap(float* scores, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) store(scores + i, soft_capped(load(scores + i), cap));
}

}  // namespace

const TileMath ATTN_SIMD_MATH = {
    .narrow = {narrow::kPanelRows, false, narrow::score, narrow::accumulate},
    .wide = {wide::kPanelRows, true, wide::score, wide::accumulate},
    .widen = widen,
    .soft_cap = soft_cap,
};

}  // namespace attn::cpu
