"""For the caches that a model's layers own: a builder that only passes vLLM's arrays on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla import compressor_utils
from vllm.v1.kv_cache_interface import AttentionSpec

from libattn._cache import Cache
from libattn._errors import UnsupportedError
from libattn._serving import CacheView, Plans, Steps, status_on
from libattn.vllm._device import current_device
from libattn.vllm._plans import capacities

Parts = Callable[[torch.Tensor], tuple[torch.Tensor, Any]]  # Finds K and V in a layer's pages.


class Kind:
    """The plans of like layers. Made with the model, their workspace counts among its memory."""

    def __init__(self, plan: type[Any], query_lens: tuple[int, ...], **desc: Any) -> None:
        self._plan, self._query_lens, self._desc = plan, query_lens, desc
        self._plans = Plans(current_device(), desc, query_lens, plan)

    def plans(self, **page_sizes: int) -> Plans:
        """vLLM settles its page sizes later, and they may not be the expected ones."""
        if not page_sizes.items() <= self._desc.items():
            self._desc |= page_sizes
            self._plans = Plans(current_device(), self._desc, self._query_lens, self._plan)
        return self._plans


_kinds: WeakValueDictionary[object, Kind] = WeakValueDictionary()


def kind_of(config: VllmConfig, plan: type[Any], **desc: Any) -> Kind:
    """Raises UnsupportedError if no kernel serves such a layer."""
    require_one_batch(config)
    desc |= capacities(config)
    query_lens = 1, max_decode_query_len(config), desc["max_tokens"]
    key = current_device(), plan, query_lens, *desc.items()
    return _kinds.get(key) or _kinds.setdefault(key, Kind(plan, query_lens, **desc))


def require(lacks: dict[str, object]) -> None:
    """`lacks` says of each thing that libattn lacks whether a layer needs it."""
    if needed := [name for name, is_needed in lacks.items() if is_needed]:
        raise UnsupportedError(f"libattn lacks {' and '.join(needed)}")


def require_one_batch(config: VllmConfig) -> None:
    """Like layers have one workspace, so two batches cannot be in them at once."""
    require({"micro-batches in this layer": config.parallel_config.use_ubatching})


def shards_keys(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    return bool(parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1)


@dataclass
class PagedBatch:
    steps: Steps
    page_table: torch.Tensor
    slot_mapping: torch.Tensor  # Where a row stands for several tokens, only the last has a slot.
    block_size: int  # The tokens that a page stands for.
    status: torch.Tensor
    views: dict[str, CacheView]  # By a layer's name. They go with the builder, as the cache does.
    shared: dict[str, Any] = field(default_factory=dict)  # What a layer leaves for later ones.

    def cache(self, name: str, pages: torch.Tensor, parts: Parts, **fp8: Any) -> Cache:
        view = self.views.get(name)
        if view is None or not view.shows(pages):
            view = self.views[name] = CacheView(pages, *parts(pages), **fp8)
        return view.cache

    def packed(self, name: str, pages: torch.Tensor) -> Cache:
        """`pages` is [pages, page_size, bytes of a row]."""
        return self.cache(
            name, pages, lambda rows: (rows.unsqueeze(2), None), row_format=pages.shape[2]
        )


def batch_of(name: str) -> Any:
    """The metadata of a layer, or None while vLLM measures the model's memory."""
    return (get_forward_context().attn_metadata or {}).get(name)


class PagedBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    batch_cls = PagedBatch

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._status = status_on(torch.empty(0, device=device).device)
        self._views: dict[str, CacheView] = {}
        self._ratio = int(kv_cache_spec.tokens_per_state)
        self.supports_draft_decode_metadata_update = self._ratio == 1
        tokens = capacities(vllm_config)["max_tokens"]
        # Graphs replay with this.
        self._slots = torch.empty(tokens, dtype=torch.int64, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedBatch:
        self._status.poll()
        common, table = common_attn_metadata, common_attn_metadata.block_table_tensor
        require({"a mask that is not causal in this layer": common.causal is not True})
        offsets = common.query_start_loc[: common.num_reqs + 1]
        lengths, slots = common.seq_lens[: common.num_reqs], common.slot_mapping
        if self._ratio > 1:
            rows, tokens = int(self.kv_cache_spec.num_states), slots.shape[0]
            slots = compressor_utils.get_compressed_slot_mapping(
                tokens, slots, offsets, lengths, table, rows, self._ratio, out=self._slots
            )
        steps = Steps(common.max_query_len, q_offsets=offsets, kv_lens=lengths)
        size, status = self.kv_cache_spec.block_size, self._status.record
        return self.batch_cls(steps, table, slots, size, status, self._views)

    def update_draft_decode_metadata(self, metadata: PagedBatch) -> None:
        metadata.steps.forget()


class PagedBackend(AttentionBackend):
    """Goes before the backend of vLLM's whose page sizes and layouts a cache keeps."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[PagedBuilder]:
        return PagedBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True
