// How long a fresh process waits for its first result, and what a new shape costs after that.
#pragma once

#include "src/cli/bench/measure.h"

namespace attn::cli {

// All by the host's clock, in microseconds. A step is a schedule, a run and the wait for them.
struct FirstCall {
  double context_us = 0;  // The driver's start-up, which an engine has already paid.
  double load_us = 0;
  double backend_us = 0;
  double plan_us = 0;
  double step_us = 0;
  double new_shape_first_us = 0;  // The first step of a new plan with other lengths.
  double new_shape_later_us = 0;  // The median of its later steps.
  ShortText failure;
};

// Call it in a process that has not used the device. `setup` names the device's type.
FirstCall measure_first_call(const Setup& setup, const Spec& row);

void print_first_call_header(const attn_device_info& device);
void print_first_call(const std::string& name, const FirstCall& call);

}  // namespace attn::cli
