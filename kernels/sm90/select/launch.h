// The entry points and sizes of attn_select's Hopper kernels.
#pragma once

#include "kernels/select/params.h"

namespace attn::select::sm90 {

constexpr int kCodeBytes = 64 << 10;

// The lightning indexer.
constexpr int kTileKeys = 64;
constexpr int kWarpKeys = kTileKeys / 4;
constexpr int kSetRows = 64;  // Queries' heads in one product.
constexpr int kMaxSets = 8;

void load_score();
void launch_score(const RunParams& params, void* stream);

// Scores of blocks.
constexpr int kBlockStep = 64;   // Divides a block's keys.
constexpr int kBlockRows = 256;  // A group's tokens times their heads.
constexpr int kGroupRows = 64;   // Of a warpgroup.

void load_block_score();
void launch_block_score(const RunParams& params, void* stream);

}  // namespace attn::select::sm90
