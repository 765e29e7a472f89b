"""The Gated DeltaNet layers of Qwen3-Next and Qwen3.5: one call for all between the projections."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
    QwenGDNAttentionBackend,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor

from libattn._errors import InvalidArgumentError, UnsupportedError
from libattn._recur import RecurPlan, State
from libattn._serving import Desc, Plans, Steps, backend_on, status_on
from libattn.vllm._device import current_device
from libattn.vllm._plans import capacities

_logger = init_logger("vllm.libattn")


class Schedules:
    """Like layers share these across vLLM's groups, since the workspace is large."""

    steps: Steps  # Of the batch that was built last.

    def __init__(self, query_lens: tuple[int, ...], **desc: Any) -> None:
        self.plans = Plans(current_device(), desc, query_lens, RecurPlan)


@dataclass
class LinearBatch:
    slots: torch.Tensor
    drafts: dict[str, torch.Tensor]


class LinearBuilder(GDNAttentionMetadataBuilder):
    """vLLM tells only builders of this class how many draft tokens it has accepted."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        layers = self.compilation_config.static_forward_context
        self._schedules = {layers[name].schedules for name in self.layer_names}
        # Graphs replay with these.
        requests = self.vllm_config.scheduler_config.max_num_seqs
        zeros = functools.partial(torch.zeros, device=self.device)
        self._slots = zeros(requests, self.num_spec + 1, dtype=torch.int32)
        self._accepted = zeros(requests, dtype=torch.int32)
        self._is_draft = zeros(requests, dtype=torch.bool)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> LinearBatch:
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        lengths = common.seq_lens[:requests]
        for each in self._schedules:
            offsets = common.query_start_loc[: requests + 1]
            each.steps = Steps(common.max_query_len, q_offsets=offsets, kv_lens=lengths)

        caches_prefixes = self.vllm_config.cache_config.enable_prefix_caching
        table = common.block_table_tensor[:requests]
        table = mamba_get_block_table_tensor(
            table, lengths, self.kv_cache_spec, caches_prefixes, self.num_speculative_blocks
        )
        slots = self._slots[:requests].copy_(table[:, : self.num_spec + 1])
        if not self.use_spec_decode:
            return LinearBatch(slots, {})
        accepted, is_draft = self._accepted[:requests], self._is_draft[:requests]
        if num_accepted_tokens is None or num_decode_draft_tokens_cpu is None:
            is_draft.zero_()
        else:
            accepted.copy_(num_accepted_tokens)
            is_draft.copy_(async_tensor_h2d(num_decode_draft_tokens_cpu >= 0, device=self.device))
        return LinearBatch(slots, {"accepted": accepted, "is_draft": is_draft})

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> LinearBatch:
        return self.build(0, common_attn_metadata)


class LinearBackend(QwenGDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[LinearBuilder]:
        return LinearBuilder


class LinearLayer(QwenGatedDeltaNetAttention):
    schedules: Schedules
    _pages: Sequence[torch.Tensor] = ()
    _state: State | None = None

    def get_attn_backend(self) -> type[LinearBackend]:
        return LinearBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """A call stores only its last state, so the scheduler must cut prompts where it caches."""

    @property
    def kv_cache(self) -> Sequence[torch.Tensor]:
        return self._pages

    @kv_cache.setter
    def kv_cache(self, pages: Sequence[torch.Tensor]) -> None:
        """vLLM also frees a cache in this way, and the view must not keep it alive."""
        self._pages, self._state = pages, None

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None:  # vLLM is measuring its memory.
            core_attn_out.zero_()
            return
        if self._state is None:
            conv, recurrent = self.kv_cache
            rows = conv.transpose(1, 2) if is_conv_state_dim_first() else conv
            self._state = State(backend_on(conv.device), recurrent, rows, NULL_BLOCK_ID + 1)
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        q, k, v = mixed_qkv.split([keys, keys, values], dim=1)
        self.schedules.steps.step(self.schedules.plans, self).run(
            q.unflatten(1, (-1, self.head_k_dim)),
            k.unflatten(1, (-1, self.head_k_dim)),
            v.unflatten(1, (-1, self.head_v_dim)),
            self._state,
            batch.slots,
            a=a,
            b=b,
            a_log=self.A_log.data,
            dt_bias=self.dt_bias.data,
            conv_weight=self.conv1d.weight.data[:, 0],
            out=core_attn_out,
            keep_padding=True,
            status=status_on(mixed_qkv.device).record,
            **batch.drafts,
        )


def describe(layer: QwenGatedDeltaNetAttention, config: VllmConfig) -> Desc:
    dtype = config.model_config.dtype
    conv_dtype, state_dtype = layer.get_state_dtype()[:2]
    lacks = {
        "ReplaySSM": layer.use_replayssm,
        "a beta of up to 2": layer.beta_scale != 1,
        f"the activation {layer.activation}": layer.activation not in ("silu", "swish"),
        "a conv state in another type than the model's": conv_dtype != dtype,
    }
    if any(lacks.values()):
        raise UnsupportedError(f"libattn lacks {' and '.join(filter(lacks.get, lacks))}")
    bounds, drafts = capacities(config), config.num_spec_tokens_for_verification
    return {
        "query_lens": (max_decode_query_len(config), bounds["max_tokens"]),
        "max_requests": bounds["max_requests"],
        "max_tokens": bounds["max_tokens"],
        "max_draft_len": drafts + 1 if drafts else 0,
        "k_heads": layer.num_k_heads // layer.tp_size,
        "v_heads": layer.num_v_heads // layer.tp_size,
        "dim_k": layer.head_k_dim,
        "dim_v": layer.head_v_dim,
        "conv_width": layer.conv_kernel_size,
        "dtype": dtype,
        "state_dtype": state_dtype,
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }


def adopt_layers(config: VllmConfig) -> None:
    """Takes over the model's linear layers. They may be built before vLLM asks for any backend."""
    schedules_for = functools.cache(Schedules)
    for layer in config.compilation_config.static_forward_context.values():
        if type(layer) is not QwenGatedDeltaNetAttention:
            continue
        try:
            layer.schedules = schedules_for(**describe(layer, config))
        except (InvalidArgumentError, UnsupportedError) as error:
            _logger.warning_once("vLLM's own kernels serve the linear layers: %s", str(error))
            continue
        layer.__class__ = LinearLayer
        layer.enable_fused_gdn_spec_decode = False
        _logger.info_once("libattn serves the linear layers.")
