"""Dense MLA, where short queries read the latents in the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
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
from libattn._serving import Plans, Steps, status_on
from libattn.vllm._latents import LatentLayer, plans_by_layer


@dataclass
class MlaDecode(MLACommonDecodeMetadata):
    plans: dict[str, Plans]  # By a layer's name.
    steps: Steps


class MlaBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = LatentLayer.LONGEST_QUERY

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
        self._plans = plans_by_layer(self, layer_names, query_lens)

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


class MlaLayer(LatentLayer, MLACommonImpl):
    def __init__(self, **layer: Any) -> None:
        if layer.get("indexer") is not None:
            raise UnsupportedError("libattn does not serve dense MLA with an indexer in vLLM")
        super().__init__(**layer)
        self.describe()

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: MLAAttention,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        decode: MlaDecode = attn_metadata.decode
        step = decode.steps.step(decode.plans[layer.layer_name], self)
        view = self.view(kv_c_and_k_pe_cache, layer._k_scale)
        return self.attend(step, q, view, decode.block_table)
