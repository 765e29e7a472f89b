#include "kernels/portable/recur/chunks/instances.h"

#ifdef __HIPCC__
#include "kernels/portable/wave/gcn.h"
#include "kernels/portable/wave/wave64.h"
#else
#include "kernels/portable/wave/ptx.h"
#include "kernels/portable/wave/wave32.h"
#endif

attn::recur::ChunkKernels attn::recur::chunk_kernels() {
#ifdef __HIPCC__
  return chunk_kernels_for<portable::Wave64<portable::Gcn, ATTN_DTYPE_F16>>();
#else
  return chunk_kernels_for<portable::Wave32<portable::Ptx, ATTN_DTYPE_F16>>();
#endif
}
