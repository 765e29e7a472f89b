"""Multi-head latent attention: the write, and decode over the latents in the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from libattn._errors import UnsupportedError
from libattn.vllm import _mla_prefill
from libattn.vllm._cache import CacheView, cache_dtype
from libattn.vllm._device import status_on
from libattn.vllm._plans import Desc, Plans, Steps, capacities, require_served


@dataclass
class MlaDecode(MLACommonDecodeMetadata):
    plans: dict[str, Plans]  # By a layer's name.
    steps: Steps


class MlaBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Expanding a key costs as much as 170 queries save by not reading it as a latent.
    reorder_batch_threshold = 128

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        self._status = status_on(torch.empty(0, device=device).device)
        query_lens = 1, max_decode_query_len(vllm_config), self.reorder_batch_threshold
        kinds: dict[tuple[Any, ...], Plans] = {}
        self._plans: dict[str, Plans] = {}
        for name in layer_names:
            desc = self._describe(vllm_config.compilation_config.static_forward_context[name].impl)
            if (kind := tuple(desc.items())) not in kinds:
                kinds[kind] = Plans(device, desc, query_lens)
            self._plans[name] = kinds[kind]

    def _describe(self, layer: "MlaLayer") -> Desc:
        desc = layer.desc | capacities(self.vllm_config)
        desc |= {"causal": True, "page_size": self.kv_cache_spec.block_size}
        if self.dcp_world_size > 1:
            desc |= {
                "q_heads": desc["q_heads"] * self.dcp_world_size,
                "cp_size": self.dcp_world_size,
                "cp_rank": layer.dcp_rank,
                "cp_interleave": self.cp_kv_cache_interleave_size,
            }
        return desc

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata:
        self._status.poll()
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: torch.Tensor | None,
        **unused: object,
    ) -> MlaDecode:
        all_ranks = dcp_tot_seq_lens_device
        kv_lens = seq_lens_device if all_ranks is None else all_ranks
        steps = Steps(max_query_len, q_offsets=query_start_loc_device, kv_lens=kv_lens)
        return MlaDecode(block_table_tensor, seq_lens_device, all_ranks, self._plans, steps)


class MlaLayer(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, **layer: Any) -> None:
        for feature in ("alibi_slopes", "sliding_window", "logits_soft_cap", "indexer"):
            if layer.get(feature) is not None:
                raise UnsupportedError(f"libattn does not serve MLA with {feature} in vLLM")
        super().__init__(**layer)
        config = get_current_vllm_config()
        dtype = config.model_config.dtype
        self.supports_quant_query_input = False  # Decode multiplies in 16 bits.
        self._kv_view_cache: CacheView | None = None  # vLLM resets this name as it frees a cache.
        self.desc: Desc = {
            "q_heads": self.num_heads,
            "kv_heads": 1,
            "dim_qk": self.head_size,
            "dim_v": self.kv_lora_rank,
            "v_in_k": True,
            "q_dtype": dtype,
            "kv_dtype": cache_dtype(self.kv_cache_dtype, dtype),
            "scale": self.scale,
        }
        require_served(**self.desc, page_size=64, max_query_len=1)
        # A GPU takes K in two parts if the first is a multiple of 128 bytes.
        self._splits_keys = _mla_prefill.select(config) and self.qk_nope_head_dim % 64 == 0

    def _view(self, pages: torch.Tensor, k_scale: torch.Tensor) -> CacheView:
        """`pages` is [pages, page_size, head_size]."""
        view = self._kv_view_cache
        if view is None or not view.shows(pages):
            k = pages.unsqueeze(2)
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
        view = self._view(kv_cache, k_scale)
        view.cache.write(
            slot_mapping.flatten()[:tokens],
            kv_c_normed[:tokens, None],
            k_rope=k_pe[:tokens].view(tokens, 1, k_pe.shape[-1]) if k_pe.shape[-1] else None,
            status=view.status,
        )

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: MLAAttention,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        decode: MlaDecode = attn_metadata.decode
        q, q_rope = q if isinstance(q, tuple) else (q, None)
        view = self._view(kv_c_and_k_pe_cache, layer._k_scale)
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = decode.steps.step(decode.plans[layer.layer_name], self).run(
            q,
            view.cache,
            decode.block_table,
            q_rope=q_rope if self.qk_rope_head_dim else None,
            lse=lse,
            keep_padding=lse is None,
            status=view.status,
        )
        return out, lse

    def _concat_k_nope_k_pe(self, k_nope: torch.Tensor, k_pe: torch.Tensor) -> _mla_prefill.Keys:
        """vLLM hands the result to the prefill backend, and libattn's needs no copy."""
        if self._splits_keys and self.qk_rope_head_dim:
            return k_nope, k_pe.expand(*k_nope.shape[:2], -1)
        return super()._concat_k_nope_k_pe(k_nope, k_pe)
