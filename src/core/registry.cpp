#include "src/core/registry.h"

#include "kernels/cpu/kernels.h"

#include <array>

namespace attn {

std::span<const Kernel* const> all_kernels() {
  static constexpr std::array kKernels = {
      &kCpuDecode,
      &kCpuPrefill,
  };
  return kKernels;
}

}  // namespace attn
