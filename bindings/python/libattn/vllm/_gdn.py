"""The Gated DeltaNet layers of Qwen3-Next and Qwen3.5."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from libattn._serving import Desc
from libattn.vllm import _linear
from libattn.vllm._paged import require


class GdnLayer(_linear.LinearLayer, QwenGatedDeltaNetAttention):
    @staticmethod
    def describe(layer: QwenGatedDeltaNetAttention) -> Desc:
        require(
            {
                "ReplaySSM": layer.use_replayssm,
                "a beta of up to 2": layer.beta_scale != 1,
                f"the activation {layer.activation}": layer.activation not in ("silu", "swish"),
            }
        )
        return {
            "k_heads": layer.num_k_heads // layer.tp_size,
            "v_heads": layer.num_v_heads // layer.tp_size,
            "dim_k": layer.head_k_dim,
            "dim_v": layer.head_v_dim,
            "conv_width": layer.conv_kernel_size,
        }

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        self.recur(mixed_qkv, a, b, core_attn_out)


def adopt(layers: list[Any], config: VllmConfig) -> None:
    for layer in _linear.adopt(layers, config, QwenGatedDeltaNetAttention, GdnLayer):
        layer.enable_fused_gdn_spec_decode = False
