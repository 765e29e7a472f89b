// One row of a workloads file. docs/benchmark.md describes the format.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "src/verify/case.h"
#include "src/verify/recur/case.h"
#include "src/verify/select/indexer.h"

namespace attn::cli {

// A call of attn_run, attn_select or attn_recur. Its plan is the one that an engine would make for
// a graph of this batch.
using Spec = std::variant<test::Case, test::SelectCase, test::RecurCase>;

// As a row names them, in the order of Spec.
inline const std::vector<std::string> kOperations = {"attention", "select", "recur"};

struct Workload {
  std::string name;
  std::string baseline;  // Optional: an earlier row to compare with.
  Spec spec;

  // Null in a row of another operation.
  [[nodiscard]] const test::Case* attention() const { return std::get_if<test::Case>(&spec); }
};

// `source` names the text in errors.
std::vector<Workload> parse_workloads(const std::string& text, const std::string& source);

// The rows that --only leaves: all of them if it is empty. Throws if it leaves none.
std::vector<Workload> matching_workloads(std::vector<Workload> rows, const std::string& only);

int64_t query_tokens(const test::Case& c);
int32_t longest(const test::Case& c, int32_t test::Request::* length);

// Of one token, over all its heads.
struct RowBytes {
  double q;
  double key;  // K and V.
  double out;
};
RowBytes row_bytes(const test::Case& c);

// The least that one call must move and compute.
struct Cost {
  double bytes = 0;
  double flops = 0;
  bool fp8 = false;  // Whether the products are.
};
Cost cost_of(const test::Case& c);
Cost cost_of(const test::SelectCase& c);
Cost cost_of(const test::RecurCase& c);
Cost cost_of(const Spec& spec);

// The places of all of a token's lists.
double list_places(const attn_select_desc& plan);

}  // namespace attn::cli
