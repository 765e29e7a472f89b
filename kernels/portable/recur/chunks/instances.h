// The chunked kernels for one kind of wave, whose products are in fp16.
#pragma once

#include "kernels/portable/recur/chunks/advance.h"
#include "kernels/portable/recur/chunks/prepare.h"

namespace attn::recur {

template <class Wave>
ChunkKernels chunk_kernels_for() {
  return {prepare_chunks_kernel<Wave>, advance_chunks_kernel<Wave>, Wave::kLanes};
}

}  // namespace attn::recur
