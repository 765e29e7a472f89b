// Writes the status record that attn.h describes.
#pragma once

#include "attn/attn.h"
#include "kernels/common/hd.h"

#include <atomic>

namespace attn {

ATTN_HD void report_fault(uint64_t* record, attn_fault_kind kind, int32_t index) {
  if (record == nullptr) return;
  // The lowest index makes the largest word.
  const uint64_t word =
      static_cast<uint64_t>(INT32_MAX - index) << 32 | static_cast<uint32_t>(kind);
#if ATTN_ON_DEVICE
  atomicMax(reinterpret_cast<unsigned long long*>(record), word);
#else
  const std::atomic_ref<uint64_t> shared(*record);
  uint64_t seen = shared.load();
  while (seen < word && !shared.compare_exchange_weak(seen, word)) {
  }
#endif
}

}  // namespace attn
