// How the attn command fails: exceptions that main() turns into a message and an exit status.
#pragma once

#include <stdexcept>

#include "attn/attn.h"

namespace attn::cli {

constexpr int kExitFailure = 1;
constexpr int kExitBadInput = 2;

// A flag or a file that the user can fix.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct LibraryError : std::runtime_error {
  explicit LibraryError(attn_status status)
      : std::runtime_error(attn_last_error()), status(status) {}
  attn_status status;
};

// Whether the cause is a flag or a file, and not the device or the build.
inline bool is_bad_input(const std::exception& error) {
  if (const auto* library = dynamic_cast<const LibraryError*>(&error)) {
    return library->status == ATTN_ERROR_INVALID || library->status == ATTN_ERROR_FILE;
  }
  return dynamic_cast<const InputError*>(&error) != nullptr;
}

inline void require_ok(attn_status status) {
  if (status != ATTN_OK) throw LibraryError(status);
}

}  // namespace attn::cli
