"""Token-sparse MLA, over the positions that the model's indexer has chosen for each token."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from libattn._serving import Plans, Steps, status_on
from libattn.vllm._latents import LatentLayer, plans_by_layer
from libattn.vllm._plans import capacities


@dataclass
class SparseBatch(SparseMLACommonMetadata):
    plans: dict[str, Plans] = field(init=False)  # By a layer's name.
    all_requests: Steps = field(init=False)
    decodes: Steps = field(init=False)  # For when vLLM expands the others, as they see every key.


class SparseMlaBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseBatch
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(
            LatentLayer.LONGEST_QUERY, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self._status = status_on(torch.empty(0, device=device).device)
        self._plans = plans_by_layer(self, layer_names, [capacities(vllm_config)["max_tokens"]])

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseBatch:
        self._status.poll()
        common = common_attn_metadata
        batch: SparseBatch = super().build(common_prefix_len, common, fast_build)
        batch.plans = self._plans
        batch.all_requests, batch.decodes = (
            Steps(
                common.max_query_len,
                q_offsets=common.query_start_loc[: requests + 1],
                kv_lens=common.seq_lens[:requests],
            )
            for requests in (common.num_reqs, batch.num_decodes)
        )
        return batch

    def update_draft_decode_metadata(self, metadata: SparseBatch) -> None:
        metadata.all_requests.forget()

    def _build_req_id_per_token(self, common: CommonAttentionMetadata) -> None:
        """Only those need it who turn positions into slots before they attend."""


class SparseMlaLayer(LatentLayer, SparseMLACommonImpl):
    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.index_group = None  # It would make slots of the positions.
        self.masked_mha_available = False
        self.describe(top_k=self.topk_indices_buffer.shape[1], block_size=1)
        if self.desc["row_format"] and not self.qk_rope_head_dim:
            self.supports_dense_mha_prefill = False  # vLLM would gather a RoPE part too.

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: SparseBatch,
        layer: MLAAttention,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        batch = attn_metadata
        tokens = (q[0] if isinstance(q, tuple) else q).shape[0]
        steps = batch.decodes if tokens < batch.num_actual_tokens else batch.all_requests
        return self.attend(
            steps.step(batch.plans[layer.layer_name], self),
            q,
            self.view(kv_c_and_k_pe_cache, layer._k_scale),
            batch.block_table,
            block_indices=self.topk_indices_buffer[:tokens, None],
        )
