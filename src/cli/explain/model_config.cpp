#include "src/cli/explain/model_config.h"

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <set>

#include "src/cli/error.h"
#include "src/cli/explain/plan_flags.h"
#include "src/cli/json.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

using Keys = std::initializer_list<const char*>;

// Model families name one setting in several ways.
std::optional<Json> find_any(const Json& config, Keys keys) {
  for (const char* key : keys) {
    if (auto value = config.find(key)) return value;
  }
  return std::nullopt;
}

int32_t count_of(const Json& config, Keys keys, int32_t fallback = 0) {
  const auto value = find_any(config, keys);
  return value ? value->count() : fallback;
}

bool flag_of(const Json& config, const char* key, bool fallback = false) {
  const auto value = config.find(key);
  return value ? value->flag() : fallback;
}

std::string model_type(const Json& config) {
  const auto value = config.find("model_type");
  return value ? value->text() : "";
}

// A multimodal model nests its language model, which may inherit the type of its weights.
Json language_model(Json config, attn_dtype* dtype) {
  while (true) {
    if (const auto name = find_any(config, {"dtype", "torch_dtype"})) {
      *dtype = parse_dtype(name->text());
    }
    const auto inner =
        find_any(config, {"text_config", "llm_config", "language_config", "thinker_config"});
    if (!inner) return config;
    config = *inner;
  }
}

void read_heads(const Json& config, attn_plan_desc& plan) {
  const bool multi_query =
      flag_of(config, "multi_query") && !flag_of(config, "new_decoder_architecture");
  plan.kv_heads =
      multi_query
          ? 1
          : count_of(config, {"num_key_value_heads", "num_kv_heads", "multi_query_group_num"});
  const int32_t width = count_of(config, {"hidden_size", "n_embd", "n_embed", "d_model"});
  int32_t dim = plan.q_heads > 0 && width % plan.q_heads == 0 ? width / plan.q_heads : 0;
  // Gemma's files may leave out its head size, which does not follow from its width.
  if (model_type(config).starts_with("gemma")) dim = 256;
  plan.dim_qk = count_of(config, {"head_dim", "kv_channels"}, dim);
  plan.dim_v = count_of(config, {"v_head_dim"});
  plan.alibi = flag_of(config, "alibi") || model_type(config) == "bloom";
  if (const auto cap = config.find("attn_logit_softcapping")) {
    plan.softcap = static_cast<float>(cap->amount());
  }
}

std::vector<LayerKind> mla_kinds(const Json& config, const attn_plan_desc& plan, int32_t latent) {
  const auto size = [&](const char* key) -> int64_t {
    const auto value = config.find(key);
    if (!value) throw InputError(std::string("it has kv_lora_rank but no ") + key);
    return value->count();
  };
  const auto with_rope = [&](int64_t dim) {
    return static_cast<int32_t>(std::min<int64_t>(dim + size("qk_rope_head_dim"), INT32_MAX));
  };
  LayerKind prefill = {"MLA prefill, on up-projected K and V", plan, true};
  prefill.plan.dim_qk = with_rope(size("qk_nope_head_dim"));
  prefill.plan.dim_v = static_cast<int32_t>(size("v_head_dim"));
  LayerKind decode = {"MLA decode, absorbed", plan};
  decode.plan.kv_heads = 1;
  decode.plan.dim_qk = with_rope(latent);
  decode.plan.dim_v = latent;
  decode.plan.max_query_len = 1;
  return {prefill, decode};
}

std::set<std::string> layer_types(const Json& config, int32_t window, int32_t chunk) {
  std::set<std::string> types;
  if (const auto listed = config.find("layer_types")) {
    for (const Json& type : listed->list()) types.insert(type.text());
    return types;
  }
  const bool alternates = model_type(config).starts_with("gemma") ||
                          find_any(config, {"sliding_window_pattern", "max_window_layers"});
  if (window == 0 || alternates) types.insert("full_attention");
  if (window > 0) types.insert("sliding_attention");
  if (chunk > 0) types.insert("chunked_attention");
  return types;
}

std::vector<LayerKind> kinds_of(const Json& root) {
  attn_plan_desc plan = usual_plan();
  const Json config = language_model(root, &plan.q_dtype);
  plan.q_heads = count_of(config, {"num_attention_heads", "n_head", "n_heads", "num_heads"});
  if (const int32_t latent = count_of(config, {"kv_lora_rank"})) {
    return mla_kinds(config, plan, latent);
  }
  read_heads(config, plan);

  const bool slides = flag_of(config, "use_sliding_window", true);
  const int32_t window = slides ? count_of(config, {"sliding_window"}) : 0;
  const int32_t chunk = count_of(config, {"attention_chunk_size"});
  std::vector<LayerKind> kinds;
  for (const std::string& type : layer_types(config, window, chunk)) {
    LayerKind kind = {type + " layers", plan};
    if (type == "sliding_attention") {
      kind.plan.window = window;
    } else if (type == "chunked_attention") {
      kind.plan.chunk_size = chunk;
    } else if (type == "full_attention" || type == "attention") {
      kind.plan.dim_qk = count_of(config, {"global_head_dim"}, plan.dim_qk);
      kind.plan.kv_heads = count_of(config, {"num_global_key_value_heads"}, plan.kv_heads);
    } else {
      std::printf("Leaving out the layers of type \"%s\".\n", type.c_str());
      continue;
    }
    kinds.push_back(kind);
  }
  if (kinds.empty()) throw InputError("layer_types lists no softmax attention");
  return kinds;
}

}  // namespace

std::vector<LayerKind> read_model_config(const std::string& path) {
  const std::string text = read_text(path);
  try {
    return kinds_of(Json::parse(text));
  } catch (const InputError& error) {
    throw InputError(path + ": " + error.what());
  }
}

}  // namespace attn::cli
