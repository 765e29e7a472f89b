#include "src/api/structs.h"

#include <algorithm>
#include <cstring>

namespace attn {
namespace {

constexpr size_t kHead = sizeof(uint32_t);

// No struct will grow past this, so a larger size is a field that was never set.
constexpr size_t kLargestStruct = 4096;

size_t given_size(const char* name, const void* given, size_t our_size) {
  require(given != nullptr, name, " is NULL");
  uint32_t size = 0;
  std::memcpy(&size, given, kHead);
  require(size > kHead && size <= kLargestStruct && size % kHead == 0, name, "->struct_size is ",
          size, ", but must be the sizeof the struct, which in this version is ", our_size);
  return size;
}

}  // namespace

void read_struct(const char* name, const void* given, void* ours, size_t our_size) {
  const size_t size = given_size(name, given, our_size);
  const size_t shared = std::min(size, our_size);
  const char* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](char byte) { return byte != 0; })) {
    fail(ATTN_ERROR_UNSUPPORTED, name, "->struct_size is ", size, " and it sets fields past the ",
         our_size, " bytes that this version knows: zero them, or update libattn");
  }
  std::memcpy(ours, given, shared);
  std::memset(static_cast<char*>(ours) + shared, 0, our_size - shared);
}

void fill_struct(const char* name, void* given, const void* ours, size_t our_size) {
  const size_t size = given_size(name, given, our_size);
  const size_t shared = std::min(size, our_size);
  char* bytes = static_cast<char*>(given);
  std::memcpy(bytes + kHead, static_cast<const char*>(ours) + kHead, shared - kHead);
  std::memset(bytes + shared, 0, size - shared);
}

}  // namespace attn
