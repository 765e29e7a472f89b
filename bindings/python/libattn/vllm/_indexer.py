"""A lightning indexer's scores and top-k, from FP8 queries and a cache of 132-byte rows."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from libattn._errors import InvalidArgumentError, UnsupportedError
from libattn._select import SelectPlan, SelectStep
from libattn.vllm._paged import PagedBatch, kind_of, require, shards_keys

_logger = init_logger("vllm.libattn")


class Indexer:
    """Stands in for `op`, the part of vLLM's indexer that needs DeepGEMM."""

    def __init__(self, op: Any, config: VllmConfig, **desc: Any) -> None:
        require(
            {
                "an indexer with context parallelism": shards_keys(config),
                "an indexer that shards its queries": getattr(op.k_cache, "use_shardq", False),
                "FP4 keys": op.use_fp4_cache,
                "Blackwell's scales of keys": mqa_logits_use_mx_scales(),
            }
        )
        self.name, self._keys = op.k_cache.prefix, op.k_cache
        self._kind = kind_of(
            config, SelectPlan, dim=op.head_dim, row_format=132, page_size=64, **desc
        )

    def step(self, batch: PagedBatch) -> SelectStep:
        plans = self._kind.plans(page_size=self._keys.kv_cache.shape[1])
        step: SelectStep = batch.steps.step(plans, self)
        return step

    def write(self, batch: PagedBatch, k: torch.Tensor) -> None:
        tokens = min(batch.slot_mapping.shape[0], k.shape[0])
        cache = batch.packed(self.name, self._keys.kv_cache)
        cache.write(batch.slot_mapping[:tokens], k[:tokens, None], status=batch.status)

    def select(
        self,
        batch: PagedBatch,
        step: SelectStep,
        q: torch.Tensor,
        weights: torch.Tensor,
        lists: torch.Tensor,
    ) -> None:
        step.run(
            q,
            batch.packed(self.name, self._keys.kv_cache),
            batch.page_table,
            weights=weights,
            indices=lists[: q.shape[0], None],
            status=batch.status,
        )


def adopt_indexer(
    op: Any,
    classes: tuple[type[Any], type[Any], type[Indexer]],
    config: VllmConfig,
    **desc: Any,
) -> bool:
    """Gives `op` our class, its cache our backend, and both our indexer. Says if it could."""
    op_class, backend, indexer_class = classes
    try:
        op.k_cache.indexer = op.indexer = indexer_class(op, config, **desc)
    except (InvalidArgumentError, UnsupportedError) as error:
        _logger.warning_once("vLLM's own kernels serve the indexer: %s", str(error))
        return False
    op.__class__ = op_class
    op.k_cache.get_attn_backend = lambda: backend
    _logger.info_once("libattn serves the indexer.")
    return True
