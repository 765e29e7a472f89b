#include "src/cli/explain/model_config.h"

#include <algorithm>
#include <array>

#include "src/cli/error.h"
#include "src/cli/explain/indexer.h"
#include "src/cli/explain/linear_layers.h"
#include "src/cli/explain/model_keys.h"
#include "src/cli/explain/plan_flags.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kChunked = "chunked_attention";
constexpr const char* kLinear = "linear_attention";
constexpr const char* kBlockSparse = "minimax_m3_sparse";
constexpr const char* kCompressed = "compressed_sparse_attention";
constexpr const char* kHeavilyCompressed = "heavily_compressed_attention";
constexpr std::array kPlannedTypes = {
    kFull,       kSliding,           kChunked,    kBlockSparse,
    kCompressed, kHeavilyCompressed, "attention", "deepseek_sparse_attention"};
constexpr std::array kTypesWithoutSoftmax = {kLinear, "mamba", "conv"};

// A size too large for a plan stays too large.
int32_t clamped(int64_t size) { return static_cast<int32_t>(std::min<int64_t>(size, INT32_MAX)); }

// Gemma's: "all", "vision" or "".
std::string bidirectional(const ModelKeys& keys) {
  const auto value = keys.find({"use_bidirectional_attention"});
  if (!value) return "";
  if (value->is_text()) return value->text();
  return value->flag() ? "all" : "";
}

int32_t window_of(const ModelKeys& keys) {
  if (!keys.flag("use_sliding_window", true)) return 0;
  return keys.count({"local_attention", "sliding_window"});
}

void read_heads(const ModelKeys& keys, bool slides, attn_plan_desc& plan) {
  plan.kv_heads =
      keys.count({"num_key_value_heads", "num_kv_heads", "kv_n_heads", "multi_query_group_num"});
  if (keys.flag("multi_query") && !keys.flag("new_decoder_architecture")) plan.kv_heads = 1;
  const int32_t width = keys.count({"hidden_size", "n_embd", "n_embed", "d_model", "dim"});
  const bool divides = plan.q_heads > 0 && width % plan.q_heads == 0;
  plan.dim_qk = keys.count({"head_dim", "kv_channels"}, divides ? width / plan.q_heads : 0);
  plan.dim_v = keys.count({"v_head_dim"});
  if (slides) {
    plan.kv_heads = clamped(int64_t{plan.kv_heads} * keys.count({"sliding_kv_factor"}, 1));
  } else if (!keys.find({"per_layer_config"})) {  // Gemma 4's earlier way to say the same.
    plan.dim_qk = keys.count({"global_head_dim"}, plan.dim_qk);
    if (keys.flag("attention_k_eq_v")) {
      plan.kv_heads = keys.count({"num_global_key_value_heads"}, plan.kv_heads);
    }
  }
}

void read_window(const ModelKeys& keys, attn_plan_desc& plan) {
  plan.window = window_of(keys);
  if (plan.causal != 0) return;
  // ModernBERT and Gemma give the width of both sides together.
  const bool both_sides = keys.find({"local_attention"}) || bidirectional(keys) == "all";
  plan.window = plan.window_right = clamped(int64_t{plan.window} / (both_sides ? 2 : 1) + 1);
}

LayerKind plain_kind(const ModelKeys& keys, std::string type, attn_plan_desc plan) {
  if (type == kSliding && window_of(keys) == 0) type = kFull;
  read_heads(keys, type == kSliding, plan);
  plan.causal =
      (keys.flag("is_causal", true) || keys.flag("is_decoder")) && bidirectional(keys) != "all";
  plan.spans = plan.causal != 0 &&
               (keys.flag("spans") || (type == kSliding && bidirectional(keys) == "vision"));
  plan.alibi = keys.flag("alibi");
  if (const auto cap = keys.find({"attn_logit_softcapping"})) {
    plan.softcap = static_cast<float>(cap->amount());
  }
  if (type == kSliding) read_window(keys, plan);
  if (type == kChunked) plan.chunk_size = keys.count({"attention_chunk_size"});
  if (type == kBlockSparse) {
    plan.top_k = keys.count({"sparse_topk_blocks", "index_topk_blocks"});
    plan.page_size = plan.block_size = keys.count({"sparse_block_size", "index_block_size"});
  }
  return {type + " layers", plan, plan.causal == 0};
}

std::vector<LayerKind> mla_kinds(const ModelKeys& keys, const attn_plan_desc& plan) {
  const auto size = [&](const char* name) -> int64_t {
    const auto value = keys.find({name});
    if (!value) throw InputError(std::string("it has kv_lora_rank but no ") + name);
    return value->count();
  };
  attn_plan_desc absorbed = plan;
  absorbed.kv_heads = 1;
  absorbed.v_in_k = 1;
  absorbed.dim_qk = clamped(size("kv_lora_rank") + size("qk_rope_head_dim"));
  absorbed.dim_v = clamped(size("kv_lora_rank"));
  if (const int64_t kept = keys.count({"index_topk"})) {
    // Where keys are chosen in groups, those of the open group may come on top.
    const bool tail = keys.flag("index_kpool_always_select_tail");
    absorbed.top_k = clamped(kept + (tail ? size("index_kpool") - 1 : 0));
    absorbed.block_size = 1;
    return {{"token-sparse MLA, absorbed", absorbed}};
  }
  absorbed.max_query_len = 1;
  attn_plan_desc expanded = plan;
  expanded.dim_qk = clamped(size("qk_nope_head_dim") + size("qk_rope_head_dim"));
  expanded.dim_v = clamped(size("v_head_dim"));
  return {{"MLA prefill, on up-projected K and V", expanded, true},
          {"MLA decode, absorbed", absorbed}};
}

