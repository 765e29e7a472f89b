// Compares results for a capture's inputs with float64.
#pragma once

#include "src/formats/capture.h"
#include "src/verify/replay_arguments.h"
#include "src/verify/verify.h"

namespace attn::test {

// The library must have run the capture without a fault, which vouches for its batch.
class Audit {
 public:
  explicit Audit(const formats::CaptureT& capture);

  [[nodiscard]] int64_t queries() const { return std::ssize(queries_); }
  [[nodiscard]] bool same_bits(const Outputs& a, const Outputs& b) const;

  // For each of `results`, one comparison for each query that `products` multiplications pay for.
  // Queries where the results disagree most, or are not finite, come first.
  [[nodiscard]] std::vector<std::vector<Comparison>> compare(const std::vector<Outputs>& results,
                                                             double products) const;

 private:
  struct Query {
    int32_t request;
    int32_t index;
    int32_t token;
  };

  // What ref_fetch is given.
  struct Keys {
    const Audit* audit;
    int32_t request;
    bool extra;
  };

  void add_request(int32_t r, int64_t& next_row);
  [[nodiscard]] int32_t keys_before(int32_t position) const;
  [[nodiscard]] int64_t key_row(const Keys& keys, int32_t position) const;
  static void fetch_k(const void* keys, int32_t position, int32_t head, double* row);
  static void fetch_v(const void* keys, int32_t position, int32_t head, double* row);

  [[nodiscard]] std::vector<double> output(const Outputs& outputs, int32_t token) const;
  [[nodiscard]] std::vector<Query> choose(const std::vector<Outputs>& results,
                                          double products) const;
  [[nodiscard]] std::vector<Comparison> compare_query(const std::vector<Outputs>& results,
                                                      const Query& query) const;

  const formats::CaptureT& capture_;
  attn_plan_desc plan_;
  std::vector<double> sinks_;
  std::vector<double> slopes_;
  std::vector<double> out_scales_;  // For each head.
  std::vector<ref_request> requests_;
  std::vector<int64_t> first_rows_;  // Of ragged K and V.
  std::vector<Query> queries_;
};

}  // namespace attn::test
