"""The attention that a transformers model really computes, as the flags of attn explain.

A model runs on the meta device, where its full size costs nothing, and an attention function of
ours records what each layer asks of it.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.fx.experimental._config
import transformers
from transformers import masking_utils

MORE_THAN_KEPT = 4096  # By any indexer.
REACH = 65536  # Further than any window.
ENCODER = {"no-causal": True, "page-size": 0}


def record_mask(batch_size, q_length, kv_length, mask_function, **_):
    mask = torch.empty(batch_size, 1, q_length, kv_length, dtype=torch.bool, device="meta")
    mask.function = mask_function
    return mask


def mask_flags(function):
    keys, zero = torch.arange(2 * REACH), torch.tensor(0)

    def reach(position):
        seen = keys[function(zero, zero, keys[position], keys).expand_as(keys)]
        return position - int(seen[0]) + 1, int(seen[-1]) - position + 1

    left, right = reach(REACH - 1)
    flags = dict(ENCODER) if right > 1 else {}
    if 1 < right < REACH:
        flags["window-right"] = right
    if left < REACH:
        flags["window" if reach(REACH)[0] == left else "chunk-size"] = left
    return flags


def plans_of(layer, q, k, v, mask, softcap):
    plan = {"q-heads": q.shape[1], "kv-heads": k.shape[1]}
    plan |= {"dim-qk": q.shape[3], "dim-v": v.shape[3]}
    if hasattr(mask, "function"):
        with torch.device("cpu"):
            plan |= mask_flags(mask.function)
    elif not layer.is_causal:
        plan |= ENCODER
    if softcap:
        plan["softcap"] = softcap
    indexer = getattr(layer, "indexer", None)
    if indexer is not None:
        block = getattr(indexer, "block_size", 1)
        plan |= {"top-k": indexer.kept, "page-size" if block > 1 else "block-size": block}
    if not hasattr(layer, "kv_lora_rank"):
        return [plan]
    row = layer.kv_a_proj_with_mqa.out_features
    absorbed = plan | {"kv-heads": 1, "dim-qk": row, "dim-v": layer.kv_lora_rank, "v-in-k": True}
    if hasattr(layer, "indexer"):
        return [absorbed] if indexer is not None else []  # It reuses an earlier layer's choice.
    return [plan | {"page-size": 0}, absorbed | {"max-query-len": 1}]


def run(model):
    if model.main_input_name == "pixel_values":
        return model(torch.empty(1, 3, model.config.image_size, model.config.image_size))
    indexers = [module for name, module in model.named_modules() if name.endswith(".indexer")]
    for indexer in indexers:
        indexer.register_forward_hook(lambda self, _, out: setattr(self, "kept", out.shape[-1]))
    return model(input_ids=torch.ones(1, MORE_THAN_KEPT if indexers else 2, dtype=torch.long))


@contextmanager
def without_values():
    """Answers what the models would ask of their tensors: one text, with no padding."""
    chunked, padding = masking_utils.chunked_overlay, torch.zeros(1, dtype=torch.long, device="cpu")
    with (
        patch.object(masking_utils, "chunked_overlay", lambda size, _: chunked(size, padding)),
        patch.object(masking_utils, "blockwise_overlay", lambda _: lambda b, h, p, j: j < 0),
        patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None),
        torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True),
    ):
        yield


def layer_plans(config):
    """Each distinct plan once."""
    plans = []

    def record(layer, q, k, v, attention_mask, softcap=None, **_):
        new = plans_of(layer, q, k, v, attention_mask, softcap)
        plans.extend(plan for plan in new if plan not in plans)
        return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("record", record)
    transformers.AttentionMaskInterface.register("record", record_mask)
    with torch.device("meta"), torch.no_grad(), without_values():
        options = {"attn_implementation": "record", "experts_implementation": "batched_mm"}
        run(transformers.AutoModel.from_config(config, **options).eval())
    return plans


def plan_from_weights(config):
    """For a small model that computes attention itself. All of its scores are 0, less any bias."""
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    out = model(torch.ones(1, 3, dtype=torch.long), output_attentions=True, use_cache=True)
    weights, cache = out.attentions[0][0], out.past_key_values.layers[0]
    # Falcon may repeat its KV heads before it stores them.
    kv_heads = [layer.num_kv_heads for layer in model.modules() if hasattr(layer, "num_kv_heads")]
    plan = {"q-heads": len(weights), "kv-heads": kv_heads[0] if kv_heads else cache.keys.shape[1]}
    plan |= {"dim-qk": cache.keys.shape[3], "dim-v": cache.values.shape[3]}
    if weights[0, 0, 1] > 0:
        plan |= ENCODER
    if weights[0, 2, 0] < weights[0, 2, 2]:
        plan["alibi"] = True
    return plan
