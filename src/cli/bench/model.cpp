#include "src/cli/bench/model.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "src/cli/text.h"

namespace attn::cli {

std::unique_ptr<Model> make_model(test::Target& target, const Spec& spec, int32_t layers) {
  return std::visit([&](const auto& c) { return make_model(target, c, layers); }, spec);
}

int32_t layers_for(Spec spec, const test::Target& target) {
  // Padding takes memory either way.
  if (auto* c = std::get_if<test::Case>(&spec)) c->layout.keep_padding = false;
  const double most = target.is_cuda() ? 32 : 256;
  return static_cast<int32_t>(std::clamp(std::ceil(400e6 / cost_of(spec).bytes), 2.0, most));
}

// Picks both by token and by request, so that a mixed batch has both kinds of work checked.
std::vector<Sample> sample_tokens(const std::vector<int32_t>& begins) {
  constexpr int kRandomSamples = 3;  // By token, and as many by request.
  const auto request_of = [&](int32_t token) {
    return static_cast<int32_t>(std::ranges::upper_bound(begins, token) - begins.begin() - 1);
  };
  const int32_t last_token = begins.back() - 1;
  std::set<int32_t> tokens = {0, last_token};
  test::Random random(1);
  for (int i = 0; i < kRandomSamples; i++) {
    tokens.insert(random.between(0, last_token));
    tokens.insert(begins[1 + random.between(0, request_of(last_token))] - 1);
  }
  std::vector<Sample> samples;
  for (const int32_t token : tokens) {
    samples.push_back({request_of(token), token - begins[request_of(token)], token});
  }
  return samples;
}

std::vector<Sample> sample_tokens(const test::Array& begins) {
  std::vector<int32_t> values;
  for (int64_t i = 0; i < begins.size(); i++) values.push_back(static_cast<int32_t>(begins.get(i)));
  return sample_tokens(values);
}

std::string first_problem(test::Target& target, const std::string& problems) {
  const std::string all = trim(problems + target.take_damage());
  return all.substr(0, all.find('\n'));
}

}  // namespace attn::cli
