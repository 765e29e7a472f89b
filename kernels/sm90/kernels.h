// Hopper's rows of the kernel registry.
#pragma once

#include "kernels/common/attention_kernel.h"

namespace attn {

extern const AttentionKernel kSm90Decode;
extern const AttentionKernel kSm90Drafts;
extern const AttentionKernel kSm90Prefill;
extern const AttentionKernel kSm90MlaDecode;
extern const AttentionKernel kSm90BlockPrefill;

void supports_hopper(const Device& device, Reasons& reasons);
void supports_hopper_types(const Problem& problem, Reasons& reasons);
void supports_plain_lists(const Problem& problem, Reasons& reasons);

}  // namespace attn
