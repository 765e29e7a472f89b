"""Takes over the layers that vLLM builds without asking for an attention backend.

Each family has a module here, which is loaded only beside the one of vLLM's that it imports. Its
`PATCHES` replace names in vLLM while a model is built, and its `adopt` sees the model's layers
after that.
"""

import functools
import importlib
import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import base_loader, utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_FAMILIES = {
    "_gdn": "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
    "_kda": "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn",
    "_lightning": "vllm.model_executor.models.deepseek_v2",
    "_deepseek_v4": "vllm.models.deepseek_v4.nvidia.flashmla",
    "_glm_flash": "vllm.models.glm5next.common.attention",
    "_minimax": "vllm.models.minimax_m3.nvidia.model",
}
_initialize_model = utils.initialize_model


def watch() -> None:
    """From now on this sees each model that the worker builds."""
    base_loader.initialize_model = utils.initialize_model = _initialize_and_adopt


@functools.wraps(_initialize_model)
def _initialize_and_adopt(vllm_config: VllmConfig, **options: Any) -> Any:
    # A monokernel is a whole decode step, and reads the metadata of vLLM's own builders.
    is_ours = vllm_config.attention_config.backend is AttentionBackendEnum.CUSTOM
    if not is_ours or vllm_config.kernel_config.monokernel:
        return _initialize_model(vllm_config, **options)
    if options.get("model_class") is None:  # This imports the model's layers.
        utils.get_model_architecture(options.get("model_config") or vllm_config.model_config)
    with ExitStack() as patches:
        for family in _families():
            for name, value in getattr(family, "PATCHES", {}).items():
                patches.enter_context(mock.patch(name, value))
        model = _initialize_model(vllm_config, **options)
    for family in _families():
        if hasattr(family, "adopt"):
            family.adopt(list(model.modules()), vllm_config)
    return model


def _families() -> list[Any]:
    names = [ours for ours, theirs in _FAMILIES.items() if theirs in sys.modules]
    return [importlib.import_module(f"{__package__}.{name}") for name in names]
