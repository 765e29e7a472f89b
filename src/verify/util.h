// Small things that the whole harness uses.
#pragma once

#include "attn/attn.h"
#include "src/verify/random.h"

#include <cmath>
#include <format>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace attn::test {

// A case that does not fit. The device is none the worse for it.
struct TooLarge : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws TooLarge for more than the host can spare.
void require_host_memory(double bytes);

// Throws std::runtime_error, with libattn's message.
void require(attn_status status);

// While it lives, this thread counts as having one core: others are using the rest.
struct SingleThreaded {
  SingleThreaded();
  ~SingleThreaded();
};

int host_threads();
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

template <typename Struct>
Struct sized() {
  return {sizeof(Struct)};
}

constexpr int32_t divide_up(int32_t a, int32_t b) { return (a + b - 1) / b; }

// Seeded draws, which are the same with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  // A seed that depends on all of `parts`.
  static uint64_t seed_of(std::initializer_list<uint64_t> parts) {
    uint64_t seed = 0;
    for (const uint64_t part : parts) seed = Random(seed ^ part).next();
    return seed;
  }

  uint64_t next() { return splitmix(seed_, drawn_++); }

  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53;
  }
  bool chance(double probability) { return uniform(0, 1) < probability; }

  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform(0, 1)));
    return radius * std::cos(uniform(0, 2 * M_PI));
  }

  // Both ends are included.
  int32_t between(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(next() % (static_cast<uint64_t>(high - low) + 1));
  }

  // From 1 to `high`: every magnitude is as likely, and so are the edges of tiles.
  int32_t length(int32_t high) {
    const auto any = static_cast<int32_t>(std::exp(uniform(0, std::log(high + 1.0))));
    const int32_t edge = any / 16 * 16 + between(-1, 1);
    return edge > 0 && edge <= high && chance(0.3) ? edge : any;
  }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[next() % choices.size()];
  }

  // 0 to count - 1, shuffled.
  std::vector<int32_t> permutation(int32_t count);

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

}  // namespace attn::test
