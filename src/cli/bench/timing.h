// The clocks of attn bench and attn replay.
#pragma once

#include <functional>

#include "src/verify/target.h"

namespace attn::cli {

// A target whose calls may take as long as a large row, or a profiler, needs.
test::Target timed_target(const attn_backend_desc& backend);

// Enqueues call number `index` of a cycle.
using Call = std::function<attn_status(int index)>;

struct Pace {
  double least_us = 3000;  // Of the graph.
  bool rest = true;        // A GPU idles for 20 ms before each replay.
};

struct Timing {
  double us;  // Of one call: the median of 7 replays.
  int calls;  // In the graph.
};

// Times a graph that is made of whole cycles of `cycle` calls.
Timing time_calls(test::Target& target, const Call& call, int cycle, Pace pace = {});

// The microseconds that `work` takes by the host's clock.
double wall_us(const std::function<void()>& work);

// The median of 7 results of `measure`.
double median_of_runs(const std::function<double()>& measure);

}  // namespace attn::cli
