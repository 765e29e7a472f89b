// A checked view of one layer's recurrent and convolution slots.
#pragma once

#include "kernels/recur/params.h"
#include "src/core/backend.h"
#include "src/core/buffers.h"

namespace attn::recur {

class State {
 public:
  State(std::shared_ptr<const Backend> backend, const attn_state_desc& given);

  // For a call of a plan, whose messages call the state `name`. It must have `conv_rows` rows if
  // the plan convolves.
  StateView checked(const char* name, Buffers& buffers, const Problem& problem,
                    int32_t conv_rows) const;

 private:
  void read_recurrent();
  void read_conv();

  std::shared_ptr<const Backend> backend_;
  attn_state_desc desc_;  // With no default left.
  StateView view_;
  std::array<Region, 2> parts_{};
};

}  // namespace attn::recur
