// Keeps exceptions inside the library.
#pragma once

#include "attn/attn.h"

namespace attn {

// Inside a catch block: makes the exception the thread's last error, and returns its status.
attn_status record_exception(const char* function) noexcept;

template <class Body>
attn_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return ATTN_OK;
  } catch (...) {
    return record_exception(function);
  }
}

}  // namespace attn
