// Gives a profile to a backend, and makes the plans that its entries are for.
#include "src/formats/profile.h"
#include "tests/fuzz/fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attn;
  const std::string path = fuzz::as_file(data, size);
  // An architecture matches a device of any name, such as that of the stored profile.
  const attn_backend_desc desc{
      .struct_size = sizeof desc, .threads = 1, .architecture = "cpu", .profile = path.c_str()};
  attn_backend* backend = nullptr;
  if (!fuzz::succeeded(attn_backend_create(&desc, &backend))) return 0;
  attn_device_info info{.struct_size = sizeof info};
  fuzz::succeeded(attn_backend_info(backend, &info));
  if (info.profile_entries > 0) {
    const formats::ProfileT profile = formats::read_profile(path);
    for (const auto& section : profile.sections) {
      for (const auto& entry : section->entries) {
        attn_plan_desc plan = formats::desc_of(*entry->plan);
        plan.max_kv_len = 1000;
        fuzz::explain_all(backend, plan);
      }
    }
  }
  attn_backend_destroy(backend);
  return 0;
}
