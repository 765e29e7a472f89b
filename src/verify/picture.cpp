// Turns wrong results into a few lines that point at the bug.
#include "src/verify/verify.h"

#include <algorithm>
#include <span>

namespace attn::test {
namespace {

constexpr size_t kRequestsShown = 5;
constexpr int kRangesShown = 10;
constexpr int32_t kValuesShown = 8;

// One head of one token.
struct Row {
  const Comparison* token;
  int32_t head;
  int32_t dim;

  const double* got() const { return &token->got[int64_t{head} * dim]; }
  const double* want() const { return &token->want[int64_t{head} * dim]; }
  double error() const { return ref_error(got(), want(), dim); }

  double product(const double* other) const {
    double sum = 0;
    for (int32_t d = 0; d < dim; ++d) sum += other[d] * want()[d];
    return sum;
  }

  bool wrong_at(int32_t d, double limit) const {
    return !(std::fabs(got()[d] - want()[d]) <= limit);
  }
  double limit(double tolerance) const { return 3 * tolerance * std::sqrt(product(want()) / dim); }
};

// The indices whose count is at least a quarter of the largest.
std::string frequent(const std::vector<int32_t>& counts) {
  const int32_t most = std::max(*std::max_element(counts.begin(), counts.end()), 1);
  std::vector<int32_t> indices;
  for (int32_t i = 0; i < std::ssize(counts); ++i) {
    if (counts[i] * 4 >= most) indices.push_back(i);
  }
  return ranges(indices);
}

// Ranges of queries, in which only those that were compared count as neighbours.
template <typename Test>
std::string queries_where(std::span<const Comparison> tokens, Test test) {
  std::string line;
  int shown = 0;
  for (auto run = std::find_if(tokens.begin(), tokens.end(), test); run != tokens.end();) {
    if (shown++ == kRangesShown) return line + ",...";
    const auto end = std::find_if_not(run, tokens.end(), test);
    line += std::format("{}{}", line.empty() ? "" : ",", run->query);
    if (end - run > 1) line += std::format("-{}", (end - 1)->query);
    run = std::find_if(end, tokens.end(), test);
  }
  return line.empty() ? "none" : line;
}

std::string show_values(const char* label, const double* values, int32_t count) {
  std::string line = std::format("      {}", label);
  for (int32_t i = 0; i < count; ++i) line += std::format(" {:9.4g}", values[i]);
  return line + "\n";
}

// A row's values, and whether it is a multiple of the right row, or the right row of another place.
std::string show_row(const Row& row, std::span<const Comparison> tokens, double tolerance) {
  int32_t first = 0;
  const double limit = row.limit(tolerance);
  while (first < row.dim - kValuesShown && !row.wrong_at(first, limit)) ++first;
  std::string lines =
      std::format("    query {} head {}: error {:.2g}", row.token->query, row.head, row.error());

  const double factor = row.product(row.got()) / row.product(row.want());
  std::vector<double> scaled(row.want(), row.want() + row.dim);
  for (double& value : scaled) value *= factor;
  lines += std::format("; {:.2g} against {:.4g} * want",
                       ref_error(row.got(), scaled.data(), row.dim), factor);
  if (!row.token->got_lse.empty()) {
    lines += std::format("; lse {:.6g}, want {:.6g}", row.token->got_lse[row.head],
                         row.token->want_lse[row.head]);
  }
  const auto heads = static_cast<int32_t>(row.token->want_lse.size());
  for (size_t i = 0; i < tokens.size() * heads && row.error() > 0.2; ++i) {
    const Row other{&tokens[i / heads], static_cast<int32_t>(i % heads), row.dim};
    if (ref_error(row.got(), other.want(), row.dim) > 2 * tolerance) continue;
    lines += std::format("; it is the answer for query {} head {}", other.token->query, other.head);
    break;
  }
  return lines + std::format("; from dim {}:\n", first) +
         show_values("got ", row.got() + first, kValuesShown) +
         show_values("want", row.want() + first, kValuesShown);
}

// Which heads and dimensions of the wrong tokens are at fault, and which kinds of value they hold.
std::string show_spread(const Layer& layer, std::span<const Comparison> tokens, double tolerance) {
  const int32_t dim = layer.desc.dim_v;
  std::vector<int32_t> heads(layer.desc.q_heads);
  std::vector<int32_t> dims(dim);
  std::array<int32_t, 4> kinds{};
  for (const Comparison& c : tokens) {
    for (int32_t head = 0; head < layer.desc.q_heads && c.error > tolerance; ++head) {
      const Row row{&c, head, dim};
      if (row.error() <= tolerance) continue;
      ++heads[head];
      const double limit = row.limit(tolerance);
      for (int32_t d = 0; d < dim; ++d) dims[d] += row.wrong_at(d, limit) ? 1 : 0;
      const bool zero = std::count(row.got(), row.got() + dim, 0.0) == dim;
      const int kind = std::isfinite(row.product(row.got())) ? (zero ? 2 : 3) : 1;
      ++kinds.at(layer.out.poisoned(layer.q_begins[c.request] + c.query, head) ? 0 : kind);
    }
  }
  if (kinds == std::array<int32_t, 4>{}) return "";
  return std::format(
      "    mostly heads {}, dims {}; rows: {} unwritten, {} with NaN or inf, {} zero, {} other\n",
      frequent(heads), frequent(dims), kinds[0], kinds[1], kinds[2], kinds[3]);
}

std::string show_request(const Layer& layer, std::span<const Comparison> tokens, double tolerance,
                         bool with_values) {
  const int32_t r = tokens.front().request;
  const Request& request = layer.spec.requests[r];
  const std::string wrong_out =
      queries_where(tokens, [&](const Comparison& c) { return c.error > tolerance; });
  const std::string wrong_lse =
      queries_where(tokens, [](const Comparison& c) { return !c.wrong_lse_heads.empty(); });
  std::string lines = std::format(
      "  request {} ({}:{}, from row {}, {} compared): out wrong in queries {}; lse in {}\n", r,
      request.q_len, request.kv_len, layer.q_begins[r], tokens.size(), wrong_out,
      layer.lse ? wrong_lse.c_str() : "(absent)");
  lines += show_spread(layer, tokens, tolerance);
  if (!with_values) return lines;

  const Comparison& first = *std::find_if(tokens.begin(), tokens.end(),
                                          [&](const Comparison& c) { return c.wrong(tolerance); });
  Row worst{&first, first.wrong_lse_heads.empty() ? 0 : first.wrong_lse_heads[0], layer.desc.dim_v};
  for (Row row = worst; row.head < layer.desc.q_heads && first.error > tolerance; ++row.head) {
    if (row.error() > 2 * worst.error()) worst = row;
  }
  return lines + show_row(worst, tokens, tolerance);
}

}  // namespace

std::string ranges(const std::vector<int32_t>& values) {
  std::string line;
  int shown = 0;
  for (size_t begin = 0, end = 1; begin < values.size(); begin = end++) {
    if (shown++ == kRangesShown) return line + std::format(",... ({} in all)", values.size());
    while (end < values.size() && values[end] == values[end - 1] + 1) ++end;
    line += std::format("{}{}", begin == 0 ? "" : ",", values[begin]);
    if (end - begin > 1) line += std::format("-{}", values[end - 1]);
  }
  return line.empty() ? "none" : line;
}

std::string picture(const Layer& layer, const std::vector<Comparison>& comparisons,
                    double tolerance, bool detailed) {
  std::vector<int32_t> wrong;
  std::string lines;
  for (auto begin = comparisons.begin(); begin != comparisons.end();) {
    const auto end = std::find_if(begin, comparisons.end(),
                                  [&](const Comparison& c) { return c.request != begin->request; });
    if (std::any_of(begin, end, [&](const Comparison& c) { return c.wrong(tolerance); })) {
      if (wrong.size() < (detailed ? kRequestsShown : 1)) {
        lines += show_request(layer, {begin, end}, tolerance, detailed && wrong.size() < 2);
      }
      wrong.push_back(begin->request);
    }
    begin = end;
  }
  if (wrong.empty()) return "";
  return std::format("  wrong requests: {} of {}\n", ranges(wrong), layer.spec.requests.size()) +
         lines;
}

}  // namespace attn::test
