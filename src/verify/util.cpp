#include "src/verify/util.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace attn::test {
namespace {

thread_local bool single_threaded = false;

}  // namespace

// The kernel would grant this much, and kill some process once it was touched.
void require_host_memory(double bytes) {
  if (bytes <= static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) / 2) return;
  throw TooLarge(std::format("it needs {:.1f} GB, over half of all memory", bytes / 1e9));
}

void require(attn_status status) {
  if (status == ATTN_OK) return;
  throw std::runtime_error(std::format("{}: {}", attn_status_name(status), attn_last_error()));
}

SingleThreaded::SingleThreaded() { single_threaded = true; }

SingleThreaded::~SingleThreaded() { single_threaded = false; }

int host_threads() {
  if (single_threaded) return 1;
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::min(CPU_COUNT(&allowed), 16)
                                                             : 1;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) body(i);
  };
  std::vector<std::thread> others(std::clamp<int64_t>(count, 1, host_threads()) - 1);
  for (std::thread& thread : others) thread = std::thread(work);
  work();
  for (std::thread& thread : others) thread.join();
}

std::vector<int32_t> Random::permutation(int32_t count) {
  std::vector<int32_t> values(count);
  for (int32_t i = 0; i < count; ++i) {
    values[i] = i;
    std::swap(values[i], values[between(0, i)]);
  }
  return values;
}

}  // namespace attn::test
