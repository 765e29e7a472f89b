// The chunked delta rule's own source, over emulated instructions.
#include "kernels/portable/recur/chunks/instances.h"
#include "kernels/portable/wave/wave32.h"
#include "kernels/portable/wave/wave64.h"
#include "tests/portable/instructions.h"
#include "tests/portable/wave_lanes.h"

attn::recur::ChunkKernels attn::recur::chunk_kernels() {
  return emulation::wave_lanes() == 32
             ? chunk_kernels_for<portable::Wave32<emulation::Ptx, ATTN_DTYPE_F16>>()
             : chunk_kernels_for<portable::Wave64<emulation::Gcn, ATTN_DTYPE_F16>>();
}
