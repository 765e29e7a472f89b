#include "src/ops/attention/registry.h"

#include "kernels/cpu/kernels.h"
#include "kernels/portable/kernels.h"
#include "kernels/sm90/kernels.h"

#include <array>

namespace attn {

std::span<const AttentionKernel* const> attention_kernels() {
  static constexpr std::array kKernels = {
      &kSm90Decode,       &kSm90Prefill,    &kSm90MlaDecode,   &kSm90Drafts,
      &kSm90BlockPrefill, &kPortableDecode, &kPortablePrefill, &kMfmaDecode,
      &kMfmaPrefill,      &kCpuDecode,      &kCpuPrefill,
  };
  return kKernels;
}

}  // namespace attn
