// The entry points of the portable kernels of the gated delta rule. Failures throw attn::Error.
#pragma once

#include "kernels/recur/params.h"

namespace attn::recur {

constexpr int kMaxPortableDimK = 128;
constexpr int kPortableDimStep = 8;  // Head sizes are multiples of it.

// Loading a kernel lets its first launch be captured.
void load_schedule();
void launch_schedule(const ScheduleParams& params, void* stream);

void load_portable();
void launch_portable(const RunParams& params, void* stream);

void load_chunks();
void launch_chunks(const RunParams& params, void* stream);

}  // namespace attn::recur
