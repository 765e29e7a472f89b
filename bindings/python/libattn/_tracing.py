"""Tells a call that torch.compile is tracing it, without importing PyTorch."""

import itertools
import sys
from typing import Any
from weakref import WeakValueDictionary

handles: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Backends and plans by number, since an operator takes only tensors and plain values."""

_numbers = itertools.count()


def enrol(handle: object) -> int:
    number = next(_numbers)
    handles[number] = handle
    return number


def is_tracing() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def traced() -> Any:
    """The module with each call's traceable form. Importing it defines the operators."""
    import libattn._traced

    return libattn._traced
