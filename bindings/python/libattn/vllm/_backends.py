"""What the backend tells vLLM that it serves. Head sizes and types are for a plan to judge."""

from typing import Any, ClassVar

from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_layout import KVCacheLayout

from libattn.vllm._batch import Builder
from libattn.vllm._cache import CACHE_DTYPES, PACKED_LATENTS
from libattn.vllm._layer import Layer
from libattn.vllm._mla import MlaBuilder, MlaLayer
from libattn.vllm._sparse_mla import SparseMlaBuilder, SparseMlaLayer


class _Common(AttentionBackend):
    supported_kv_cache_dtypes = list(CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_combination(cls, *args: object, **keywords: object) -> str | None:
        return "libattn does not serve vLLM on ROCm" if current_platform.is_rocm() else None


class Dense(_Common):
    """Every layer that has its own K and V."""

    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """All of them. Long decode is fastest where a head's rows in a page lie together."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout is not KVCacheLayout.LBHNC))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class Mla(_Common, MLACommonBackend):
    """Multi-head latent attention."""

    @staticmethod
    def get_impl_cls() -> type[MlaLayer]:
        return MlaLayer

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, 64)  # A whole tile of keys, which is then one copy.


class SparseMla(_Common, MLACommonBackend):
    """MLA over the keys that an indexer chooses."""

    supported_kv_cache_dtypes = [*CACHE_DTYPES, PACKED_LATENTS]

    @staticmethod
    def get_impl_cls() -> type[SparseMlaLayer]:
        return SparseMlaLayer

    @staticmethod
    def get_builder_cls() -> type[SparseMlaBuilder]:
        return SparseMlaBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class Selector(Dense):
    """Lets the one name CUSTOM stand for all three backends, even within one model.

    vLLM has this class validate a layer, and next asks for the name of the class to load.
    """

    _chosen: ClassVar[type[_Common]] = Dense

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **layer: Any) -> list[str]:
        cls._chosen = Dense if not use_mla else SparseMla if layer["use_sparse"] else Mla
        return list(cls._chosen.validate_configuration(use_mla=use_mla, **layer))

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.__module__, cls._chosen.__qualname__
