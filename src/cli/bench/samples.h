// The float64 output of a sample of a row's query tokens.
#pragma once

#include <vector>

#include "src/cli/bench/inputs.h"

namespace attn::cli {

struct Sample {
  int layer;
  int32_t token;
  std::vector<double> output;  // [q_heads, dim_v]
};

// The first token, the last, and up to six at random. Uses host threads, and not the device.
std::vector<Sample> reference_samples(const Inputs& inputs, int layers);

}  // namespace attn::cli
