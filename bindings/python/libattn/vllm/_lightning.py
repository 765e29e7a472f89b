"""The indexer of DeepSeek V3.2 and GLM-5."""

import sys
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer, sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from libattn.vllm._indexer import Indexer, adopt_indexer
from libattn.vllm._paged import PagedBackend, batch_of

# vLLM would refuse to build an indexer without it.
PATCHES = {"vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm": lambda: True}

_THEIR_OP, _OUR_OP = "vllm::sparse_attn_indexer", "libattn_vllm::select"


class KeysBackend(PagedBackend, DeepseekV32IndexerBackend):
    pass


@eager_break_during_capture
def _select(
    q: torch.Tensor,
    k: torch.Tensor | None,
    weights: torch.Tensor,
    lists: torch.Tensor,
    cache_name: LayerNameType,
) -> None:
    name = _resolve_layer_name(cache_name)
    if (batch := batch_of(name)) is None:
        return
    indexer: Indexer = get_forward_context().no_compile_layers[name].indexer
    if k is not None:
        indexer.write(batch, k)
    indexer.select(batch, indexer.step(batch), q, weights, lists)


_library = torch.library.Library("libattn_vllm", "FRAGMENT")
direct_register_custom_op("select", _select, ["lists"], lambda *args: None, _library)


class LightningOp(SparseAttnIndexer):
    def forward(
        self,
        hidden_states: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor | None,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        lists, name = self.topk_indices_buffer, _encode_layer_name(self.k_cache.prefix)
        k = None if self.skip_k_cache_insert else k
        torch.ops.libattn_vllm.select(q, k, weights, lists, name)
        return lists


def _select_or_pass_on(*args: Any, **keywords: Any) -> None:
    """For vLLM's fused layer, which stores the keys with the latents and then calls a function."""
    name, q, weights, lists = args[1], args[3], args[6], args[13]
    if hasattr(get_forward_context().no_compile_layers[name], "indexer"):
        _select(q, None, weights, lists, name)
    else:
        sparse_attn_indexer(*args, **keywords)


def adopt(layers: list[Any], config: VllmConfig) -> None:
    fused = sys.modules.get("vllm.models.deepseek_v32.attention")
    theirs = deepseek_v2.Indexer, fused and fused.DeepseekV32Indexer
    cuts = config.compilation_config.splitting_ops or []
    for layer in layers:
        if type(layer) not in theirs or type(op := layer.indexer_op) is not SparseAttnIndexer:
            continue
        classes = LightningOp, KeysBackend, Indexer
        if adopt_indexer(op, classes, config, q_heads=layer.n_head, top_k=op.topk_tokens):
            if fused:
                vars(fused)["sparse_attn_indexer"] = _select_or_pass_on
            if _THEIR_OP in cuts and _OUR_OP not in cuts:
                cuts.append(_OUR_OP)
