// An endless sequence of normal random values in a stored type: see random.h.
#pragma once

#include <cstdint>
#include <vector>

#include "src/cli/bench/device.h"
#include "src/cli/bench/random.h"

namespace attn::cli {

// The scale of every FP8 tensor. It keeps normal values in range and clear of the subnormals.
constexpr float kFp8Scale = 1.0F / 32;

// What a stored value of this type is multiplied by.
double scale_of(attn_dtype dtype);

class NormalTensor {
 public:
  static constexpr uint64_t kScratchBytes = kTableSize * sizeof(float);

  NormalTensor(attn_dtype dtype, uint64_t seed);

  // Stores elements [0, count) at `to`. `scratch` is kScratchBytes of device memory.
  void write(Device& device, char* to, uint64_t count, void* scratch) const;

  // The real values of elements [first, first + count).
  void read(uint64_t first, int32_t count, double* values) const;

 private:
  int element_bytes_;
  uint64_t origin_;
  std::vector<char> stored_;
  std::vector<float> real_;
};

}  // namespace attn::cli
