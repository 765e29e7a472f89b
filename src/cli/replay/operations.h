// What attn replay does the same way for every operation.
#pragma once

#include "src/cli/bench/timing.h"
#include "src/cli/commands.h"
#include "src/verify/replay_buffers.h"

namespace attn::cli {

// As run_replay, for the captures of other calls than attn_run.
int replay_recur(const ReplaySettings& settings);
int replay_select(const ReplaySettings& settings);

test::ReplayDevice replay_device(test::Target& target);
void require_memory(const std::vector<formats::ShapedTensor>& tensors);

// The multiplications that a comparison may take.
double affordable_products(bool all);

// Each prints a line of the report. Those that return something say whether all is well.
void report_device(const test::Target& target, const std::string& kernels);
bool report_status(const char* label, uint64_t record);
void report_compared(int64_t compared, int64_t all, const char* things);
bool report_problems(const char* label, const std::string& measure, const std::string& problems);
void report_bits(bool same);
void report_time(test::Target& target, const char* function, const Call& call);

}  // namespace attn::cli
