// The compiled side of the portable kernels, for whichever GPU compiler built it.
#pragma once

#include "kernels/portable/shapes.h"

namespace attn::portable {

struct Instance {
  void (*kernel)(RunParams params, Launch launch);
  int threads;
};

// Where there is no plain instance, the general one stands in.
template <attn_dtype kElement>
Instance instance_of(ShapeId shape, bool plain);

// On the current device. Failures throw attn::Error.
void load_attention(const Problem& problem, const Launch& launch);
void launch_attention(const RunParams& params, const Launch& launch, void* stream);

}  // namespace attn::portable
