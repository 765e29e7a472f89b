#include "src/cli/explain/linear_layers.h"

#include "src/cli/explain/plan_flags.h"
#include "src/cli/text.h"

namespace attn::cli {

std::optional<attn_recur_desc> read_linear_layers(const ModelKeys& keys) {
  // KDA's checkpoints nest these under other names.
  const std::optional<Json> nested = keys.find({"linear_attn_config"});
  const auto size = [&](const char* name, const char* nested_name) {
    const std::optional<Json> value = nested ? nested->find(nested_name) : std::nullopt;
    return value ? value->count() : keys.count({name});
  };
  auto plan = sized<attn_recur_desc>();
  plan.max_requests = usual_plan().max_requests;
  plan.max_tokens = usual_plan().max_tokens;
  plan.conv_width = size("linear_conv_kernel_dim", "short_conv_kernel_size");
  if (const int32_t heads = size("linear_num_heads", "num_heads")) {
    plan.channel_gates = 1;
    plan.k_heads = plan.v_heads = heads;
    plan.dim_k = plan.dim_v = size("linear_head_dim", "head_dim");
  } else {
    plan.k_heads = keys.count({"linear_num_key_heads"});
    plan.v_heads = keys.count({"linear_num_value_heads"});
    plan.dim_k = keys.count({"linear_key_head_dim"});
    plan.dim_v = keys.count({"linear_value_head_dim"});
  }
  if (plan.k_heads == 0 || plan.v_heads == 0 || plan.dim_k == 0 || plan.dim_v == 0) {
    return std::nullopt;
  }
  return plan;
}

std::string describe_linear_layers(const attn_recur_desc& plan) {
  return std::format("{} layers: {} key heads of {}, {} value heads of {}, conv_width {}",
                     plan.channel_gates != 0 ? "KDA" : "Gated DeltaNet", plan.k_heads, plan.dim_k,
                     plan.v_heads, plan.dim_v, plan.conv_width);
}

}  // namespace attn::cli
