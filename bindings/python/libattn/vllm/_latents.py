"""What dense and sparse MLA share: a cache of latents, its write, and a run over it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionMetadataBuilder

from libattn._errors import UnsupportedError
from libattn._plan import Step
from libattn._serving import FP8, CacheView, Desc, Plans
from libattn.vllm import _mla_prefill
from libattn.vllm._cache import PACKED_LATENTS, cache_dtype
from libattn.vllm._plans import capacities, require_served

_Base = Any if TYPE_CHECKING else object


class LatentLayer(_Base):  # type: ignore[misc, valid-type]
    """Goes before one of vLLM's MLA classes, among a layer's bases."""

    # Expanding a key costs as much as 170 queries save by not reading it as a latent.
    LONGEST_QUERY = 128

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, **layer: Any) -> None:
        for feature in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if layer.get(feature) is not None:
                raise UnsupportedError(f"libattn does not serve MLA with {feature} in vLLM")
        super().__init__(**layer)
        self.supports_quant_query_input = False  # Decode multiplies in 16 bits.
        self._kv_view_cache: CacheView | None = None  # vLLM resets this name as it frees a cache.
        # A GPU takes K in two parts if the first is a multiple of 128 bytes.
        is_ours = _mla_prefill.select(get_current_vllm_config())
        self._splits_keys = is_ours and self.qk_nope_head_dim % 64 == 0

    def describe(self, **fields: Any) -> None:
        dtype = get_current_vllm_config().model_config.dtype
        packed = self.kv_cache_dtype == PACKED_LATENTS
        self.desc: Desc = fields | {
            "q_heads": self.num_heads,
            "kv_heads": 1,
            "dim_qk": self.head_size,
            "dim_v": self.kv_lora_rank,
            "v_in_k": True,
            "q_dtype": dtype,
            "kv_dtype": FP8 if packed else cache_dtype(self.kv_cache_dtype, dtype),
            "row_format": 656 if packed else 0,
            "scale": self.scale,
        }
        require_served(**self.desc, page_size=64, max_query_len=1)

    def view(self, pages: torch.Tensor, k_scale: torch.Tensor) -> CacheView:
        """`pages` is [pages, page_size, head_size], or has a packed row's bytes."""
        view = self._kv_view_cache
        if view is None or not view.shows(pages):
            k = pages.unsqueeze(2)
            if row_format := self.desc["row_format"]:
                view = CacheView(pages, k, None, row_format=row_format, dim_qk=self.head_size)
            else:
                view = CacheView(pages, k, k[..., : self.kv_lora_rank], k_scale=k_scale)
            self._kv_view_cache = view
        return view

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        tokens = min(slot_mapping.numel(), kv_c_normed.shape[0])
        view = self.view(kv_cache, k_scale)
        view.cache.write(
            slot_mapping.flatten()[:tokens],
            kv_c_normed[:tokens, None],
            k_rope=k_pe[:tokens].view(tokens, 1, k_pe.shape[-1]) if k_pe.shape[-1] else None,
            status=view.status,
        )

    def attend(
        self,
        step: Step,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        view: CacheView,
        page_table: torch.Tensor,
        **args: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, q_rope = q if isinstance(q, tuple) else (q, None)
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = step.run(
            q,
            view.cache,
            page_table,
            q_rope=q_rope if self.qk_rope_head_dim else None,
            lse=lse,
            keep_padding=lse is None,
            status=view.status,
            **args,
        )
        return out, lse

    def _concat_k_nope_k_pe(self, k_nope: torch.Tensor, k_pe: torch.Tensor) -> _mla_prefill.Keys:
        """vLLM hands the result to the prefill backend, and libattn's needs no copy."""
        if self._splits_keys and self.qk_rope_head_dim:
            return k_nope, k_pe.expand(*k_nope.shape[:2], -1)
        return super()._concat_k_nope_k_pe(k_nope, k_pe)


def plans_by_layer(
    builder: AttentionMetadataBuilder, layer_names: list[str], query_lens: Iterable[int]
) -> dict[str, Plans]:
    """For each of a builder's layers, by name. Those of one kind share theirs."""
    config = builder.vllm_config
    kinds: dict[tuple[Any, ...], Plans] = {}
    plans = {}
    for name in layer_names:
        layer = config.compilation_config.static_forward_context[name].impl
        desc = layer.desc | capacities(config)
        desc |= {"causal": True, "page_size": builder.kv_cache_spec.block_size}
        if builder.dcp_world_size > 1:
            desc |= {
                "q_heads": desc["q_heads"] * builder.dcp_world_size,
                "cp_size": builder.dcp_world_size,
                "cp_rank": layer.dcp_rank,
                "cp_interleave": builder.cp_kv_cache_interleave_size,
            }
        if (kind := tuple(desc.items())) not in kinds:
            kinds[kind] = Plans(builder.device, desc, query_lens)
        plans[name] = kinds[kind]
    return plans
