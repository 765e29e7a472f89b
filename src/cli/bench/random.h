// Normal random tensors that the host can read without fetching them: element i is entry
// hash(i) of a table of normal values, so host and device compute the same bits.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ATTN_CLI_HD __host__ __device__
#else
#define ATTN_CLI_HD
#endif

namespace attn::cli {

constexpr int kTableBits = 16;
constexpr int kTableSize = 1 << kTableBits;
constexpr int kDrawsPerHash = 64 / kTableBits;

// Output number `index` of the SplitMix64 generator.
ATTN_CLI_HD inline uint64_t hash(uint64_t index) {
  uint64_t x = (index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

ATTN_CLI_HD inline uint32_t table_entry(uint64_t index) {
  return (hash(index / kDrawsPerHash) >> (index % kDrawsPerHash * kTableBits)) % kTableSize;
}

}  // namespace attn::cli
