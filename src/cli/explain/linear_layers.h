// The Gated DeltaNet or KDA layers of a model.
#pragma once

#include <optional>

#include "attn/attn.h"
#include "src/cli/explain/model_keys.h"

namespace attn::cli {

// All that decides their kernels. Nothing for another kind of linear attention.
std::optional<attn_recur_desc> read_linear_layers(const ModelKeys& keys);

std::string describe_linear_layers(const attn_recur_desc& plan);

}  // namespace attn::cli
