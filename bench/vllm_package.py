"""Finds the installed vLLM, and imports the parts of it that hold libattn's peers."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

NOT_INSTALLED = "vLLM is not installed: pip install vllm==0.36.0"


def folder() -> Path | None:
    """The folder that holds the package. Nothing is imported."""
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parents[1] if spec and spec.origin else None


def load(name: str) -> Any:
    """The module `vllm.name`, or an ImportError. A compiled one adds its kernels to `torch.ops`."""
    if folder() is None:
        raise ImportError(NOT_INSTALLED)
    return importlib.import_module(f"vllm.{name}")


def load_minimax_m3() -> Any:
    """Its Triton kernels. The package above them is not run: it needs all that the model does."""
    package = f"{load('models').__name__}.minimax_m3"
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return load("models.minimax_m3.common.ops")
