// The gated delta rule in float64, a token at a time, as the models define it.
#pragma once

#include "attn/attn.h"

#include <vector>

namespace attn::test {

constexpr int32_t kHistoryRows = 3;

// All that a layer remembers of a request.
struct Memory {
  std::vector<double> recurrent;  // [v_heads, dim_v, dim_k]
  std::vector<double> history;    // [kHistoryRows, channels], oldest first.
};

struct RecurWeights {
  std::vector<double> a_log;
  std::vector<double> dt_bias;
  std::vector<double> conv;  // [channels, 4]
};

struct RecurToken {
  std::vector<double> qkv;  // [channels]
  std::vector<double> a;
  std::vector<double> b;
};

struct RecurOutput {
  std::vector<double> values;  // [v_heads, dim_v]
  double usual_norm = 0;       // That of the values, averaged over all directions of q.
};

// `plan` has its sizes filled in.
RecurOutput recur_reference(const attn_recur_desc& plan, const RecurWeights& weights,
                            const RecurToken& token, Memory& memory);

}  // namespace attn::test
