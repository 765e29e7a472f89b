"""One dense attention layer: its write, and its run."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from libattn import distributed
from libattn._errors import UnsupportedError
from libattn._plan import Step
from libattn._serving import FP8, CacheView, Desc
from libattn.vllm import _fusion
from libattn.vllm._batch import ENCODERS, Batch
from libattn.vllm._cache import cache_dtype, keys_and_values
from libattn.vllm._plans import require_served

# The head sizes at which prefill is faster in FP8 arithmetic. The others keep a 16-bit Q.
_FP8_HEAD_SIZES = range(128, 257)


class Layer(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        if others:
            raise UnsupportedError(f"libattn does not serve a layer with {', '.join(others)}")
        if self.dcp_world_size > 1 and num_kv_heads > 1:
            raise UnsupportedError("ranks that shard their keys must each have the same KV head")
        config = get_current_vllm_config()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.reads_only_its_cache = attn_type not in ENCODERS
        self._slope_list = alibi_slopes
        self._slopes: torch.Tensor | None = None
        self._kv_view_cache: CacheView | None = None  # vLLM resets this name as it frees a cache.

        dtype = config.model_config.dtype
        kv_dtype = cache_dtype(kv_cache_dtype, dtype) if self.reads_only_its_cache else dtype
        scheme = getattr(config.quant_config, "kv_cache_scheme", None) or {}
        self.supports_quant_query_input = (
            kv_dtype == FP8
            and head_size in _FP8_HEAD_SIZES
            and self.dcp_world_size == 1
            and scheme.get("strategy") != "attn_head"
        )
        self.desc: Desc = {
            "q_heads": num_heads,
            "kv_heads": num_kv_heads,
            "dim_qk": head_size,
            "q_dtype": FP8 if self.supports_quant_query_input else dtype,
            "kv_dtype": kv_dtype,
            "scale": self.scale,
            "softcap": logits_soft_cap or 0.0,
            "alibi": alibi_slopes is not None,
            "window": max(sliding_window or 0, 0),
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        require_served(**self.desc, page_size=16 if self.reads_only_its_cache else 0)
        _fusion.enable(config)

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return bool(quant_key == kFp8StaticTensorSym and self.dcp_world_size == 1)

    def view(self, layer: Attention, pages: torch.Tensor) -> CacheView:
        view = self._kv_view_cache
        if view is None or not view.shows(pages):
            k, v = keys_and_values(pages)
            view = CacheView(pages, k, v, k_scale=layer._k_scale, v_scale=layer._v_scale)
            self._kv_view_cache = view
        return view

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.reads_only_its_cache or kv_cache.numel() == 0:
            return
        if (tokens := slot_mapping.shape[0]) != key.shape[0]:
            tokens = min(tokens, key.shape[0])
            slot_mapping, key, value = slot_mapping[:tokens], key[:tokens], value[:tokens]
        view = self.view(layer, kv_cache)
        view.cache.write(slot_mapping, key, value, status=view.status)

    def forward(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring the memory that the model needs.
            return output.zero_()
        step = batch.steps.step(batch.plans[layer.layer_name, output.dtype], self)

        args: dict[str, Any] = {"status": batch.status}
        if self.reads_only_its_cache:
            args["cache"], args["page_table"] = self.view(layer, kv_cache).cache, batch.page_table
        else:
            args["k"], args["v"] = key, value
        if self.supports_quant_query_input:
            args["q_scale"] = layer._q_scale
        if output_scale is not None:
            args["out_scale"] = output_scale
        if self._slope_list is not None:
            args["alibi_slopes"] = self._slopes_beside(query)
        if (sinks := self.sinks) is not None:
            args["sinks"] = sinks.float() if sinks.dtype == torch.float16 else sinks

        if batch.is_sharded:
            return output.copy_(_run_sharded(step, query, args))
        return step.run(query, out=output, keep_padding=True, **args)

    def _slopes_beside(self, query: torch.Tensor) -> torch.Tensor:
        # Made in the eager run that comes before any capture, apart from the model's weights.
        if self._slopes is None:
            self._slopes = query.new_tensor(self._slope_list, dtype=torch.float32)
        return self._slopes


def _run_sharded(step: Step, query: torch.Tensor, args: dict[str, Any]) -> torch.Tensor:
    """Attends with all ranks' heads to this rank's keys, and merges the results for its heads."""
    group = get_dcp_group()
    if "alibi_slopes" in args:
        args["alibi_slopes"] = group.all_gather(args["alibi_slopes"], dim=0)
    sinks = args.pop("sinks", None)
    queries = group.all_gather(query.contiguous(), dim=1)
    lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    merged, _ = distributed.merge(
        step.run(queries, lse=lse, **args),
        lse,
        sinks=None if sinks is None else sinks.repeat(group.world_size),  # A rank reads its own.
        group=group.device_group,
        scatter_heads=True,
    )
    return merged
