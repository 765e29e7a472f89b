#include "src/cli/replay/operations.h"

#include <sstream>

#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {

test::ReplayDevice replay_device(test::Target& target) {
  const auto place = [&target](const void* data, uint64_t bytes) {
    void* memory = target.allocate("a buffer", bytes, 0xFF);
    if (data != nullptr) target.upload(memory, data, bytes);
    return memory;
  };
  return {target.backend(), target.stream(), place,
          std::bind_front(&test::Target::download, &target), require_ok};
}

void require_memory(const std::vector<formats::ShapedTensor>& tensors) {
  uint64_t bytes = 0;
  for (const formats::ShapedTensor& shaped : tensors) bytes += shaped.bytes();
  test::require_host_memory(static_cast<double>(bytes));
}

double affordable_products(bool all) {
  constexpr double kProductsPerThread = 3e9;  // A few seconds.
  return all ? INFINITY : kProductsPerThread * test::host_threads();
}

void report_device(const test::Target& target, const std::string& kernels) {
  const attn_device_info& device = target.info();
  print("replayed  on {} ({}), by {}\n", device.name, device.architecture, kernels);
  print_profile_note(device);
}

bool report_status(const char* label, uint64_t record) {
  if (attn_fault_decode(record, nullptr) == ATTN_OK) return true;
  const std::string message = attn_last_error();
  print("{:10}FAULT:{}\n", label, message.substr(message.find(':') + 1));
  return false;
}

void report_compared(int64_t compared, int64_t all, const char* things) {
  print("compared  {} of {} {} with float64{}\n", compared, all, things,
        compared < all ? "; --all takes the rest" : "");
}

bool report_problems(const char* label, const std::string& measure, const std::string& problems) {
  print("{:10}{}{}\n", label, problems.empty() ? "right" : "WRONG", measure);
  std::istringstream lines(problems);
  for (std::string line; std::getline(lines, line);) print("            {}\n", trim(line));
  return problems.empty();
}

void report_bits(bool same) { print("bits      {}\n", same ? "the same" : "differ"); }

void report_time(test::Target& target, const char* function, const Call& call) {
  print("time      {:.1f} us for one {}\n", time_calls(target, call, 1).us, function);
}

}  // namespace attn::cli
