#include "src/formats/profile.h"

#include "src/base/plan_fields.h"

#include <algorithm>
#include <bit>

namespace attn::formats {
namespace {

// Tables may be shared, so a small file could otherwise unpack to a huge one.
constexpr size_t kMaxEntries = 1 << 16;

int32_t rounded_up(int32_t capacity) {
  return static_cast<int32_t>(std::bit_ceil<uint32_t>(std::clamp(capacity, 1, 1 << 30)));
}

}  // namespace

attn_plan_desc tuning_key(const attn_plan_desc& plan) {
  attn_plan_desc key{.struct_size = sizeof key};
  for (const PlanField& field : kPlanFields) {
    const int32_t value = field.get(plan);
    if (field.tuning == PlanField::kExact) field.set(key, value);
    if (field.tuning == PlanField::kRoundedUp) field.set(key, rounded_up(value));
    if (field.tuning == PlanField::kWhetherSet && value > 0) {
      field.kind == PlanField::kFactor ? field.set(key, 1.0F) : field.set(key, 1);
    }
  }
  // These sizes imply it on a GPU, and the entries of 0.1.0 have only the sizes.
  if (has_latent_sizes(plan)) key.v_in_k = 1;
  return key;
}

bool same_key(const attn_plan_desc& a, const attn_plan_desc& b) {
  return std::ranges::all_of(kPlanFields,
                             [&](const PlanField& field) { return field.get(a) == field.get(b); });
}

bool same_origin(const OriginT& a, const OriginT& b) {
  return a.device == b.device && a.architecture == b.architecture &&
         a.multiprocessors == b.multiprocessors && a.shared_memory_bytes == b.shared_memory_bytes &&
         a.library_version == b.library_version;
}

ProfileT parse_profile(Bytes flatbuffer, const std::string& path) {
  const Checker checker(path);
  const auto& root = checker.root<Profile>(kProfileFile, flatbuffer);
  size_t entries = 0;
  for (size_t s = 0; s < flatbuffers::VectorLength(root.sections()); ++s) {
    const Section& section = *root.sections()->Get(s);
    checker.check(*section.origin());
    const size_t count = flatbuffers::VectorLength(section.entries());
    entries += count + 1;
    checker.require(entries <= kMaxEntries, "it has more than ", kMaxEntries, " entries");
    for (size_t e = 0; e < count; ++e) checker.check(*section.entries()->Get(e)->choice());
  }
  ProfileT profile;
  root.UnPackTo(&profile);
  return profile;
}

ProfileT read_profile(const std::string& path) {
  return parse_profile(read_file(kProfileFile, path), path);
}

void write_profile(const ProfileT& profile, const std::string& path) {
  flatbuffers::FlatBufferBuilder builder;
  FinishSizePrefixedProfileBuffer(builder, Profile::Pack(builder, &profile));
  write_file(kProfileFile, path, {builder.GetBufferPointer(), builder.GetSize()});
}

}  // namespace attn::formats
