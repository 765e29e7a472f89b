// What the stress tests share. They run at full size on a GPU, and briefly on the CPU.
#pragma once

#include <cstdlib>

#include "tests/contract/test.h"

namespace attn::test {

// The environment may ask for another number.
inline int setting(const char* variable, int fallback) {
  const char* given = std::getenv(variable);
  return given != nullptr ? static_cast<int>(std::strtol(given, nullptr, 10)) : fallback;
}

// For a thread of its own on the target's device.
inline TargetOptions concurrent_options(const Target& target) {
  TargetOptions options{.sanitized = target.sanitized(), .concurrent = true};
  options.backend.device_type = target.info().device_type;
  options.backend.device_index = target.info().device_index;
  options.backend.threads = 2;
  return options;
}

}  // namespace attn::test
