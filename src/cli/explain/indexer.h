// The indexer that chooses the keys of a model's sparse layers.
#pragma once

#include <optional>

#include "attn/attn.h"
#include "src/cli/explain/model_keys.h"

namespace attn::cli {

// All that decides its kernel, with its keys stored as vLLM stores them. `layer` is the plan that
// takes its lists. Nothing for another kind of indexer.
std::optional<attn_select_desc> read_indexer(const ModelKeys& keys, const attn_plan_desc& layer);

std::string describe_indexer(const attn_select_desc& plan);

}  // namespace attn::cli
