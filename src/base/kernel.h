// A device, and what selection knows of a kernel of any operation.
#pragma once

#include "attn/attn.h"

#include <string>
#include <vector>

namespace attn {

struct Device {
  attn_device_type type = ATTN_DEVICE_CPU;
  int32_t index = 0;
  int32_t arch = 0;  // 90 for sm_90, 0x942 for gfx942.
  int32_t multiprocessors = 0;
  int32_t shared_memory_bytes = 0;   // For one block.
  int32_t gigabytes_per_second = 0;  // Of its memory, nominally. 0: unknown.
  std::string name;
  std::string architecture;
};

// Why a kernel cannot serve. Each names the value at fault and what would work.
using Reasons = std::vector<std::string>;

// An operation extends it with what it asks of its kernels, as AttentionKernel does. Every build
// holds every row, so any build can explain any architecture.
struct Kernel {
  const char* name;
  attn_phase phase;  // Its role. A plan has at most one kernel for each.
  attn_device_type device_type;
  int32_t priority;
  void (*supports_device)(const Device& device, Reasons& reasons);
};

}  // namespace attn
