// What the rows of every operation are read with.
#pragma once

#include <algorithm>

#include "src/cli/bench/workload.h"
#include "src/cli/error.h"
#include "src/cli/json.h"
#include "src/cli/library.h"
#include "src/cli/text.h"

namespace attn::cli {

constexpr int32_t kMaxRequests = 1 << 20;
constexpr int32_t kMaxTokens = 1 << 24;
constexpr int32_t kKvCapacity = 131072;

// Reads a row's keys, and remembers which it asked for so that it can name any other.
class RowReader {
 public:
  explicit RowReader(Json row) : row_(std::move(row)) {}

  std::optional<Json> find(const char* key) {
    known_.emplace_back(key);
    return row_.find(key);
  }

  [[nodiscard]] bool knows(const char* key) const {
    return std::ranges::find(known_, key) != known_.end();
  }

  int32_t count(const char* key, int32_t fallback = 0, int32_t least = 0) {
    const auto value = find(key);
    return value ? value->count(least) : fallback;
  }
  bool flag(const char* key, bool fallback = false) {
    const auto value = find(key);
    return value ? value->flag() : fallback;
  }
  std::string text(const char* key) {
    const auto value = find(key);
    return value ? value->text() : "";
  }
  attn_dtype dtype(const char* key, attn_dtype fallback) {
    const auto value = find(key);
    return value ? parse_dtype(value->text()) : fallback;
  }

  // The index of the key's value among `names`.
  template <typename Choice>
  Choice choose(const char* key, const std::vector<std::string>& names, Choice fallback) {
    const auto value = find(key);
    if (!value) return fallback;
    const auto same = [&](const std::string& name) { return lower(name) == lower(value->text()); };
    const auto found = std::ranges::find_if(names, same);
    if (found == names.end()) value->refuse(join(names, " or "));
    return static_cast<Choice>(found - names.begin());
  }

  [[nodiscard]] const std::vector<std::string>& known() const { return known_; }

 private:
  Json row_;
  std::vector<std::string> known_;
};

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw InputError(rule);
}

// Groups of [count, query length, KV length], or of the first two.
std::vector<test::Request> read_requests(RowReader& row, bool with_kv_len = true);

// Each asks for all of its keys, even of a row that lacks those it needs.
test::SelectCase read_select(RowReader& row);
test::RecurCase read_recur(RowReader& row);

}  // namespace attn::cli
