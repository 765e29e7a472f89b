// A row on the device: layers with their own inputs and results, which share one schedule.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/cli/bench/workload.h"
#include "src/cli/library.h"

namespace attn::cli {

constexpr int64_t kMaxIndices = int64_t{1} << 27;

struct Check {
  std::optional<double> error;  // Lists have none: they are right or wrong.
  std::string problem;          // Empty if there is none.
};

// The layer that the host can read runs last, where it meets whatever the others leave behind.
class Model {
 public:
  Model() = default;
  virtual ~Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  [[nodiscard]] virtual attn_status schedule() const = 0;
  [[nodiscard]] virtual attn_status run(int layer) const = 0;

  // Waits for the device, and throws if a kernel reported bad metadata.
  virtual void finish() = 0;

  // The part of the check that needs no result. Uses host threads, and not the device.
  virtual void prepare_check() {}

  // After that, holds a sample of the last layer's results against float64, and checks all guards.
  [[nodiscard]] virtual Check check() = 0;
};

// They throw TooLarge unless the builder's 32-bit indices, and the host's memory, can hold the
// case.
std::unique_ptr<Model> make_model(test::Target& target, const test::Case& c, int32_t layers);
std::unique_ptr<Model> make_model(test::Target& target, const test::SelectCase& c, int32_t layers);
std::unique_ptr<Model> make_model(test::Target& target, const test::RecurCase& c, int32_t layers);
std::unique_ptr<Model> make_model(test::Target& target, const Spec& spec, int32_t layers);

// Enough layers that one pass over them touches 400 MB, so that no cache helps. On CUDA the
// weights between them do that too.
int32_t layers_for(Spec spec, const test::Target& target);

struct Sample {
  int32_t request;
  int32_t query;
  int32_t token;
};

// A batch's first token, its last, and up to six at random, in order. `begins` are its query
// offsets.
std::vector<Sample> sample_tokens(const std::vector<int32_t>& begins);
std::vector<Sample> sample_tokens(const test::Array& begins);

// The first line of `problems`, or else of what the target's guards say.
std::string first_problem(test::Target& target, const std::string& problems);

}  // namespace attn::cli
