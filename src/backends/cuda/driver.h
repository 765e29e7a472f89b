// Driver functions, found at run time so that the library loads where there is no driver.
#pragma once

#include "src/backends/cuda/runtime.h"
#include "src/core/error.h"

namespace attn::cuda {

template <class Function>
Function* find_in_driver(const char* name) {
  constexpr unsigned kOldestDriver = 12000;  // Selects the version of each function's signature.
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kOldestDriver, cudaEnableDefault), name);
  if (address == nullptr) fail(ATTN_ERROR_DEVICE, "the CUDA driver lacks ", name, ": update it");
  return reinterpret_cast<Function*>(address);
}

void check(CUresult result, const char* what);

}  // namespace attn::cuda
