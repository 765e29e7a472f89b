"""Moves RoPE into the cache write, for the models that leave SGLang a launch of its own for it."""

import logging
import os
import types
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding import RotaryEmbedding

from libattn._serving import Desc
from libattn.sglang import NAME

# These project, split, rotate, attend and project, and do nothing else.
_PLAIN_LAYERS = {
    ("sglang.srt.models.llama", "LlamaAttention"),
    ("sglang.srt.models.qwen2", "Qwen2Attention"),
}


def enable(runner: Any) -> None:
    backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
    if backends != {NAME} or os.environ.get("ATTN_SGLANG_FUSE_WRITE") == "0":
        return
    modules = [module for module in runner.model.modules() if _can_fuse(module)]
    for module in modules:
        module.attn.set_rope(module.rotary_emb)
        module.forward = types.MethodType(_forward, module)
    if modules:
        logging.getLogger(__name__).info(
            "libattn fused RoPE into the cache writes of %d layers", len(modules)
        )


def rotation(layer: Any, positions: torch.Tensor) -> Desc:
    """The arguments with which a write rotates as `layer` would have."""
    rope = layer.rotary_emb
    return {
        "rotary": "halves" if rope.is_neox_style else "interleaved",
        "cos_sin": rope.cos_sin_cache,
        "positions": positions,
    }


def _can_fuse(module: Any) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) not in _PLAIN_LAYERS or "forward" in vars(module):
        return False
    # A subclass that only makes another table has no forward methods of its own.
    rope = type(module.rotary_emb)
    methods = [name for name in dir(rope) if name.startswith("forward")]
    return issubclass(rope, RotaryEmbedding) and all(
        getattr(rope, name) is getattr(RotaryEmbedding, name, None) for name in methods
    )


def _forward(
    self: Any, positions: torch.Tensor, hidden_states: torch.Tensor, forward_batch: Any
) -> torch.Tensor:
    qkv, _ = self.qkv_proj(hidden_states)
    q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)
    output, _ = self.o_proj(self.attn(q, k, v, forward_batch, rope_positions=positions))
    return output
