// What libattn_hip.so offers libattn.so. Different compilers build the two, so only plain data
// crosses between them: no exception, string or allocation.
#pragma once

#include <array>

#include "kernels/cache/cache.h"
#include "kernels/merge/merge.h"
#include "kernels/portable/shapes.h"

namespace attn::hip {

// NULL for success, or a message that lasts until the thread's next call.
using Failure = const char*;

struct DeviceFacts {
  std::array<char, 256> name;
  std::array<char, 256> target;  // Such as "gfx942:sramecc+:xnack-".
  int32_t multiprocessors;
  int32_t shared_memory_bytes;
};

// Calls act on the current device.
struct Module {
  const char* architectures;  // Such as "gfx90a,gfx942".

  Failure (*count)(int32_t& devices);
  Failure (*describe)(int32_t index, DeviceFacts& facts);
  Failure (*switch_device)(int32_t index, int32_t& previous);

  Failure (*load_common_kernels)();
  Failure (*load_attention)(const Problem& problem, const portable::Launch& launch);

  Failure (*schedule)(const ScheduleParams& params, void* stream);
  Failure (*attention)(const RunParams& params, const portable::Launch& launch, void* stream);
  Failure (*finish)(const RunParams& params, void* stream);
  Failure (*write)(const WriteParams& params, void* stream);
  Failure (*gather)(const GatherParams& params, void* stream);
  Failure (*copy)(const CopyParams& params, void* stream);
  Failure (*merge)(const MergeParams& params, void* stream);

  // Copies nothing from a stream that is `capturing` a graph, since waiting would ruin that.
  Failure (*download)(void* to, const void* from, uint64_t bytes, void* stream, bool& capturing);
};

// Tells apart releases, and most changes to the shared structs in between.
constexpr uint64_t interface_id() {
  uint64_t id = ATTN_VERSION;
  for (const size_t size : {sizeof(Module), sizeof(ScheduleParams), sizeof(RunParams), sizeof(Item),
                            sizeof(WriteParams), sizeof(GatherParams), sizeof(CopyParams),
                            sizeof(MergeParams), sizeof(portable::Launch)}) {
    id = id * 8191 + size;
  }
  return id;
}

}  // namespace attn::hip

// The module's one export. NULL unless `interface_id` is its own.
extern "C" ATTN_API const attn::hip::Module* attn_hip_module(uint64_t interface_id);
