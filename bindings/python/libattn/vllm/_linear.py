"""What linear-attention layers share: one call does all that lies between their projections."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor

from libattn._errors import InvalidArgumentError, UnsupportedError
from libattn._recur import RecurPlan, State
from libattn._serving import Plans, Steps, backend_on, status_on
from libattn.vllm._device import current_device
from libattn.vllm._paged import batch_of, require, require_one_batch
from libattn.vllm._plans import capacities

_ROW_ALIGNMENT = 16  # On a GPU, in bytes.

_Base = Any if TYPE_CHECKING else object
_logger = init_logger("vllm.libattn")


class Schedules:
    """Like layers share these across vLLM's groups, since the workspace is large."""

    steps: Steps  # Of the batch that was built last.

    def __init__(self, query_lens: tuple[int, ...], **desc: Any) -> None:
        self.plans = Plans(current_device(), desc, query_lens, RecurPlan)
        self.dim_k, self.dim_v = desc["dim_k"], desc["dim_v"]
        self.widths = [desc["k_heads"] * self.dim_k] * 2 + [desc["v_heads"] * self.dim_v]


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


class LinearBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[LinearBuilder]:
        return LinearBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class LinearLayer(_Base):  # type: ignore[misc, valid-type]
    """Goes before one of vLLM's classes. A subclass can `describe` a layer of that class."""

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

    def recur(self, qkv: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        if (batch := batch_of(self.prefix)) is None:
            out.zero_()
            return
        if self._state is None:
            conv, recurrent = self.kv_cache
            rows = conv.transpose(1, 2) if is_conv_state_dim_first() else conv
            self._state = State(backend_on(conv.device), recurrent, rows, NULL_BLOCK_ID + 1)
        # A KDA row also holds a beta for each head, and a rank may have few of those.
        if qkv.stride(0) * qkv.element_size() % _ROW_ALIGNMENT:
            qkv = qkv.clone(memory_format=torch.contiguous_format)
        kind = self.schedules
        q, k, v = qkv.split(kind.widths, dim=1)
        kind.steps.step(kind.plans, self).run(
            q.unflatten(1, (-1, kind.dim_k)),
            k.unflatten(1, (-1, kind.dim_k)),
            v.unflatten(1, (-1, kind.dim_v)),
            self._state,
            batch.slots,
            a=a,
            b=b,
            a_log=self.A_log.data.view(-1),
            dt_bias=self.dt_bias.data.view(a.shape[1:]),
            conv_weight=self.conv1d.weight.data[:, 0],
            out=out,
            keep_padding=True,
            status=status_on(qkv.device).record,
            **batch.drafts,
        )


def _is_wanted() -> bool:
    value = os.environ.get("ATTN_VLLM_LINEAR") or "1"
    if value not in ("0", "1"):
        raise InvalidArgumentError(f"ATTN_VLLM_LINEAR is {value!r}, but must be 0 or 1")
    return value == "1"


def adopt(layers: list[Any], config: VllmConfig, theirs: type[Any], ours: type[Any]) -> list[Any]:
    """Gives our class to each layer of theirs that libattn can serve, and returns those."""
    if not _is_wanted() or not any(isinstance(layer, theirs) for layer in layers):
        return []
    schedules_for = functools.cache(Schedules)
    bounds, drafts = capacities(config), config.num_spec_tokens_for_verification
    dtype, adopted = config.model_config.dtype, []
    for layer in (layer for layer in layers if type(layer) is theirs):
        conv_dtype, state_dtype = layer.get_state_dtype()[:2]
        try:
            require({"a conv state in another type than the model's": conv_dtype != dtype})
            require_one_batch(config)
            layer.schedules = schedules_for(
                query_lens=(max_decode_query_len(config), bounds["max_tokens"]),
                max_requests=bounds["max_requests"],
                max_tokens=bounds["max_tokens"],
                max_draft_len=drafts + 1 if drafts else 0,
                dtype=dtype,
                state_dtype=state_dtype,
                batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
                **ours.describe(layer),
            )
        except (InvalidArgumentError, UnsupportedError) as error:
            _logger.warning_once("vLLM's own kernels serve the linear layers: %s", str(error))
            continue
        layer.__class__ = ours
        adopted.append(layer)
        _logger.info_once("libattn serves the linear layers.")
    return adopted
