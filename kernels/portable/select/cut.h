// A block finds where the best k of some ranks end, by histograms of an ever narrower range.
#pragma once

#include "kernels/common/lanes.h"
#include "kernels/select/params.h"

namespace attn::select {

constexpr int kMinCutThreads = 128;
constexpr int kMaxCutThreads = 512;
constexpr int kBinBits = 10;
constexpr int kBins = 1 << kBinBits;

ATTN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
ATTN_DEVICE int threads() { return static_cast<int>(blockDim.x); }
ATTN_DEVICE int lane() { return thread() & (kLanes - 1); }

ATTN_DEVICE int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// Keeps every rank above `high`, and the first `ties` of those from `low` to `high`.
struct alignas(16) Cut {
  Rank low;
  Rank high;
  int32_t ties;
  int32_t tied;  // All those from `low` to `high`.

  ATTN_DEVICE bool is_tied(Rank rank) const { return high - rank <= high - low; }
};

struct CutScratch {
  int32_t bins[kBins];
  int32_t warp_sums[kLanes];
  Cut cut;
};

struct RunningSum {
  int32_t before;  // Over the threads before this one.
  int32_t total;
};

// Over the lanes up to this one.
ATTN_DEVICE int32_t sum_through_lane(int32_t x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const int32_t lower = from_lane(x, (lane() - step) & (kLanes - 1));
    x += lane() >= step ? lower : 0;
  }
  return x;
}

ATTN_DEVICE RunningSum running_sum(int32_t x, CutScratch& scratch) {
  const int warp = thread() / kLanes;
  const int32_t in_warp = sum_through_lane(x);
  __syncthreads();  // The last sums have been read.
  if (lane() == kLanes - 1) scratch.warp_sums[warp] = in_warp;
  __syncthreads();
  const int32_t own = lane() * kLanes < threads() ? scratch.warp_sums[lane()] : 0;
  const int32_t warps = sum_through_lane(own);
  return {from_lane(warps - own, warp) + in_warp - x, from_lane(warps, kLanes - 1)};
}

// Stops once at most `slack` of the tied are left out, or they are all equal.
ATTN_DEVICE Cut find_cut(const Rank* ranks, int32_t count, int32_t k, int32_t slack,
                         CutScratch& scratch) {
  const int width = threads() == kMaxCutThreads ? kBins / kMaxCutThreads : kBins / kMinCutThreads;
  const Range own{thread() * width, (thread() + 1) * width};  // Of the bins, from the highest on.
  Cut cut{0, kForced, k, count};
  ATTN_ROLLED
  for (int bits = 32; bits > 0 && cut.tied - cut.ties > slack; bits -= kBinBits) {
    const int shift = greater(bits - kBinBits, 0);
    ATTN_ROLLED
    for (int bin = own.begin; bin < own.end; ++bin) scratch.bins[bin] = 0;
    __syncthreads();
#pragma unroll 2
    for (int32_t i = thread(); i < count; i += threads()) {
      const Rank rank = ranks[i];
      if (cut.is_tied(rank)) atomicAdd(&scratch.bins[(cut.high - rank) >> shift], 1);
    }
    __syncthreads();
    int32_t sum = 0;
    ATTN_ROLLED
    for (int bin = own.begin; bin < own.end; ++bin) sum += scratch.bins[bin];
    int32_t ties = cut.ties - running_sum(sum, scratch).before;
    if (ties > 0 && ties <= sum) {
      int bin = own.begin;
      while (ties > scratch.bins[bin]) ties -= scratch.bins[bin++];
      const Rank high = cut.high - (static_cast<Rank>(bin) << shift);
      scratch.cut = {high - ((1U << shift) - 1), high, ties, scratch.bins[bin]};
    }
    __syncthreads();
    cut = scratch.cut;
  }
  return cut;
}

}  // namespace attn::select
