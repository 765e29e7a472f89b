"""What the backends of serving engines share: a device's status record, plans and cache views."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import torch

from libattn._backend import Backend
from libattn._cache import Cache
from libattn._errors import check_status
from libattn._plan import Plan

FP8 = torch.float8_e4m3fn

Desc = dict[str, Any]

# Shorter than a step, and longer than it takes to prepare all the kinds of layer in one.
_SECONDS_BETWEEN_COPIES = 1e-3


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


class Plans:
    """One kind of layer's plans, for ever longer queries, and the workspace that they share.

    A plan for short queries launches no prefill kernel. An engine captures each graph with the
    longest query that it will replay, so the first plan that fits a batch is right in a graph too.
    """

    def __init__(
        self, device: torch.device, desc: Desc, query_lens: Iterable[int], kind: type[Any] = Plan
    ) -> None:
        self._has_spans = bool(desc.get("spans"))
        self._plans = {}
        for limit in sorted(set(query_lens)):
            fields: Desc = desc | {"max_query_len": limit}
            # A lone query is its request's last token: a span shows it no more.
            if self._has_spans and limit == 1:
                fields["spans"] = False
            self._plans[limit] = kind(backend_on(device), **fields)
        size = max(plan.workspace_size for plan in self._plans.values())
        self._workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self._status = status_on(self._workspace.device).record

    def schedule(self, max_query_len: int, spans: Desc, **arrays: Any) -> Any:
        limit = next((limit for limit in self._plans if limit >= max_query_len), max(self._plans))
        if self._has_spans and limit > 1:
            arrays |= spans
        return self._plans[limit].schedule(workspace=self._workspace, status=self._status, **arrays)


class Steps:
    """A batch's schedules, one for each kind of layer.

    The first layer of a kind makes its schedule, so that it lies inside the engine's graphs. When
    that layer comes again another pass has begun, and the lengths may have changed in place.
    """

    def __init__(self, max_query_len: int, spans: Desc | None = None, **arrays: Any) -> None:
        self._max_query_len, self._spans, self._arrays = int(max_query_len), spans or {}, arrays
        self._made: dict[Plans, tuple[Any, object]] = {}

    def step(self, plans: Plans, layer: object = None) -> Any:
        """The step to run. Without a `layer`, the batch must be one that never changes."""
        made = self._made.get(plans)
        if made is None or (layer is not None and made[1] is layer):
            step = plans.schedule(self._max_query_len, self._spans, **self._arrays)
            made = self._made[plans] = step, layer
        return made[0]

    def forget(self) -> None:
        self._made.clear()


class CacheView:
    """A `Cache`, and the tensor it was made from: an engine may bind several in turn."""

    def __init__(self, pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, **fp8: Any):
        device = k.device
        if k.element_size() == 1:  # Engines hold FP8 as bytes.
            values = None if v is None else v.view(FP8)
            self.cache = Cache(backend_on(device), k.view(FP8), values, **fp8)
        else:
            self.cache = Cache(backend_on(device), k, v)
        self.status = status_on(device).record
        self._pages = pages

    def shows(self, pages: torch.Tensor) -> bool:
        known = self._pages
        return pages is known or (pages.data_ptr(), pages.shape) == (known.data_ptr(), known.shape)
