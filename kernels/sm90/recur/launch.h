// The Hopper kernels of the gated delta rule. Failures throw attn::Error.
#pragma once

#include "kernels/recur/kernel.h"

namespace attn::recur {

extern const RecurKernel kSm90Kernel;
extern const RecurKernel kSm90Chunks;

namespace sm90 {

void load_tokens();
void launch_tokens(const RunParams& params, void* stream);

void load_chunks();
void launch_chunks(const RunParams& params, void* stream);

}  // namespace sm90
}  // namespace attn::recur
