"""Turns vLLM's description of a step into what a group of dense layers needs for it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from libattn._errors import UnsupportedError
from libattn._serving import FP8, Desc, Plans, Steps, status_on
from libattn.vllm._plans import capacities
from libattn.vllm._spans import Spans

ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

PlanTable = dict[tuple[str, torch.dtype], Plans]  # By a layer's name and its output's type.


@dataclass
class Batch:
    plans: PlanTable
    steps: Steps
    page_table: torch.Tensor
    slot_mapping: torch.Tensor  # vLLM's cross-attention replaces it, and writes there.
    status: torch.Tensor
    is_sharded: bool  # Whether this rank holds only its share of each request's keys.


class Builder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._layers = [layers[name] for name in layer_names]
        self._is_encoder = self._layers[0].attn_type in ENCODERS
        self._capacities = capacities(vllm_config)
        if chunk := getattr(self._layers[0], "attention_chunk_size", None):
            # vLLM makes a request of each chunk that holds a query.
            self._capacities["max_requests"] *= 2
            self._capacities["max_requests"] += self._capacities["max_tokens"] // chunk

        self._ranks, self._rank = get_dcp_world_size_and_rank(
            kv_cache_spec.dcp_sharded and not self._is_encoder
        )
        if self._ranks > 1 and (chunk or self._layers[0].attn_type != AttentionType.DECODER):
            raise UnsupportedError(
                "libattn does not shard chunked attention or cross-attention: "
                "set --decode-context-parallel-size to 1"
            )

        self._spans = None
        if vllm_config.model_config.is_mm_prefix_lm and not self._is_encoder:
            bounds = self._capacities
            self._spans = Spans(device, bounds["max_requests"], bounds["max_tokens"])
        self._status = status_on(torch.empty(0, device=device).device)
        self._tables: dict[bool, PlanTable] = {}  # By whether the batch is causal.

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> AttentionCGSupport:
        # For these models, vLLM does not say how long a mixed graph's queries may be.
        if vllm_config.model_config.is_encoder_decoder:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        self._status.poll()
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise UnsupportedError("libattn does not serve batches that are causal only in part")
        causal = common.causal and not self._is_encoder
        if causal not in self._tables:
            self._tables[causal] = self._make_plans(causal)

        q_offsets = _first(common.query_start_loc, common.num_reqs + 1)
        if self._is_encoder:
            steps = Steps(common.max_query_len, q_offsets=q_offsets, kv_offsets=q_offsets)
        else:
            spans = self._spans.update(common) if self._spans else None
            kv_lens = _first(common.seq_lens, common.num_reqs)
            steps = Steps(common.max_query_len, spans, q_offsets=q_offsets, kv_lens=kv_lens)
        return Batch(
            self._tables[causal],
            steps,
            common.block_table_tensor,
            common.slot_mapping,
            self._status.record,
            self._ranks > 1,
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        metadata.steps.forget()

    def _make_plans(self, causal: bool) -> PlanTable:
        config = self.vllm_config
        query_lens = 1, max_decode_query_len(config), self._capacities["max_tokens"]
        out_dtypes = [config.model_config.dtype]
        if config.compilation_config.pass_config.fuse_attn_quant and self._ranks == 1:
            out_dtypes.append(FP8)
        kinds: dict[tuple[Any, ...], Plans] = {}
        table: PlanTable = {}
        for layer in self._layers:
            for out_dtype in out_dtypes:
                desc = self._describe(layer, causal, out_dtype)
                if (kind := tuple(desc.items())) not in kinds:
                    kinds[kind] = Plans(self.device, desc, query_lens)
                table[layer.layer_name, out_dtype] = kinds[kind]
        return table

    def _describe(self, layer: Any, causal: bool, out_dtype: torch.dtype) -> Desc:
        desc: Desc = layer.impl.desc | self._capacities | {"causal": causal, "out_dtype": out_dtype}
        if not self._is_encoder:
            desc["page_size"] = self.kv_cache_spec.block_size
        if causal:
            desc["spans"] = self._spans is not None and layer.use_mm_prefix
        else:
            desc["window_right"] = desc["window"]
        if self._ranks > 1:
            desc |= {
                "q_heads": desc["q_heads"] * self._ranks,
                "out_dtype": torch.float32,
                "cp_size": self._ranks,
                "cp_rank": self._rank,
                "cp_interleave": self.vllm_config.parallel_config.cp_kv_cache_interleave_size,
            }
        return desc


def _first(array: torch.Tensor, count: int) -> torch.Tensor:
    return array if array.shape[0] == count else array[:count]
