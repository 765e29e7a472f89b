"""A device's backend, and the watch on its status record."""

import functools
import time

import torch
from vllm.platforms import current_platform

from libattn._backend import Backend
from libattn._errors import check_status

# Shorter than a step, and longer than it takes to prepare all the kinds of layer in one.
_SECONDS_BETWEEN_COPIES = 1e-3


def current_device() -> torch.device:
    """The device of this worker."""
    if current_platform.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(current_platform.device_type)


@functools.cache
def backend_on(device: torch.device) -> Backend:
    return Backend(device)


class Status:
    """The record in which a device's kernels report bad metadata."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.record = torch.zeros(1, dtype=torch.int64, device=device)
            on_gpu = self.record.is_cuda
            self._copy = self.record.cpu().pin_memory() if on_gpu else self.record
        self._seen = self._copy.numpy()
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._copied_at = 0.0

    def poll(self) -> None:
        """Raises MetadataError for a fault in the last copy of the record, and starts another.

        The copy has a stream of its own, so neither the host nor the model waits for it.
        """
        if fault := int(self._seen[0]):
            check_status(fault)
        if self._stream is None or time.monotonic() < self._copied_at + _SECONDS_BETWEEN_COPIES:
            return
        if not torch.cuda.is_current_stream_capturing():
            self._copied_at = time.monotonic()
            with torch.cuda.stream(self._stream):
                self._copy.copy_(self.record, non_blocking=True)


@functools.cache
def status_on(device: torch.device) -> Status:
    return Status(device)
