// The host code of libattn_hip.so.
#include "src/base/hip/module.h"

#include <cstdio>
#include <utility>

#include "kernels/cache/cache.h"
#include "kernels/merge/merge.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/recur/launch.h"
#include "kernels/portable/select/launch.h"
#include "kernels/schedule/schedule.h"
#include "src/base/hip/runtime.h"

namespace attn::hip {
namespace {

template <size_t kSize>
const char* copy_text(std::array<char, kSize>& to, const char* from) {
  std::snprintf(to.data(), to.size(), "%s", from);
  return to.data();
}

template <auto kFunction, class... Args>
Failure guarded(Args... args) {
  thread_local std::array<char, 512> message;
  try {
    kFunction(args...);
    return nullptr;
  } catch (const std::exception& error) {
    return copy_text(message, error.what());
  }
}

void count(int32_t& devices) { check(hipGetDeviceCount(&devices), "counting HIP devices"); }

void describe(int32_t index, DeviceFacts& facts) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, index), "querying the device");
  copy_text(facts.name, properties.name);
  copy_text(facts.target, properties.gcnArchName);
  facts.multiprocessors = properties.multiProcessorCount;
  facts.shared_memory_bytes = static_cast<int32_t>(properties.sharedMemPerBlock);
}

void switch_device(int32_t index, int32_t& previous) {
  check(hipGetDevice(&previous), "finding the current device");
  if (index != previous) check(hipSetDevice(index), "switching devices");
}

void download(void* to, const void* from, uint64_t bytes, void* stream, bool& capturing) {
  auto* queue = static_cast<hipStream_t>(stream);
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  check(hipStreamIsCapturing(queue, &status), "copying to the host");
  capturing = status != hipStreamCaptureStatusNone;
  if (capturing) return;
  check(hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, queue), "copying to the host");
  check(hipStreamSynchronize(queue), "copying to the host");
}

template <auto kFunction, class... Args, size_t... kIndex>
Failure call_with([[maybe_unused]] const void* const* args, std::index_sequence<kIndex...>) {
  return guarded<kFunction, Args...>(
      *static_cast<const std::remove_cvref_t<Args>*>(args[kIndex])...);
}

template <auto kFunction, class... Args>
constexpr Export export_of(const char* name, void (* /*function*/)(Args...)) {
  return {name, sizes_of<Args...>(), [](const void* const* args) {
            return call_with<kFunction, Args...>(args, std::index_sequence_for<Args...>());
          }};
}

#define ATTN_EXPORT(f) export_of<f>(#f, f)

}  // namespace
}  // namespace attn::hip

const attn::hip::Module* attn_hip_module(uint64_t interface_id) {
  using namespace attn;
  using namespace attn::hip;
  // Every ATTN_GPU_FUNCTION of the library, spelled as it is there.
  static constexpr std::array kExports = {
      ATTN_EXPORT(load_schedule_kernels),
      ATTN_EXPORT(launch_schedule),
      ATTN_EXPORT(portable::load_attention),
      ATTN_EXPORT(portable::launch_attention),
      ATTN_EXPORT(load_finish_kernel),
      ATTN_EXPORT(launch_finish),
      ATTN_EXPORT(load_cache_kernels),
      ATTN_EXPORT(launch_write),
      ATTN_EXPORT(launch_gather),
      ATTN_EXPORT(launch_copy),
      ATTN_EXPORT(load_merge_kernels),
      ATTN_EXPORT(launch_merge),
      ATTN_EXPORT(recur::load_schedule),
      ATTN_EXPORT(recur::launch_schedule),
      ATTN_EXPORT(recur::load_portable),
      ATTN_EXPORT(recur::launch_portable),
      ATTN_EXPORT(recur::load_chunks),
      ATTN_EXPORT(recur::launch_chunks),
      ATTN_EXPORT(select::load_schedule),
      ATTN_EXPORT(select::launch_schedule),
      ATTN_EXPORT(select::load_score),
      ATTN_EXPORT(select::launch_score),
      ATTN_EXPORT(select::load_keep_best),
      ATTN_EXPORT(select::launch_keep_best),
      Export{},
  };
  static constexpr Module kModule{.architectures = ATTN_HIP_BUILT,
                                  .exports = kExports.data(),
                                  .count = guarded<count>,
                                  .describe = guarded<describe>,
                                  .switch_device = guarded<switch_device>,
                                  .download = guarded<download>};
  return interface_id == kInterface ? &kModule : nullptr;
}
