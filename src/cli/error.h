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

inline void require_ok(attn_status status) {
  if (status != ATTN_OK) throw LibraryError(status);
}

}  // namespace attn::cli
