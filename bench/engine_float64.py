"""Makes vLLM's FLASH_ATTN backend attend in float64, to show how far exact attention is from it."""

from typing import Any

import torch

QUERIES_AT_ONCE = 512


def attend(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: list[int] | None,
    **others: Any,
) -> None:
    """It takes `flash_attn_varlen_func`'s keywords. It reads lengths, so no graph can hold it."""
    if not causal or others.get("softcap") or others.get("s_aux") is not None:
        raise NotImplementedError("Only causal attention, with no soft cap or sinks")
    starts, (_, page_size, kv_heads, _) = cu_seqlens_q.tolist(), k.shape
    for request, length in enumerate(seqused_k.tolist()):
        begin, end = starts[request : request + 2]
        pages = block_table[request, : -(-length // page_size)]
        keys, values = (cache[pages].flatten(0, 1)[:length].double() for cache in (k, v))
        positions = torch.arange(length, device=q.device)
        for first in range(begin, end, QUERIES_AT_ONCE):
            rows = torch.arange(first, min(first + QUERIES_AT_ONCE, end), device=q.device)
            behind = (rows + length - end)[:, None] - positions
            hidden = behind < 0
            if window_size and window_size[0] >= 0:
                hidden |= behind > window_size[0]
            queries = q[rows].double().unflatten(1, (kv_heads, -1))
            logits = torch.einsum("qhgd,khd->hgqk", queries, keys) * softmax_scale
            weights = logits.masked_fill_(hidden, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(out.dtype)


def replace_flash_attention() -> None:
    from vllm.v1.attention.backends import flash_attn

    flash_attn.flash_attn_varlen_func = attend
