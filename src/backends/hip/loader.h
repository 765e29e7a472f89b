// Loads libattn_hip.so at the first need, so that libattn.so itself depends on no part of ROCm.
#pragma once

#include <string>

#include "src/backends/hip/module.h"
#include "src/core/error.h"

namespace attn::hip {

struct LoadedModule {
  const Module* module = nullptr;
  std::string why_not;
};

// The module is never unloaded.
const LoadedModule& loaded_module();

bool has_code_for(const std::string& architecture);

// Calls a function of the module, which must have loaded, and throws if it fails.
template <auto kFunction, class... Args>
void call(Args&&... args) {
  const Failure failure = (loaded_module().module->*kFunction)(args...);
  if (failure != nullptr) fail(ATTN_ERROR_DEVICE, failure);
}

inline void load_attention(const Problem& problem, const portable::Launch& launch) {
  call<&Module::load_attention>(problem, launch);
}

inline void launch_attention(const RunParams& params, const portable::Launch& launch,
                             void* stream) {
  call<&Module::attention>(params, launch, stream);
}

}  // namespace attn::hip
