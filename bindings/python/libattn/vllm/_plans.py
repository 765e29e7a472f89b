"""The plans of each kind of layer, and their schedules for one batch."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import max_decode_query_len

from libattn._errors import UnsupportedError
from libattn._plan import Plan
from libattn.vllm._device import backend_on, current_device, status_on

Desc = dict[str, Any]


def capacities(config: VllmConfig) -> Desc:
    """Bounds on any batch of an engine, with room for what a drafter adds to it."""
    scheduler = config.scheduler_config
    drafts = scheduler.max_num_seqs * max_decode_query_len(config)
    padded = config.compilation_config.max_cudagraph_capture_size or 0
    tokens = max(scheduler.max_num_batched_tokens, padded) + drafts
    keys = max(config.model_config.max_model_len, scheduler.max_num_encoder_input_tokens)
    # The batches that warm an engine up may hold longer requests than it would accept.
    return {
        "max_requests": scheduler.max_num_seqs,
        "max_tokens": tokens,
        "max_kv_len": keys + tokens,
    }


@functools.cache
def require_served(**desc: Any) -> None:
    """Refuses a layer as the model is built, long before its real plans are made."""
    small: Desc = {"max_requests": 1, "max_tokens": 1024, "max_kv_len": 1024, "causal": True}
    try:
        Plan(backend_on(current_device()), **small, **desc)
    except UnsupportedError as error:
        raise UnsupportedError(f"libattn cannot serve a layer with {desc}: {error}") from None


class Plans:
    """One kind of layer's plans, for ever longer queries, and the workspace that they share.

    A plan for short queries launches no prefill kernel. vLLM captures each graph with the longest
    query that it will replay, so the first plan that fits a batch is right in a graph too.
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

    The first layer of a kind makes its schedule, so that it lies inside vLLM's graphs. When that
    layer comes again another forward pass has begun, and the lengths may have changed in place.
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
