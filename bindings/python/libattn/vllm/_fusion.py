"""Moves a layer's norms and RoPE into its cache write, as vLLM compiles the model.

vLLM's own passes for this run on ROCm only, and copy Q. So the graph is rewritten here, just before
vLLM cuts it into pieces. The fused write then lies between two pieces, as the plain one does, and
may change Q in place.
"""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from vllm.compilation.backends import VllmBackend
from vllm.config import CompilationMode, VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from libattn.vllm import _rewrite

_PLAIN_WRITE, _FUSED_WRITE = "vllm::unified_kv_cache_update", "libattn_vllm::write"
_logger = init_logger("vllm.libattn")


def _write(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_name: LayerNameType,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    rotary: str,
    norm_eps: float | None,
    q_norm: str | None,
    q_norm_weight: torch.Tensor | None,
    k_norm: str | None,
    k_norm_weight: torch.Tensor | None,
    v_norm: str | None,
    v_norm_weight: torch.Tensor | None,
) -> None:
    _, layer, pages, slots = get_attention_context(_resolve_layer_name(layer_name))
    if pages.numel() == 0:  # There is no cache yet, so nothing will read Q.
        return
    tokens = q.shape[0]
    if slots is None or slots.shape[0] != tokens:
        slots = _padded(slots, positions, tokens)
    view = layer.impl.view(layer, pages)
    view.cache.write(
        slots,
        k,
        v,
        q=q,
        rotary=rotary,
        cos_sin=cos_sin,
        positions=positions if positions.shape[0] == tokens else positions[:tokens],
        norm_eps=norm_eps,
        q_norm=q_norm,
        q_norm_weight=q_norm_weight,
        k_norm=k_norm,
        k_norm_weight=k_norm_weight,
        v_norm=v_norm,
        v_norm_weight=v_norm_weight,
        status=view.status,
    )


def _padded(slots: torch.Tensor | None, like: torch.Tensor, tokens: int) -> torch.Tensor:
    """A slot for each token. Q is rotated even where K and V are not stored."""
    if slots is None:
        return like.new_full((tokens,), -1)
    return torch.nn.functional.pad(slots, (0, tokens - slots.shape[0]), value=-1)


_library = torch.library.Library("libattn_vllm", "DEF")
direct_register_custom_op("write", _write, ["q"], lambda *args: None, _library)


def enable(config: VllmConfig) -> None:
    """Asks for the rewrite, if this engine compiles in pieces. Call it as the model is built."""
    compilation = config.compilation_config
    cuts = compilation.splitting_ops or []
    if (
        _PLAIN_WRITE in cuts
        and _FUSED_WRITE not in cuts
        and compilation.mode == CompilationMode.VLLM_COMPILE
        and not compilation.use_inductor_graph_partition
        and os.environ.get("ATTN_VLLM_FUSE_WRITE") != "0"
    ):
        cuts.append(_FUSED_WRITE)
        if isinstance(config.additional_config, dict):  # It is in the key of compiled models.
            config.additional_config["libattn_fusion"] = _digest()
        _hook_into_compiler()


def _digest() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def _is_wanted(config: VllmConfig) -> bool:
    # The graph does not say whose layer a write is, and others may read the K that is not rotated.
    layers = get_layers_from_vllm_config(config, Attention).values()
    return _FUSED_WRITE in (config.compilation_config.splitting_ops or ()) and all(
        getattr(layer.impl, "reads_only_its_cache", False) for layer in layers
    )


@functools.cache
def _hook_into_compiler() -> None:
    compile_graph = VllmBackend.__call__

    @functools.wraps(compile_graph)
    def rewrite_and_compile(self: VllmBackend, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        if _is_wanted(self.vllm_config):
            counts = _rewrite.fuse_writes(graph, torch.ops.libattn_vllm.write.default)
            _logger.info(
                "libattn fused RoPE into the cache writes of %d layers, and norms into %d.", *counts
            )
        return compile_graph(self, graph, inputs)

    VllmBackend.__call__ = rewrite_and_compile
