#include "src/cli/library.h"

#include <algorithm>
#include <array>

#include "src/cli/error.h"
#include "src/cli/text.h"
#include "src/verify/numbers.h"
#include "src/verify/target.h"

namespace attn::cli {
namespace {

struct DtypeName {
  attn_dtype dtype;
  const char* torch_name;
};

constexpr std::array<DtypeName, 5> kDtypes = {{
    {ATTN_DTYPE_BF16, "bfloat16"},
    {ATTN_DTYPE_F16, "float16"},
    {ATTN_DTYPE_F32, "float32"},
    {ATTN_DTYPE_E4M3, "float8_e4m3fn"},
    {ATTN_DTYPE_E4M3FNUZ, "float8_e4m3fnuz"},
}};

// Indexed by attn_device_type.
constexpr std::array<const char*, 4> kDeviceTypes = {"auto", "cpu", "cuda", "hip"};

std::vector<attn_kernel_info> explain_each(const attn_backend* backend, const auto* desc,
                                           auto count_kernels, auto explain) {
  int32_t count = 0;
  require_ok(count_kernels(&count));
  std::vector<attn_kernel_info> kernels(count, sized<attn_kernel_info>());
  for (int32_t i = 0; i < count; i++) require_ok(explain(backend, desc, i, &kernels[i]));
  return kernels;
}

}  // namespace

Backend create_backend(const attn_backend_desc& desc) {
  attn_backend* backend = nullptr;
  require_ok(attn_backend_create(&desc, &backend));
  return Backend(backend);
}

test::Target open_target(const test::TargetOptions& options) {
  try {
    return test::Target(options);
  } catch (const std::runtime_error&) {
    create_backend(options.backend);  // A target's error has no status.
    throw;
  }
}

Plan create_plan(const attn_backend* backend, const attn_plan_desc& desc) {
  attn_plan* plan = nullptr;
  require_ok(attn_plan_create(backend, &desc, &plan));
  return Plan(plan);
}

attn_device_info device_info(const attn_backend* backend) {
  auto info = sized<attn_device_info>();
  require_ok(attn_backend_info(backend, &info));
  return info;
}

attn_plan_desc describe_plan(const attn_plan* plan) {
  auto desc = sized<attn_plan_desc>();
  require_ok(attn_plan_describe(plan, &desc));
  return desc;
}

std::vector<attn_kernel_info> explain_kernels(const attn_backend* backend,
                                              const attn_plan_desc* desc) {
  return explain_each(backend, desc, attn_kernel_count, attn_kernel_explain);
}

std::vector<attn_kernel_info> explain_recur_kernels(const attn_backend* backend,
                                                    const attn_recur_desc* desc) {
  return explain_each(backend, desc, attn_recur_kernel_count, attn_recur_kernel_explain);
}

std::vector<attn_kernel_info> explain_select_kernels(const attn_backend* backend,
                                                     const attn_select_desc* desc) {
  return explain_each(backend, desc, attn_select_kernel_count, attn_select_kernel_explain);
}

void parse_device(const std::string& text, attn_backend_desc* desc) {
  const size_t colon = text.find(':');
  const std::string type = lower(text.substr(0, colon));
  const auto* found = std::ranges::find(kDeviceTypes, type);
  if (found == kDeviceTypes.end()) {
    throw InputError("unknown device \"" + type + "\"; " +
                     suggest(type, {kDeviceTypes.begin(), kDeviceTypes.end()}));
  }
  desc->device_type = static_cast<attn_device_type>(found - kDeviceTypes.begin());
  desc->device_index = colon == std::string::npos ? 0 : parse_count(text.substr(colon + 1));
}

void print_profile_note(const attn_device_info& device) {
  if (*device.profile_note != '\0') print("profile   {}\n", device.profile_note);
}

KernelFlags::KernelFlags(const attn_plan_desc& desc)
    : decode(desc.decode_kernel != nullptr ? desc.decode_kernel : ""),
      prefill(desc.prefill_kernel != nullptr ? desc.prefill_kernel : ""),
      decode_workers(desc.decode_workers),
      split_keys(desc.split_keys) {}

std::string KernelFlags::text() const {
  return trim(decode + " " + prefill) +
         std::format(", {} workers, splits of {} keys", decode_workers, split_keys);
}

void KernelFlags::apply(attn_plan_desc* desc) const {
  desc->decode_kernel = c_str_or_null(decode);
  desc->prefill_kernel = c_str_or_null(prefill);
  desc->decode_workers = decode_workers;
  desc->split_keys = split_keys;
}

const char* device_type_name(attn_device_type type) { return kDeviceTypes.at(type); }

const char* phase_name(attn_phase phase) {
  return phase == ATTN_PHASE_DECODE ? "decode" : "prefill";
}

attn_dtype parse_dtype(const std::string& name) {
  std::string word = lower(name);
  if (word.starts_with("fp")) word.erase(1, 1);  // fp16 is f16.
  std::vector<std::string> names;
  for (const DtypeName& known : kDtypes) {
    names.emplace_back(ref_dtype_name(known.dtype));
    if (word == names.back() || word == known.torch_name) return known.dtype;
  }
  throw InputError("unknown type \"" + name + "\"; choose from " + join(names));
}

bool is_fp8(attn_dtype dtype) { return ref_dtype_bytes(dtype) == 1; }

}  // namespace attn::cli
