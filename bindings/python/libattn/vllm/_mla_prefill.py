"""MLA's prefill, over the K and V that vLLM has expanded from the latents."""

from typing import Any, TypeAlias

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonPrefillMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from libattn._plan import Step
from libattn._serving import Desc, Plans, Steps, status_on
from libattn.vllm._plans import capacities, require_served

Keys: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # Whole, or the RoPE part apart.


def select(config: VllmConfig) -> bool:
    """Makes libattn the prefill backend unless the user named another. Returns whether it is."""
    custom, attention = MLAPrefillBackendEnum.CUSTOM, config.attention_config
    if attention.mla_prefill_backend in (None, custom) and not custom.is_overridden():
        register_mla_prefill_backend(custom, f"{__name__}.{Prefill.__name__}")
    is_ours = custom.is_overridden() and custom.get_class() is Prefill
    if is_ours and attention.mla_prefill_backend is None:
        attention.mla_prefill_backend = custom
    return bool(is_ours and attention.mla_prefill_backend is custom)


class Prefill(MLAPrefillBackend):
    """New tokens attend to each other, and then to each chunk of their context. vLLM merges."""

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self._desc: Desc = {
            "q_heads": self.num_heads,
            "dim_qk": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "dim_v": self.v_head_dim,
            "q_dtype": self.vllm_config.model_config.dtype,
            "scale": self.scale,
        }
        require_served(**self._desc)
        self._plans: dict[bool, Plans] = {}  # By causality. Only a builder's copy makes them.

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: MLACommonPrefillMetadata) -> None:
        super().prepare_metadata(prefill_metadata)
        offsets, context = prefill_metadata.query_start_loc, prefill_metadata.chunked_context
        if not self._plans:
            desc = self._desc | capacities(self.vllm_config)
            for causal in (True, False):
                plans = Plans(offsets.device, desc | {"causal": causal}, [desc["max_tokens"]])
                self._plans[causal] = plans
        self._new_tokens = Steps(
            prefill_metadata.max_query_len, q_offsets=offsets, kv_offsets=offsets
        )
        self._chunks = [
            Steps(
                chunk.max_query_len, q_offsets=chunk.query_start_loc, kv_offsets=chunk.cu_seq_lens
            )
            for chunk in (context.chunks if context else ())
        ]

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: Keys,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        out, lse = _run(self._new_tokens.step(self._plans[True]), q, k, v, out)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self,
        chunk: MLACommonPrefillMetadata.ContextChunk,
        q: torch.Tensor,
        k: Keys,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _run(self._chunks[chunk.index].step(self._plans[False]), q, k, v, out)


def _run(
    step: Step, q: torch.Tensor, k: Keys, v: torch.Tensor, out: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, and the LSE as vLLM lays it out: [heads, tokens]."""
    parts: dict[str, Any] = {"q": q, "k": k}
    if isinstance(k, tuple):
        q_nope, q_rope = q.split([each.shape[-1] for each in k], dim=-1)
        parts = {"q": q_nope, "q_rope": q_rope, "k": k[0], "k_rope": k[1]}
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    status = status_on(q.device).record
    return step.run(**parts, v=v, out=out, lse=lse.T, status=status), lse
