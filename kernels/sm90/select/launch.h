// The entry points and sizes of the Hopper kernel of the lightning indexer.
#pragma once

#include "kernels/select/params.h"

namespace attn::select::sm90 {

constexpr int kTileKeys = 64;
constexpr int kWarpKeys = kTileKeys / 4;
constexpr int kSetRows = 128;  // Queries' heads in one product.
constexpr int kMaxSets = 4;

void load_score();
void launch_score(const RunParams& params, void* stream);

}  // namespace attn::select::sm90
