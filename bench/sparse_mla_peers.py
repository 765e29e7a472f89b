"""FlashMLA's sparse kernels. Lists reach them as slots, and their schedule is made beforehand."""

import math
from collections.abc import Callable
from typing import Any

import torch
import vllm_package
from peer_inputs import FP8, Layers, filled, layers_for, normal, packed, page_table

PAGE, LATENT, ROPE, SCALE = 64, 512, 64, 192**-0.5


def _flashmla() -> Any:
    vllm_package.load("_flashmla_C")
    return torch.ops._flashmla_C


def _slots(requests: int, queries: int, keys: int, top_k: int) -> torch.Tensor:
    """[requests, queries, top_k], of keys that each query draws from its request's pages."""
    pages = page_table(requests, keys // PAGE)
    in_order = pages[..., None] * PAGE + torch.arange(PAGE, device=pages.device)
    drawn = torch.rand(requests, queries, keys, device=pages.device).topk(top_k).indices
    return in_order.view(requests, 1, keys).expand(-1, queries, -1).gather(2, drawn).int()


def _pages_of_656(pages: int) -> torch.Tensor:
    lead = pages, PAGE, 1
    scales = filled(1, *lead, LATENT // 128, dtype=torch.float32)
    return packed(normal(*lead, LATENT, dtype=FP8), scales, normal(*lead, ROPE))


def _pages_of_584(pages: int) -> torch.Tensor:
    """A page has its rows' values, then their scales, and a gap up to a whole row of values."""
    values = packed(normal(pages, PAGE, LATENT - ROPE, dtype=FP8), normal(pages, PAGE, ROPE))
    width = values.shape[-1]
    ones = filled(127, pages, math.ceil(PAGE * 8 / width) * width, dtype=torch.uint8)  # In UE8M0.
    return packed(values.flatten(1), ones)[:, : PAGE * 584].view(pages, PAGE, 1, 584)


def _decode(layers: int, q: torch.Tensor, tensors: Callable[[int], dict[str, Any]]) -> Layers:
    decode = _flashmla().sparse_decode_fwd
    unused = "topk_length", "attn_sink", "extra_kv", "extra_indices", "extra_topk_length"
    common = dict.fromkeys(unused) | {"q": q, "d_v": LATENT}
    each = [common | tensors(layer) for layer in range(layers)]
    *_, schedule, splits = decode(**each[0], tile_scheduler_metadata=None, num_splits=None)
    return Layers(
        lambda i: decode(**each[i], tile_scheduler_metadata=schedule, num_splits=splits)[0], layers
    )


def over_fp8(requests: int, queries: int, keys: int, heads: int, top_k: int) -> Layers:
    """DeepSeek V3.2's decode, over 656-byte rows."""
    slots = _slots(requests, queries, keys, top_k)
    return _decode(
        layers_for(slots.numel() * 656),
        normal(requests, queries, heads, LATENT + ROPE),
        lambda _: {
            "kv": _pages_of_656(requests * keys // PAGE),
            "indices": slots,
            "sm_scale": SCALE,
        },
    )


def over_two_caches(
    requests: int, queries: int, entries: int, heads: int, top_k: int, window: int
) -> Layers:
    """DeepSeek V4's decode: a window and the top of the compressed entries, with sinks."""
    recent = _slots(requests, queries, window, window)
    chosen, sinks = _slots(requests, queries, entries, top_k), normal(heads, dtype=torch.float32)
    return _decode(
        layers_for((recent.numel() + chosen.numel()) * 584),
        normal(requests, queries, heads, LATENT),
        lambda _: {
            "kv": _pages_of_584(requests * window // PAGE),
            "indices": recent,
            "extra_kv": _pages_of_584(requests * entries // PAGE),
            "extra_indices": chosen,
            "attn_sink": sinks,
            "sm_scale": LATENT**-0.5,
        },
    )


def over_bf16(requests: int, queries: int, keys: int, heads: int, top_k: int) -> Layers:
    """Its prefill kernel, which also serves decode when the cache is in bf16."""
    prefill, dim = _flashmla().sparse_prefill_fwd, LATENT + ROPE
    q = normal(requests * queries, heads, dim)
    slots = _slots(requests, queries, keys, top_k).view(-1, 1, top_k)
    caches = [normal(requests * keys, 1, dim) for _ in range(layers_for(slots.numel() * dim * 2))]
    return Layers(
        lambda i: prefill(q, caches[i], slots, SCALE, LATENT, None, None, None)[0], len(caches)
    )
