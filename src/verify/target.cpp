#include "src/verify/target.h"

#include "src/verify/normal_pool.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace attn::test {
namespace {

constexpr uint8_t kGuard = 0xFF;  // NaN as a value, and -1 as an index.
constexpr unsigned kGpuSeconds = 5;
constexpr unsigned kSlowSeconds = 300;

struct Watchdog {
  explicit Watchdog(unsigned seconds) : armed(seconds > 0) {
    if (armed) alarm(seconds);
  }
  ~Watchdog() {
    if (armed) alarm(0);
  }
  bool armed;
};

}  // namespace

Target::Target(const TargetOptions& options)
    : options_(options), guard_bytes_(options.sanitized ? 0 : 1024) {
  // Cases come and go quickly: memory that went back to the system would fault in again each time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  require(attn_backend_info(backend(), &info_));
  device_ = device_open(info_.device_type, info_.device_index);
  throw_if_lost();
}

Target::~Target() {
  for (const auto& entry : backends_) attn_backend_destroy(entry.second);
  for (const auto& entry : allocations_) device_free(device_, entry.first - guard_bytes_);
  for (const auto& entry : spare_) device_free(device_, entry.second);
  device_close(device_);
}

attn_backend* Target::backend(int32_t multiprocessors) {
  if (is_gpu() && multiprocessors >= info_.multiprocessors) multiprocessors = 0;
  attn_backend*& backend = backends_[multiprocessors];
  if (backend == nullptr) {
    attn_backend_desc desc = options_.backend;
    desc.multiprocessors = multiprocessors;
    require(attn_backend_create(&desc, &backend));
  }
  return backend;
}

attn_dtype Target::fp8() const {
  return std::string(info_.architecture) == "gfx942" ? ATTN_DTYPE_E4M3FNUZ : ATTN_DTYPE_E4M3;
}

void Target::finish(const std::function<void()>& work) {
  const unsigned seconds = is_gpu() && !sanitized() && !emulated() ? kGpuSeconds : kSlowSeconds;
  const Watchdog watchdog(concurrent() || !options_.watchdog ? 0 : seconds);
  work();
  device_synchronize(device_);
  throw_if_lost();
}

void Target::upload(void* to, const void* from, uint64_t bytes) {
  finish([&] { device_upload(device_, to, from, bytes); });
}

void Target::download(void* to, const void* from, uint64_t bytes) {
  finish([&] { device_download(device_, to, from, bytes); });
}

void Target::draw(char* to, const uint8_t* pool, int width, uint64_t seed, uint64_t count) {
  if (is_cuda() && options_.cuda_draw != nullptr) {
    const uint64_t pool_bytes = uint64_t{kPoolSize} * width;
    char* device_pool = allocate("pool", pool_bytes, kGuard);
    upload(device_pool, pool, pool_bytes);
    finish([&] { options_.cuda_draw(to, device_pool, width, seed, count, stream()); });
    release(device_pool);
    return;
  }
  constexpr uint64_t kChunk = 1 << 20;
  std::vector<uint8_t> chunk(std::min(count, kChunk) * width);
  for (uint64_t first = 0; first < count; first += kChunk) {
    const uint64_t length = std::min(kChunk, count - first);
    draw_values(pool, width, seed, first, length, chunk.data());
    upload(to + first * width, chunk.data(), length * width);
  }
}

char* Target::obtain(uint64_t bytes) {
  if (pools_memory()) {
    bytes = std::bit_ceil(bytes);
    if (const auto spare = spare_.extract(bytes)) return spare.mapped();
  }
  auto* base = static_cast<char*>(device_alloc(device_, bytes));
  if (base != nullptr) return base;
  throw std::runtime_error(std::format("it needs {:.1f} GB more; {}",
                                       static_cast<double>(bytes) / 1e9, device_error(device_)));
}

char* Target::allocate(const char* name, uint64_t bytes, int fill) {
  char* base = obtain(bytes + 2 * guard_bytes_);
  char* memory = base + guard_bytes_;
  device_fill(device_, base, kGuard, bytes + 2 * guard_bytes_);
  if (fill != kGuard) device_fill(device_, memory, fill, bytes);
  allocations_[memory] = {name, bytes};
  return memory;
}

void Target::release(char* memory) {
  const Allocation allocation = allocations_.extract(memory).mapped();
  if (pools_memory()) {  // Its guards were inspected when its case was verified.
    spare_.emplace(std::bit_ceil(allocation.bytes + 2 * guard_bytes_), memory - guard_bytes_);
    return;
  }
  inspect_guards(memory, allocation);
  device_free(device_, memory - guard_bytes_);
}

std::string Target::take_damage() {
  for (const auto& [memory, allocation] : allocations_) inspect_guards(memory, allocation);
  return std::exchange(damage_, "");
}

void Target::throw_if_lost() const {
  if (lost()) throw std::runtime_error(device_error(device_));
}

void Target::inspect_guards(char* memory, const Allocation& allocation) {
  std::vector<uint8_t> seen(guard_bytes_);
  for (char* guard : {memory - guard_bytes_, memory + allocation.bytes}) {
    if (device_download(device_, seen.data(), guard, guard_bytes_) != 0) return;
    const uint64_t changed = guard_bytes_ - std::count(seen.begin(), seen.end(), kGuard);
    if (changed == 0) continue;
    damage_ += std::format("  {} bytes {} {} were overwritten\n", changed,
                           guard < memory ? "before" : "after", allocation.name);
    device_fill(device_, guard, kGuard, guard_bytes_);
  }
}

Graph::Graph(Target& target, Step step)
    : target_(target),
      step_(std::move(step)),
      graph_(device_capture(
          target.device(),
          [](void* context, void* stream) { return (*static_cast<Step*>(context))(stream); },
          &step_)) {
  target.finish();
}

void Graph::replay(int times) {
  target_.finish([&] {
    for (int i = 0; i < times; ++i) launch();
  });
}

}  // namespace attn::test
