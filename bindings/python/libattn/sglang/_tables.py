"""Enters libattn in the tables that SGLang keeps by backend, in a worker that uses it."""

import functools
import sys
from typing import Any

from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from libattn.sglang import NAME
from libattn.sglang._backend import Backend, DraftSteps

# Expanding a key costs as much as 170 queries save by not reading it as a latent.
_KEYS_READ_FOR_AN_EXPANSION = 170


def join(runner: Any) -> None:
    if runner.use_mla_backend:
        _join_mla(runner)
    if runner.is_draft_worker:
        _join_drafters()


def _join_mla(runner: Any) -> None:
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.models.deepseek_common.utils import (
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as takes_parts,
    )

    handlers.AttentionBackendRegistry.register(
        NAME, lambda layer, batch: handlers.AttnForwardMethod[mla_method(batch)]
    )
    # Q and K then come in two parts, with no copy. SGLang scales Q only as it joins them.
    scales_q = getattr(runner.model_config.hf_text_config, "llama_4_scaling", None)
    if not scales_q and NAME not in takes_parts:
        takes_parts.append(NAME)


def mla_method(batch: Any) -> str:
    """Whether a batch reads latents, or has the model expand its new keys or all of them."""
    if is_in_prefill_graph_scope() or not batch.forward_mode.is_extend_without_speculative():
        return "MLA"
    if not any(batch.extend_prefix_lens_cpu):
        return "MHA"
    queries = batch.extend_seq_lens_cpu
    keys = [new + old for new, old in zip(queries, batch.extend_prefix_lens_cpu, strict=True)]
    pairs = sum(q * k for q, k in zip(queries, keys, strict=True))
    pays = pairs > _KEYS_READ_FOR_AN_EXPANSION * sum(keys)
    return "MHA_ONE_SHOT" if pays and sum(keys) <= batch.get_max_chunk_capacity() else "MLA"


@functools.cache
def _join_drafters() -> None:
    create = DraftBackendFactory._create_backend

    def create_backend(
        factory: Any, flag: str, makers: Any, error: str, stamps_children: bool = False
    ) -> Any:
        def make() -> tuple[str, object]:
            runner = factory.draft_model_runner
            if stamps_children:
                return NAME, DraftSteps(runner, factory.topk, factory.speculative_num_steps)
            return NAME, Backend(runner)

        return create(factory, flag, makers | {NAME: make}, error, stamps_children)

    DraftBackendFactory._create_backend = create_backend
    # EAGLE captures the draft's extend step only for instances of the classes that it lists. This
    # name has no other use there, and `isinstance` takes tuples within tuples.
    if worker := sys.modules.get("sglang.srt.speculative.eagle_worker_v2"):
        vars(worker)["FlashInferAttnBackend"] = worker.FlashInferAttnBackend, Backend