// DeepSeek V4: every layer has a window, and most have a compressed cache too.
LayerKind compressed_kind(const ModelKeys& keys, const std::string& type, attn_plan_desc plan) {
  plan.kv_heads = plan.v_in_k = 1;
  plan.dim_qk = keys.count({"head_dim"});
  plan.window = window_of(keys);
  if (type == kCompressed) {
    plan.extra_ratio = keys.count({"compress_rate_csa"});
    plan.top_k = keys.count({"index_topk"});
  }
  if (type == kHeavilyCompressed) plan.extra_ratio = keys.count({"compress_rate_hca"});
  if (plan.extra_ratio == 0 && type != kSliding) {
    const auto rates = keys.find({"compress_rates"});
    const auto rate = rates ? rates->find(type) : std::nullopt;
    plan.extra_ratio = rate ? rate->count(1) : type == kCompressed ? 4 : 128;
  }
  return {type + " layers", plan};
}

std::vector<LayerKind> kinds_of(const ModelKeys& keys, const std::string& type,
                                const attn_plan_desc& plan) {
  if (type == kCompressed || type == kHeavilyCompressed ||
      (type == kSliding && keys.flag("compresses"))) {
    return {compressed_kind(keys, type, plan)};
  }
  if (keys.count({"kv_lora_rank"}) > 0) return mla_kinds(keys, plan);
  return {plain_kind(keys, type, plan)};
}

void add_layer(const ModelKeys& keys, const std::string& type, ModelConfig& model) {
  if (const auto linear = type == kLinear ? read_linear_layers(keys) : std::nullopt) {
    model.linear = linear;
    return;
  }
  if (std::ranges::count(kTypesWithoutSoftmax, type) > 0) {
    model.notes.insert(std::format("Leaving out the layers of type \"{}\".", type));
    return;
  }
  if (std::ranges::count(kPlannedTypes, type) == 0) {
    model.notes.insert(std::format("Not served: no plan describes layers of type \"{}\".", type));
    model.complete = false;
    return;
  }
  attn_plan_desc plan = usual_plan();
  if (keys.dtype) plan.q_dtype = parse_dtype(keys.dtype->text());
  plan.q_heads = keys.count({"num_attention_heads", "n_head", "n_heads", "num_heads"});
  for (const LayerKind& kind : kinds_of(keys, type, plan)) {
    const auto same = [&](const LayerKind& old) {
      return as_flags(old.plan) == as_flags(kind.plan);
    };
    if (std::ranges::none_of(model.kinds, same)) model.kinds.push_back(kind);
    if (kind.plan.top_k == 0) continue;
    model.indexer = read_indexer(keys, kind.plan);
    if (!model.indexer) model.notes.insert("Leaving out the indexer, which chooses the keys.");
  }
}

// One for each layer where the file lists them, or else one for each kind.
std::vector<std::string> layer_types(const ModelKeys& keys) {
  std::vector<std::string> types;
  if (const auto listed = keys.find({"layer_types"})) {
    for (const Json& type : listed->list()) types.push_back(type.text());
  } else if (const auto ratios = keys.find({"compress_ratios"})) {
    for (const Json& ratio : ratios->list()) {
      const int32_t r = ratio.count();
      if (r != 0 && r != 4 && r != 128) ratio.refuse("0, 4 or 128");
      types.emplace_back(r == 0 ? kSliding : r == 4 ? kCompressed : kHeavilyCompressed);
    }
  } else if (const auto sparse = keys.find({"sparse_attention_freq"})) {
    for (const Json& on : sparse->list()) types.emplace_back(on.count() > 0 ? kBlockSparse : kFull);
  } else {
    const bool alternates = keys.flag("alternates") || keys.find({"sliding_window_pattern"});
    if (alternates || window_of(keys) == 0) types.emplace_back(kFull);
    if (window_of(keys) > 0) {
      types.emplace_back(kSliding);
    } else if (keys.count({"attention_chunk_size"}) > 0) {
      types.emplace_back(kChunked);
    }
  }
  return types;
}

ModelConfig read_model(const ModelKeys& keys) {
  const std::vector<std::string> types = layer_types(keys);
  std::vector<ModelKeys> layers(types.size(), keys);
  if (const auto overrides = keys.find({"per_layer_config"})) {
    for (const std::string& name : overrides->keys()) {
      const auto index = static_cast<size_t>(parse_count(name));
      if (!keys.find({"layer_types"}) || index >= layers.size()) {
        throw InputError("per_layer_config names layer " + name + ", which layer_types lacks");
      }
      if (const auto layer = overrides->find(name)) layers[index] = keys.overridden_by(*layer);
    }
  }
  ModelConfig model;
  for (size_t i = 0; i < types.size(); i++) add_layer(layers[i], types[i], model);
  if (model.kinds.empty() && !model.linear && model.complete) {
    throw InputError("layer_types lists no softmax attention");
  }
  std::ranges::stable_sort(model.kinds, {}, [](const LayerKind& kind) { return kind.plan.window; });

  if (!keys.names_type)
    model.notes.insert("It has no model_type, so only its usual keys are read.");
  if (!keys.unknown_type.empty()) {
    model.notes.insert(std::format(
        "Not known: the model type \"{}\". These plans are a guess from its usual keys.",
        keys.unknown_type));
    model.complete = false;
  }
  return model;
}

}  // namespace

ModelConfig read_model_config(const std::string& path) {
  const std::string text = read_text(path);
  try {
    return read_model(ModelKeys(Json::parse(text)));
  } catch (const InputError& error) {
    throw InputError(path + ": " + error.what());
  }
}

}  // namespace attn::cli
