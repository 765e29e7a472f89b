// The public C API as the commands use it: owning handles, and names for enums.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "attn/attn.h"

namespace attn::test {
class Target;
struct TargetOptions;
}  // namespace attn::test

namespace attn::cli {

struct Destroy {
  void operator()(attn_backend* backend) const { attn_backend_destroy(backend); }
  void operator()(attn_cache* cache) const { attn_cache_destroy(cache); }
  void operator()(attn_plan* plan) const { attn_plan_destroy(plan); }
};
using Backend = std::unique_ptr<attn_backend, Destroy>;
using Cache = std::unique_ptr<attn_cache, Destroy>;
using Plan = std::unique_ptr<attn_plan, Destroy>;

// A zeroed API struct with its size set.
template <typename Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

inline const char* c_str_or_null(const std::string& text) {
  return text.empty() ? nullptr : text.c_str();
}

Backend create_backend(const attn_backend_desc& desc);
// Throws as create_backend does, where the library refuses the backend.
test::Target open_target(const test::TargetOptions& options);
Plan create_plan(const attn_backend* backend, const attn_plan_desc& desc);
attn_device_info device_info(const attn_backend* backend);
attn_plan_desc describe_plan(const attn_plan* plan);

// What the library makes of each kernel for `desc`, which may be null.
std::vector<attn_kernel_info> explain_kernels(const attn_backend* backend,
                                              const attn_plan_desc* desc);
std::vector<attn_kernel_info> explain_recur_kernels(const attn_backend* backend,
                                                    const attn_recur_desc* desc);
std::vector<attn_kernel_info> explain_select_kernels(const attn_backend* backend,
                                                     const attn_select_desc* desc);

// Reads a name such as cuda:1.
void parse_device(const std::string& text, attn_backend_desc* desc);

// Says whether the backend's tuning profile is applied, if it has one.
void print_profile_note(const attn_device_info& device);

// A plan's kernels and split settings.
struct KernelFlags {
  std::string decode;
  std::string prefill;
  int32_t decode_workers = 0;
  int32_t split_keys = 0;

  KernelFlags() = default;
  explicit KernelFlags(const attn_plan_desc& desc);
  bool operator==(const KernelFlags&) const = default;

  [[nodiscard]] bool empty() const { return *this == KernelFlags(); }
  [[nodiscard]] std::string text() const;

  // `desc` then points into this object.
  void apply(attn_plan_desc* desc) const;
};

const char* device_type_name(attn_device_type type);
const char* phase_name(attn_phase phase);

attn_dtype parse_dtype(const std::string& name);
bool is_fp8(attn_dtype dtype);

}  // namespace attn::cli
