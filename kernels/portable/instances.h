// Compiles every shape for one element type.
#pragma once

#include "kernels/portable/attention.h"

#ifdef __HIPCC__
#include "kernels/portable/wave/gcn.h"
#include "kernels/portable/wave/wave64.h"
#else
#include "kernels/portable/wave/ptx.h"
#include "kernels/portable/wave/wave32.h"
#endif

namespace attn::portable {

template <attn_dtype kElement>
Instance instance_of(ShapeId shape, bool plain) {
#ifdef __HIPCC__
  return instance_for_wave<Wave64<Gcn, kElement>>(shape, plain);
#else
  return instance_for_wave<Wave32<Ptx, kElement>>(shape, plain);
#endif
}

}  // namespace attn::portable
