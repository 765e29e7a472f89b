"""DeepSeek V4: its indexer, and one softmax over a window, compressed entries and a sink.

vLLM's own kernels compress the entries and write all three caches.
"""

import sys
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

from libattn._errors import InvalidArgumentError, UnsupportedError
from libattn._plan import Plan
from libattn.vllm import _paged
from libattn.vllm._indexer import Indexer, adopt_indexer
from libattn.vllm._lightning import LightningOp

_PAGE_TOKENS = 256  # Of the entries. It is the only size that vLLM's backend allows.
_logger = init_logger("vllm.libattn")


class KeysBatch(_paged.PagedBatch):
    max_seq_len = sys.maxsize  # Below some length vLLM would fill in the lists by itself.


class KeysBuilder(_paged.PagedBuilder):
    batch_cls = KeysBatch


class KeysBackend(_paged.PagedBackend, DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[KeysBuilder]:
        return KeysBuilder


class WindowBackend(_paged.PagedBackend, DeepseekSparseSWABackend):
    pass


class EntriesBackend(_paged.PagedBackend, DeepseekV4SparseMLABackend):
    pass


class V4Layer(DeepseekV4FlashMLAAttention):
    backend_cls = EntriesBackend
    kind: _paged.Kind

    def forward_mqa(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor
    ) -> None:
        name, pages = self.swa_cache_layer.prefix, self.swa_cache_layer.kv_cache
        if (window := _paged.batch_of(name)) is None:
            output.zero_()
            return
        steps, sizes, extra = window.steps, {"page_size": pages.shape[1]}, {}
        if self.compress_ratio > 1:
            # Like layers have their entries in one of vLLM's groups, and their windows in several.
            entries = _paged.batch_of(self.prefix)
            steps, sizes["extra_page_size"] = entries.steps, self.kv_cache.shape[1]
            extra["extra_cache"] = entries.packed(self.prefix, self.kv_cache)
            extra["extra_page_table"] = entries.page_table
        if self.indexer is not None:
            extra["block_indices"] = self.topk_indices_buffer[: q.shape[0], None]
        heads = self.n_local_heads  # vLLM pads them for FlashMLA.
        steps.step(self.kind.plans(**sizes), self).run(
            q[:, :heads],
            window.packed(name, pages),
            window.page_table,
            sinks=self.attn_sink.data[:heads],
            out=output[:, :heads],
            keep_padding=True,
            status=window.status,
            **extra,
        )


def _kind_of(layer: DeepseekV4FlashMLAAttention, config: VllmConfig) -> _paged.Kind:
    drafter, ratio = config.speculative_config, layer.compress_ratio
    _paged.require(
        {
            "images in its window": layer.max_image_tokens,
            "DSpark's drafts": drafter is not None and drafter.use_dspark(),
            "context parallelism for it": _paged.shards_keys(config),
        }
    )
    return _paged.kind_of(
        config,
        Plan,
        q_heads=layer.n_local_heads,
        kv_heads=1,
        dim_qk=layer.head_dim,
        q_dtype=config.model_config.dtype,
        row_format=584,
        scale=layer.scale,
        causal=True,
        window=layer.window_size,
        page_size=layer.swa_cache_layer.block_size,
        extra_ratio=ratio if ratio > 1 else 0,
        extra_page_size=_PAGE_TOKENS // ratio if ratio > 1 else 0,
        top_k=layer.indexer.topk_tokens if layer.indexer is not None else 0,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def adopt(layers: list[Any], config: VllmConfig) -> None:
    theirs = [layer for layer in layers if type(layer) is DeepseekV4FlashMLAAttention]
    try:
        kinds = [_kind_of(layer, config) for layer in theirs]
    except (InvalidArgumentError, UnsupportedError) as error:
        _logger.warning_once("vLLM's own kernels serve DeepSeek V4: %s", str(error))
        return
    for layer, kind in zip(theirs, kinds, strict=True):
        layer.__class__, layer.kind = V4Layer, kind
        layer.swa_cache_layer.backend_cls = WindowBackend
        _logger.info_once("libattn serves DeepSeek V4's attention.")
        if (indexer := layer.indexer) is not None and type(indexer.indexer_op) is SparseAttnIndexer:
            adopt_indexer(
                indexer.indexer_op,
                (LightningOp, KeysBackend, Indexer),
                config,
                q_heads=indexer.n_head,
                top_k=indexer.topk_tokens,
                ratio=layer.compress_ratio,
            )
