"""What an engine's plans must hold, and whether a layer can have one."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backend import max_decode_query_len

from libattn._errors import UnsupportedError
from libattn._plan import Plan
from libattn._serving import Desc, backend_on
from libattn.vllm._device import current_device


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
