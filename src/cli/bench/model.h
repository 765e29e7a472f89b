// A row on the device: layers with their own Q, K, V and output, which share one schedule.
#pragma once

#include <vector>

#include "src/cli/library.h"
#include "src/verify/verify.h"

namespace attn::cli {

class Model {
 public:
  Model(test::Target& target, const test::Case& c, int32_t layers);

  [[nodiscard]] attn_status schedule() const;
  [[nodiscard]] attn_status run(int layer) const;

  // Waits for the device, and throws if a kernel reported bad metadata.
  void finish();

  // The float64 output of the last layer's first token, its last, and up to six at random. Uses
  // host threads, and not the device.
  [[nodiscard]] std::vector<test::Comparison> reference() const;

  // Holds the last layer's output against reference(), and checks its padding and all guards.
  [[nodiscard]] test::Verdict verify(std::vector<test::Comparison> samples) const;

 private:
  [[nodiscard]] bool padding_is_right() const;

  test::Layer last_;
  std::vector<std::shared_ptr<attn_cache>> caches_;
  std::vector<std::shared_ptr<attn_cache>> extra_caches_;
  std::vector<attn_run_args> layers_;
};

// Enough layers that one pass over them touches 400 MB, so that no cache helps. On CUDA the
// weights between them do that too.
int32_t layers_for(test::Case c, const test::Target& target);

}  // namespace attn::cli
