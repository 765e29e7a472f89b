// Judges part of a step of the gated delta rule that is too large to judge whole. A token depends
// on all before it, but no request or head depends on another.
#pragma once

#include "src/verify/recur/layer.h"

namespace attn::test {

// Compares every output and stored state of some requests of a downloaded step with the reference,
// on up to four value heads: the first, the last, and others at random. Drafts must be in columns,
// and the requests neither new nor skipped.
RecurVerdict verify_sample(RecurLayer& layer, const std::vector<int32_t>& requests);

}  // namespace attn::test
