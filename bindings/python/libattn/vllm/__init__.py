"""An attention backend for vLLM: `vllm serve MODEL --attention-backend CUSTOM`.

vLLM calls `register` in each of its processes. Nothing else here is loaded until an engine asks
for the backend.
"""

import functools
import importlib.metadata
import logging
from typing import Any

from libattn import _errors

__all__ = ["check_status", "register"]

# The backend leans on vLLM's inner interfaces, which change with each minor release.
_VLLM_RELEASE = "0.36"


def register() -> None:
    """Makes libattn vLLM's CUSTOM backend, unless another plugin has taken that name."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        logging.getLogger(__name__).warning(_version_message())
        return
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")
        if _is_our_release():
            _watch_workers()


@functools.cache
def _watch_workers() -> None:
    """Some layers never ask for a backend, so a worker that has ours shows us its whole model."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.worker.worker_base import WorkerBase

    start = WorkerBase.__init__

    @functools.wraps(start)
    def start_and_watch(self: Any, vllm_config: Any, *args: Any, **keywords: Any) -> None:
        start(self, vllm_config, *args, **keywords)
        backend = vllm_config.attention_config.backend
        if backend is AttentionBackendEnum.CUSTOM and backend.get_path() == f"{__name__}.Backend":
            from libattn.vllm import _models

            _models.watch()

    WorkerBase.__init__ = start_and_watch


def check_status() -> None:
    """Waits for this worker's GPU, and raises MetadataError if any step had bad metadata.

    An engine finds that out by itself, a few steps late.
    """
    from libattn._serving import status_on
    from libattn.vllm._device import current_device

    _errors.check_status(status_on(current_device()).record)


def _is_our_release() -> bool:
    return importlib.metadata.version("vllm").startswith(f"{_VLLM_RELEASE}.")


def _version_message() -> str:
    return (
        f"libattn's attention backend is for vLLM {_VLLM_RELEASE}, and this is vLLM "
        f"{importlib.metadata.version('vllm')}. To use it: pip install 'vllm=={_VLLM_RELEASE}.*'"
    )


def __getattr__(name: str) -> object:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _is_our_release():
        raise _errors.UnsupportedError(_version_message())
    from libattn.vllm._backends import Selector

    return Selector
