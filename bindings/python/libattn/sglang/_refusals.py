"""What the backend cannot serve. SGLang meets these as it starts."""

from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from libattn._errors import UnsupportedError
from libattn._serving import FP8

_ALGORITHMS = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def check_engine(runner: Any) -> None:
    model, algorithm, parallel = runner.model_config, runner.spec_algorithm.name, get_parallel()
    _refuse(
        {
            f"the device {runner.device}": runner.device not in ("cuda", "cpu"),
            "ROCm": torch.version.hip,
            f"a cache of {runner.kv_cache_dtype} (try --kv-cache-dtype fp8_e4m3)": (
                runner.kv_cache_dtype not in (runner.dtype, FP8)
            ),
            "an encoder-decoder model": model.is_encoder_decoder,
            "images whose tokens see each other (try --language-model-only)": (
                model.is_multimodal
                and getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision"
            ),
            "DeepSeek's sparse attention": is_deepseek_dsa(model.hf_config),
            "a window that keeps the prompt": getattr(runner, "prefill_aware_swa", False),
            "diffusion models": get_exec().dllm.dllm_algorithm,
            f"--speculative-algorithm {algorithm}": algorithm not in _ALGORITHMS,
            "--speculative-adaptive": get_spec().speculative_adaptive,
            "--enable-multi-layer-eagle": get_spec().enable_multi_layer_eagle,
            "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
            "--enable-deterministic-inference": (
                get_exec().deterministic.enable_deterministic_inference
            ),
            "--enable-two-batch-overlap": get_exec().overlap.enable_two_batch_overlap,
            "--enable-torch-compile": get_exec().graph.enable_torch_compile,
            "--enable-unified-memory": runner.runner_ids.is_translating,
            "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": runner.token_to_kv_pool.post_capture_active,
        }
    )


def check_layer(layer: Any, pool: Any) -> None:
    """`pool` holds the layer's keys. Subclasses of SGLang's plain pools pack or shard them."""
    _refuse(
        {
            f"a cache in a {type(pool).__name__}": (
                type(pool) not in (MHATokenToKVPool, MLATokenToKVPool)
            ),
            "SGLANG_USE_HND_KVCACHE": getattr(pool, "use_hnd", False),
            "cross-attention": layer.is_cross_attention,
            "a window anchored at a block's start": layer.window_anchor_at_start,
            "a temperature that follows the position": layer.xai_temperature_len > 0,
            f"position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
            f"logit capping by {layer.logit_capping_method}": (
                layer.logit_cap and layer.logit_capping_method != "tanh"
            ),
        }
    )


def check_call(others: dict[str, Any]) -> None:
    """A model shows these only when it runs, as it does to warm up."""
    _refuse(
        {f"a layer with {name}": v is not None and v is not False for name, v in others.items()}
    )


def _refuse(cases: dict[str, Any]) -> None:
    if found := [what for what, applies in cases.items() if applies]:
        raise UnsupportedError(f"libattn does not serve {', or '.join(found)} in SGLang")
