// attn info: the devices, and the kernels that run on each.

#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/library.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

void print_device(const attn_backend* backend) {
  const attn_device_info device = device_info(backend);
  print("{} ({}), ", device.name, device.architecture);
  if (device.device_type == ATTN_DEVICE_CPU) {
    print("{} threads\n", device.threads);
  } else {
    print("{} multiprocessors, {} KB of shared memory for a block\n", device.multiprocessors,
          device.shared_memory_bytes / 1024);
  }
  print_profile_note(device);
  for (const auto& kernels :
       {explain_kernels(backend, nullptr), explain_recur_kernels(backend, nullptr),
        explain_select_kernels(backend, nullptr)}) {
    for (const attn_kernel_info& kernel : kernels) {
      if (kernel.device_type != device.device_type) continue;
      print("  {:24} {:8} priority {:<4} {}\n", kernel.name, phase_name(kernel.phase),
            kernel.priority,
            kernel.verdict == ATTN_VERDICT_REJECTED ? kernel.reasons : "runs here");
    }
  }
}

}  // namespace

int run_info() {
  for (const attn_device_type type : {ATTN_DEVICE_CUDA, ATTN_DEVICE_HIP, ATTN_DEVICE_CPU}) {
    auto desc = sized<attn_backend_desc>();
    desc.device_type = type;
    int32_t count = 0;
    require_ok(attn_device_count(type, &count));
    if (count == 0) {
      print("{}: no device, no driver, or not in this build\n", device_type_name(type));
    }
    for (; desc.device_index < count; desc.device_index++) {
      print("{}:{}: ", device_type_name(type), desc.device_index);
      try {
        print_device(create_backend(desc).get());
      } catch (const LibraryError& error) {
        print("{}\n", error.what());
      }
    }
  }
  return 0;
}

}  // namespace attn::cli
