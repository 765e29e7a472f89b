"""MiniMax M3's sparse layers: the indexer that chooses blocks, and attention over those.

One kernel of vLLM's has by then normed and rotated all heads, and written both caches.
"""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerBackend, MiniMaxM3IndexerImpl
from vllm.models.minimax_m3.common.sparse_attention import (
    MiniMaxM3SparseBackend,
    MiniMaxM3SparseImpl,
)

from libattn._plan import Plan
from libattn._select import SelectPlan
from libattn.vllm._cache import cache_dtype, keys_and_values
from libattn.vllm._paged import PagedBackend, batch_of, kind_of, require, shards_keys

_PAGE_SIZE = 128  # The only one that vLLM's backends allow.
_logger = init_logger("vllm.libattn")


class BlockKeysBackend(PagedBackend, MiniMaxM3IndexerBackend):
    pass


class BlockIndexer(MiniMaxM3IndexerImpl):
    indexer_backend_cls = BlockKeysBackend

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        config, keys = get_current_vllm_config(), self.index_cache
        require(
            {
                f"{self.indexer_kv_dtype} keys": keys.dtype != keys.query_dtype,
                f"blocks scored by their {self.score_type}": self.score_type != "max",
                "minimax_m3_indexer_cp": config.attention_config.minimax_m3_indexer_cp,
            }
        )
        self._kind = kind_of(
            config,
            SelectPlan,
            score_kind="block_max",
            q_heads=self.num_index_heads,
            dim=self.index_head_dim,
            q_dtype=keys.dtype,
            page_size=_PAGE_SIZE,
            top_k=self.topk_blocks,
            block_size=self.block_size,
            first_blocks=self.init_blocks,
            last_blocks=self.local_blocks,
        )

    def forward(self, index_query: torch.Tensor) -> None:
        name, pages = self.index_cache.prefix, self.index_cache.kv_cache
        if (batch := batch_of(name)) is None:
            return
        batch.steps.step(self._kind.plans(), self).run(
            index_query.unflatten(1, (self.num_index_heads, -1)),
            batch.cache(name, pages, lambda keys: (keys.unsqueeze(2),) * 2),
            batch.page_table,
            indices=self.topk_indices_buffer[: index_query.shape[0]],
            status=batch.status,
        )


class BlocksBackend(PagedBackend, MiniMaxM3SparseBackend):
    pass


class BlocksLayer(MiniMaxM3SparseImpl):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        config = get_current_vllm_config()
        require({"context parallelism for MiniMax M3": shards_keys(config)})
        dtype = config.model_config.dtype
        self._kind = kind_of(
            config,
            Plan,
            q_heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            dim_qk=self.head_size,
            q_dtype=dtype,
            kv_dtype=cache_dtype(self.kv_cache_dtype, dtype),
            scale=self.scale,
            causal=True,
            page_size=_PAGE_SIZE,
            top_k=self.topk_blocks,
            block_size=self.block_size,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )
        _logger.info_once("libattn serves MiniMax M3's indexer and sparse layers.")

    def forward(
        self, layer: Any, query: torch.Tensor, kv_cache: torch.Tensor, output: torch.Tensor
    ) -> torch.Tensor:
        if (batch := batch_of(layer.layer_name)) is None:
            return output.zero_()
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        batch.steps.step(self._kind.plans(), self).run(
            query.unflatten(1, (self.num_heads, -1)),
            batch.cache(layer.layer_name, kv_cache, keys_and_values, **scales),
            batch.page_table,
            block_indices=layer.topk_indices_buffer[: query.shape[0]],
            out=output.unflatten(1, (self.num_heads, -1)),
            keep_padding=True,
            status=batch.status,
        )
        return output


PATCHES = {
    "vllm.models.minimax_m3.common.indexer.select_indexer_impl_cls": lambda **_: BlockIndexer,
    "vllm.models.minimax_m3.nvidia.model.select_main_backend_and_impl_cls": (
        lambda **_: (BlocksBackend, BlocksLayer)
    ),
}
