"""An attention backend for SGLang: `sglang serve MODEL --attention-backend libattn`.

SGLang calls `register` in each of its processes. Nothing else here is loaded until it is asked for
the backend.
"""

import importlib.metadata
import logging
from collections.abc import Callable
from typing import Any

from libattn._errors import UnsupportedError

__all__ = ["NAME", "register"]

NAME = "libattn"

# The backend leans on SGLang's inner interfaces, which change with each minor release.
_SGLANG_RELEASE = "1.0"
_FLAGS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "speculative_draft_attention_backend",
)


def register() -> None:
    """Adds `libattn` to SGLang's attention backends."""
    try:
        from sglang.srt.arg_groups import choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
    except ImportError:
        if _is_known_release():
            raise
        logging.getLogger(__name__).warning(_version_message())
        return
    if NAME in choices.ATTENTION_BACKEND_CHOICES:
        return
    choices.add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_make_backend)
    if _is_known_release():
        for step in ("handle_model_specific_adjustments", "handle_speculative_decoding"):
            register_resolution_hook(step)(_when_chosen(step))


def _when_chosen(step: str) -> Callable[[Any, Callable[[Any], None]], None]:
    """Wraps a step in which SGLang resolves its arguments."""

    def hook(args: Any, resolve: Callable[[Any], None]) -> None:
        if flags := [flag for flag in _FLAGS if getattr(args, flag) == NAME]:
            from libattn.sglang import _arguments

            getattr(_arguments, step)(args, flags, resolve)
        else:
            resolve(args)

    return hook


def _make_backend(runner: Any) -> object:
    if not _is_known_release():
        raise UnsupportedError(_version_message())
    from libattn.sglang import _backend, _tables

    _tables.join(runner)
    return _backend.Backend(runner)


def _is_known_release() -> bool:
    return importlib.metadata.version("sglang").startswith(f"{_SGLANG_RELEASE}.")


def _version_message() -> str:
    return (
        f"libattn's attention backend is for SGLang {_SGLANG_RELEASE}, and this is SGLang "
        f"{importlib.metadata.version('sglang')}. To use it: "
        f"pip install 'sglang=={_SGLANG_RELEASE}.*'"
    )
