"""Makes `attn_implementation="libattn"` work in Hugging Face transformers 5."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from libattn._dense_layers import attend_dense
from libattn._errors import UnsupportedError
from libattn._mask_ranges import to_host
from libattn._masks import Mask, implied_mask, make_mask
from libattn._paged_layers import attend_paged
from libattn._types import PlanDesc

__all__ = ["register"]

# Arguments that change the result in ways that this integration does not follow.
_REFUSED = ("position_bias", "head_mask", "indices", "block_indices", "block_table")


def register() -> None:
    """Registers "libattn" with its masks, and "paged|libattn" for continuous batching."""
    AttentionInterface.register("libattn", torch.compiler.disable(_attention))
    AttentionMaskInterface.register("libattn", torch.compiler.disable(make_mask))
    AttentionInterface.register("paged|libattn", _paged_attention)


def _refuse_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    refused = [name for name in _REFUSED if options.get(name) is not None]
    if options.get("dropout"):
        refused.append("dropout")
    config = getattr(module, "config", None)
    if options.get("output_attentions", getattr(config, "output_attentions", False)):
        refused.append("output_attentions")
    if refused:
        raise UnsupportedError(
            f"libattn cannot honour {' or '.join(refused)}: use attn_implementation='eager'"
        )


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if causal is None else causal)


def _read_layer(
    query: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
) -> tuple[torch.Tensor, PlanDesc, torch.Tensor | None]:
    """Q as [batch * tokens, heads, dim], the kind of layer, and its sinks."""
    scale, sinks = options.get("scaling"), options.get("s_aux")
    desc: PlanDesc = {
        "q_heads": query.shape[1],
        "kv_heads": value.shape[1],
        "dim_qk": query.shape[3],
        "dim_v": value.shape[3],
        "q_dtype": query.dtype,
        "kv_dtype": value.dtype,
        "scale": query.shape[3] ** -0.5 if scale is None else scale,
        "softcap": options.get("softcap") or 0.0,
    }
    q = query.transpose(1, 2).flatten(0, 1).contiguous()
    return q, desc, None if sinks is None else sinks.float()


def _packed(mask: Mask, options: dict[str, Any]) -> Mask:
    """Keeps apart the sequences that a data collator has listed, if it has."""
    offsets = options.get("cu_seq_lens_q")
    if offsets is None:
        return mask
    if offsets not in mask.shared:  # Tensors hash by identity.
        if not offsets.equal(options.get("cu_seq_lens_k", offsets)):
            raise UnsupportedError("libattn needs cu_seq_lens_q and cu_seq_lens_k to be equal")
        mask.shared[offsets] = mask.within_sequences(to_host(offsets))
    packed: Mask = mask.shared[offsets]
    return packed


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The attention interface of transformers. The inputs are [batch, heads, tokens, dim]."""
    _refuse_options(module, options)
    if options.get("cache") is not None:
        raise UnsupportedError("a paged cache needs attn_implementation='paged|libattn'")
    sizes = (query.shape[0], query.shape[2], key.shape[2])
    mask = attention_mask
    if mask is None:
        mask = implied_mask(*sizes, _is_causal(module, options), options.get("sliding_window") or 0)
    if not isinstance(mask, Mask):
        raise UnsupportedError("libattn cannot honour a custom attention mask: give a 2D one")
    made_for = (len(mask.kept), mask.q_length, mask.kept.shape[1])
    if made_for != sizes:
        raise UnsupportedError(
            f"the mask is for a batch, queries and keys of {made_for}, but the model passed {sizes}"
        )
    q, desc, sinks = _read_layer(query, value, options)
    out = attend_dense(q, key, value, _packed(mask, options), desc, sinks)
    return out.unflatten(0, sizes[:2]), None


def _paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The same interface in continuous batching, where all requests lie in one batch row."""
    _refuse_options(module, options)
    if options.get("cache") is None:
        raise UnsupportedError(
            "'paged|libattn' serves continuous batching alone: use attn_implementation='libattn'"
        )
    if attention_mask is not None or not _is_causal(module, options):
        raise UnsupportedError("in continuous batching, libattn serves only causal attention")
    q, desc, sinks = _read_layer(query, value, options)
    return attend_paged(module.layer_idx, q, key, value, options, desc, sinks)[None], None
