// Converts between the public structs and the tables of common.fbs, and checks what files say.
#pragma once

#include <common_generated.h>

#include "attn/attn.h"
#include "src/base/error.h"
#include "src/formats/file.h"

namespace attn::formats {

// It rises only for a change that older readers would misread. Format 2 has more fields in a plan.
constexpr uint32_t kFormatVersion = 2;

std::unique_ptr<OriginT> origin_of(const attn_device_info& device);
std::unique_ptr<PlanT> plan_of(const attn_plan_desc& desc);
std::unique_ptr<ChoiceT> choice_of(const attn_plan_desc& desc);

// With the default kernels and split settings.
attn_plan_desc desc_of(const PlanT& plan);
// `desc` then points into `choice`.
void apply(const ChoiceT& choice, attn_plan_desc& desc);

// Such as "0.1.0".
std::string version_text(int32_t version);
// Such as "NVIDIA H200 (sm_90, 132 multiprocessors) with libattn 0.1.0".
std::string describe(const OriginT& origin);

// Refuses a file for what it holds.
class Checker {
 public:
  explicit Checker(std::string path) : path_(std::move(path)) {}

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail(ATTN_ERROR_FILE, path_, " is corrupt: ", text(parts...));
  }

  // The root, once the whole buffer is safe to read. A later format is ATTN_ERROR_UNSUPPORTED.
  template <class Root>
  const Root& root(const FileKind& kind, Bytes buffer) const {
    flatbuffers::Verifier verifier(buffer.data(), buffer.size());
    // A later format keeps its version in the first field, whatever becomes of the others.
    require(verifier.VerifySizePrefixedBuffer<Versioned>(kind.identifier), "it has no root table");
    check_version(kind,
                  flatbuffers::GetSizePrefixedRoot<Versioned>(buffer.data())->format_version());
    require(verifier.VerifySizePrefixedBuffer<Root>(kind.identifier), "its tables do not verify");
    return *flatbuffers::GetSizePrefixedRoot<Root>(buffer.data());
  }

  // Names are printed, so they must be short and plain.
  void check(const Origin& origin) const;
  void check(const Choice& choice) const;

 private:
  void check_version(const FileKind& kind, uint32_t version) const;
  void check_name(const char* field, const flatbuffers::String* name) const;

  std::string path_;
};

}  // namespace attn::formats
