// The CPU backend's rows of the kernel registry.
#pragma once

#include "src/core/kernel.h"

namespace attn {

extern const Kernel kCpuDecode;
extern const Kernel kCpuPrefill;

}  // namespace attn
