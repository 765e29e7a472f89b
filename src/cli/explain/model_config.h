// The kinds of attention layer that a Hugging Face config.json describes.
#pragma once

#include <string>
#include <vector>

#include "attn/attn.h"

namespace attn::cli {

struct LayerKind {
  std::string name;
  attn_plan_desc plan;    // Heads and sizes that the file leaves out are 0.
  bool uncached = false;  // Its K and V are activations, whatever the cache's form.
};

std::vector<LayerKind> read_model_config(const std::string& path);

}  // namespace attn::cli
