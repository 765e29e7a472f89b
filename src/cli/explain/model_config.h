// The kinds of attention layer that a Hugging Face config.json describes.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "attn/attn.h"

namespace attn::cli {

struct LayerKind {
  std::string name;
  attn_plan_desc plan;    // Heads and sizes that the file leaves out are 0.
  bool uncached = false;  // Its K and V are activations, whatever the cache's form.
};

struct ModelConfig {
  std::vector<LayerKind> kinds;
  std::optional<attn_select_desc> indexer;  // What chooses the keys of its sparse layers.
  std::optional<attn_recur_desc> linear;    // Its Gated DeltaNet or KDA layers.
  std::set<std::string> notes;              // What these leave out, as sentences.
  bool complete = true;  // `kinds` is known to hold all of the model's softmax attention.
};

ModelConfig read_model_config(const std::string& path);

}  // namespace attn::cli
