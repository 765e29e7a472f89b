"""Attention for LLM serving, on any tensors that speak DLPack."""

from libattn._backend import Backend, KernelInfo, __version__, device_count
from libattn._cache import Cache
from libattn._errors import (
    DeviceError,
    Error,
    FileError,
    InvalidArgumentError,
    MetadataError,
    UnsupportedError,
    check_status,
)
from libattn._one_shot import attention, merge
from libattn._plan import Plan, Step
from libattn._recur import RecurPlan, RecurStep, State
from libattn._select import SelectPlan, SelectStep
from libattn._types import PlanDesc, RecurDesc, SelectDesc

__all__ = [
    "Backend",
    "Cache",
    "DeviceError",
    "Error",
    "FileError",
    "InvalidArgumentError",
    "KernelInfo",
    "MetadataError",
    "Plan",
    "PlanDesc",
    "RecurDesc",
    "RecurPlan",
    "RecurStep",
    "SelectDesc",
    "SelectPlan",
    "SelectStep",
    "State",
    "Step",
    "UnsupportedError",
    "__version__",
    "attention",
    "check_status",
    "device_count",
    "merge",
]


def __getattr__(name: str) -> object:
    # These two import PyTorch, so they load on first use.
    if name in ("transformers", "distributed"):
        import importlib

        return importlib.import_module(f"libattn.{name}")
    raise AttributeError(f"module 'libattn' has no attribute {name!r}")
