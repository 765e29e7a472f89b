#include "src/verify/normal_pool.h"

#include "src/verify/numbers.h"
#include "src/verify/util.h"

#include <cstring>
#include <map>
#include <mutex>

namespace attn::test {
namespace {

// As pool_entry does, with one output of the generator for several elements.
template <size_t kWidth>
void draw(const uint8_t* pool, uint64_t seed, uint64_t first, uint64_t count, uint8_t* to) {
  uint64_t bits = splitmix(seed, first / kDrawsPerOutput) >> first % kDrawsPerOutput * kPoolBits;
  for (uint64_t i = first; i < first + count; ++i, bits >>= kPoolBits, to += kWidth) {
    if (i % kDrawsPerOutput == 0) bits = splitmix(seed, i / kDrawsPerOutput);
    std::memcpy(to, pool + bits % kPoolSize * kWidth, kWidth);
  }
}

}  // namespace

const uint8_t* normal_pool(attn_dtype dtype, double spread, bool coarse) {
  using Key = std::tuple<attn_dtype, double, bool>;
  static std::mutex mutex;
  static std::map<Key, std::vector<uint8_t>> pools;
  thread_local std::map<Key, const uint8_t*> known;
  const uint8_t*& found = known[{dtype, spread, coarse}];
  if (found != nullptr) return found;

  const std::scoped_lock lock(mutex);
  std::vector<uint8_t>& pool = pools[{dtype, spread, coarse}];
  if (pool.empty()) {
    pool.resize(static_cast<size_t>(ref_dtype_bytes(dtype)) << kPoolBits);
    Random random(dtype);
    // Each value comes with its negative, or a long average of V would show the pool's mean.
    for (int i = 0; i < kPoolSize; i += 2) {
      double value = spread * random.normal();
      if (coarse) value = ref_round(ATTN_DTYPE_E4M3, value);
      ref_store(pool.data(), dtype, i, value);
      ref_store(pool.data(), dtype, i + 1, -value);
    }
  }
  return found = pool.data();
}

void draw_values(const uint8_t* pool, int width, uint64_t seed, uint64_t first, uint64_t count,
                 uint8_t* to) {
  (width == 1 ? draw<1> : (width == 2 ? draw<2> : draw<4>))(pool, seed, first, count, to);
}

}  // namespace attn::test
