// attn info: the devices, and the kernels that run on each.
#include <cstdio>

#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/library.h"

namespace attn::cli {
namespace {

void print_device(const attn_backend* backend) {
  const attn_device_info device = device_info(backend);
  std::printf("%s (%s), ", device.name, device.architecture);
  if (device.device_type == ATTN_DEVICE_CPU) {
    std::printf("%d threads\n", device.threads);
  } else {
    std::printf("%d multiprocessors, %d KB of shared memory for a block\n", device.multiprocessors,
                device.shared_memory_bytes / 1024);
  }
  print_profile_note(device);
  for (const attn_kernel_info& kernel : explain_kernels(backend, nullptr)) {
    if (kernel.device_type != device.device_type) continue;
    std::printf("  %-24s %-8s priority %-4d %s\n", kernel.name, phase_name(kernel.phase),
                kernel.priority,
                kernel.verdict == ATTN_VERDICT_REJECTED ? kernel.reasons : "runs here");
  }
}

}  // namespace

int run_info(int argc, char** argv) {
  if (!Options("attn info").parse(argc, argv)) return 0;
  for (const attn_device_type type : {ATTN_DEVICE_CUDA, ATTN_DEVICE_HIP, ATTN_DEVICE_CPU}) {
    auto desc = sized<attn_backend_desc>();
    desc.device_type = type;
    int32_t count = 0;
    require_ok(attn_device_count(type, &count));
    if (count == 0) {
      std::printf("%s: no device, no driver, or not in this build\n", device_type_name(type));
    }
    for (; desc.device_index < count; desc.device_index++) {
      std::printf("%s:%d: ", device_type_name(type), desc.device_index);
      try {
        print_device(create_backend(desc).get());
      } catch (const LibraryError& error) {
        std::printf("%s\n", error.what());
      }
    }
  }
  return 0;
}

}  // namespace attn::cli
