// The attention kernel's own source, over emulated instructions of the current device's wave size.
#include "kernels/portable/attention.h"
#include "kernels/portable/wave/wave32.h"
#include "kernels/portable/wave/wave64.h"
#include "tests/portable/instructions.h"
#include "tests/portable/wave_lanes.h"

namespace attn::portable {

template <attn_dtype kElement>
Instance instance_of(ShapeId shape, bool plain) {
  return emulation::wave_lanes() == 32
             ? instance_for_wave<Wave32<emulation::Ptx, kElement>>(shape, plain)
             : instance_for_wave<Wave64<emulation::Gcn, kElement>>(shape, plain);
}

template Instance instance_of<ATTN_DTYPE_BF16>(ShapeId shape, bool plain);
template Instance instance_of<ATTN_DTYPE_F16>(ShapeId shape, bool plain);

}  // namespace attn::portable
