"""The KDA layers of Kimi Linear."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from libattn._serving import Desc
from libattn.vllm import _linear


def describe(layer: Any, least_gate: float | None) -> Desc:
    return {
        "k_heads": layer.local_num_heads,
        "v_heads": layer.local_num_heads,
        "dim_k": layer.head_dim,
        "dim_v": layer.head_dim,
        "conv_width": layer.conv_size,
        "channel_gates": True,
        "gate_bound": -(least_gate or 0.0),
    }


class KdaLayer(_linear.LinearLayer, KimiGatedDeltaNetAttention):
    @staticmethod
    def describe(layer: KimiGatedDeltaNetAttention) -> Desc:
        return describe(layer, layer.gate_lower_bound)

    @eager_break_during_capture
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        self.recur(mixed_qkv, g1[0], beta[0], core_attn_out[0])
        core_attn_out.copy_(self.o_norm(core_attn_out, g2))


def adopt(layers: list[Any], config: VllmConfig) -> None:
    _linear.adopt(layers, config, KimiGatedDeltaNetAttention, KdaLayer)
