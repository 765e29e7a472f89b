// What the fuzzers share.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "src/formats/common.h"

namespace attn::fuzz {

// Any input may be refused, but none may reach a bug.
inline bool succeeded(attn_status status) {
  if (status == ATTN_ERROR_INTERNAL || status == ATTN_ERROR_DEVICE) {
    std::fprintf(stderr, "%s\n", attn_last_error());
    std::abort();
  }
  return status == ATTN_OK;
}

inline attn_backend* cpu() {
  static attn_backend* const backend = [] {
    const attn_backend_desc desc{.struct_size = sizeof desc,
                                 .device_type = ATTN_DEVICE_CPU,
                                 .threads = 1,
                                 .multiprocessors = 5,
                                 .profile = ""};
    attn_backend* made = nullptr;
    if (attn_backend_create(&desc, &made) != ATTN_OK) std::abort();
    return made;
  }();
  return backend;
}

// Null if the library refuses it.
inline std::shared_ptr<attn_plan> make_plan(const attn_backend* backend,
                                            const attn_plan_desc& desc) {
  attn_plan* plan = nullptr;
  succeeded(attn_plan_create(backend, &desc, &plan));
  return {plan, attn_plan_destroy};
}

inline std::shared_ptr<attn_cache> make_cache(const attn_cache_desc& desc) {
  attn_cache* cache = nullptr;
  succeeded(attn_cache_create(cpu(), &desc, &cache));
  return {cache, attn_cache_destroy};
}

inline void explain_all(const attn_backend* backend, const attn_plan_desc& desc) {
  attn_kernel_info info{.struct_size = sizeof info};
  int32_t count = 0;
  succeeded(attn_kernel_count(&count));
  // Each call judges every kernel.
  succeeded(attn_kernel_explain(backend, &desc, count - 1, &info));
}

// Puts the input in a file in memory, and returns its path. A fuzzer would rarely get a checksum or
// a size right, so these are mended unless the input's length is odd.
inline std::string as_file(const uint8_t* data, size_t size) {
  static const int file = memfd_create("input", 0);
  std::vector<uint8_t> bytes(data, data + size);
  if (size >= 2 * sizeof(uint32_t) && size % 2 == 0) {
    const auto prefix = static_cast<uint32_t>(size - 2 * sizeof(uint32_t));
    std::memcpy(bytes.data(), &prefix, sizeof prefix);
    const uint32_t checksum = formats::crc32({bytes.data(), size - sizeof checksum});
    std::memcpy(&bytes[size - sizeof checksum], &checksum, sizeof checksum);
  }
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), size, 0) < 0) std::abort();
  return text("/proc/self/fd/", file);
}

// Buffers of exactly their size, so that a sanitizer sees any step outside.
class Memory {
 public:
  struct TooLarge {};

  void* place(const void* data, uint64_t bytes) {
    if (bytes > (1 << 20)) throw TooLarge{};
    void* buffer = buffers_.emplace_back(std::malloc(bytes), std::free).get();
    if (data == nullptr) return std::memset(buffer, 0xFF, bytes);
    return std::memcpy(buffer, data, bytes);
  }

 private:
  std::vector<std::unique_ptr<void, void (*)(void*)>> buffers_;
};

}  // namespace attn::fuzz
