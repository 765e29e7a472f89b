"""Attention over the paged cache of transformers' continuous batching.

No value is read on the host, so a forward pass can be captured in a graph or compiled whole.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from libattn._cache import Cache
from libattn._one_shot import attention
from libattn._plan import Step
from libattn._shared import backend_for, plan_for
from libattn._types import PlanDesc


@dataclass(frozen=True)
class _Keys:
    """Where the keys of a layer are."""

    k: torch.Tensor
    v: torch.Tensor
    offsets: torch.Tensor  # [requests + 1], with the requests end to end.
    longest: int
    window: int
    slots: torch.Tensor | None = None  # Of each key, if `k` and `v` are pages.

    @property
    def page_size(self) -> int:
        return 0 if self.slots is None else int(self.k.shape[1])

    def page_table(self) -> torch.Tensor | None:
        if self.slots is None:
            return None
        page_size = self.k.shape[1]
        firsts = torch.arange(0, self.longest, page_size, device=self.k.device)
        keys = (self.offsets[:-1, None] + firsts).clamp(max=len(self.slots) - 1)
        return self.slots[keys] // page_size


@dataclass
class _Pass:
    """What the layers of one forward pass share."""

    layers: set[int] = field(default_factory=set)
    steps: dict[object, Step] = field(default_factory=dict)
    tables: dict[int, torch.Tensor | None] = field(default_factory=dict)  # By group of layers.


_passes: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()


def _current_pass(cache: object, layer: int) -> _Pass:
    # A capture gets the very tensors of its warm-up, so only a layer's return marks a new pass.
    if cache not in _passes or layer in _passes[cache].layers:
        _passes[cache] = _Pass()
    _passes[cache].layers.add(layer)
    return _passes[cache]


def _store(layer: int, key: torch.Tensor, value: torch.Tensor, batch: dict[str, Any]) -> _Keys:
    """Writes the new keys and values to the cache."""
    cache, read, write = batch["cache"], batch["read_index"], batch["write_index"]
    group, member = cache.layer_index_to_group_indices[layer]
    window = 0 if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
    offsets, longest = batch["cu_seq_lens_k"], batch["max_seqlen_k"]
    if isinstance(offsets, dict):
        kind = "sliding_attention" if window else "full_attention"
        offsets, longest = offsets[kind], longest[kind]

    # A window's pages are a ring, in which new keys replace some that this pass still needs, so
    # transformers copies them out. With nothing to read, it returns the new keys as they are.
    if window or len(read[group]) == 0:
        k, v = cache.update(key, value, layer, read, write)
        return _Keys(k, v, offsets, longest, window)
    cache.update(key, value, layer, [slots[:0] for slots in read], write)
    k, v = (
        pages[member].unflatten(0, (-1, cache.block_size))
        for pages in (cache.key_cache, cache.value_cache)
    )
    return _Keys(k, v, offsets, longest, window, read[group])


def _schedule(q: torch.Tensor, q_offsets: torch.Tensor, keys: _Keys, desc: PlanDesc) -> Step:
    capacities = {"max_requests": len(q_offsets) - 1, "max_tokens": len(q)}
    plan = plan_for(q, **capacities, max_kv_len=keys.longest, **desc)
    return plan.schedule(q_offsets, keys.offsets.diff())


def attend_paged(
    layer: int,
    q: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: dict[str, Any],
    desc: PlanDesc,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`q` and the result are [tokens, heads, dim]. `batch` is what the scheduler gave the model."""
    keys, q_offsets = _store(layer, key, value, batch), batch["cu_seq_lens_q"]
    if torch.compiler.is_dynamo_compiling():  # A trace can neither make a plan nor keep a step.
        return attention(
            q,
            keys.k,
            keys.v,
            q_offsets=q_offsets,
            kv_lens=keys.offsets.diff(),
            page_table=keys.page_table(),
            window=keys.window,
            scale=desc["scale"],
            softcap=desc["softcap"],
            sinks=sinks,
        )

    shared = _current_pass(batch["cache"], layer)
    desc = desc | {"causal": True, "window": keys.window, "page_size": keys.page_size}
    if (kind := tuple(desc.values())) not in shared.steps:
        shared.steps[kind] = _schedule(q, q_offsets, keys, desc)
    if keys.slots is None:
        return shared.steps[kind].run(q, k=keys.k, v=keys.v, sinks=sinks)
    group, _ = batch["cache"].layer_index_to_group_indices[layer]
    if group not in shared.tables:
        shared.tables[group] = keys.page_table()
    cache = Cache(backend_for(q), keys.k, keys.v)
    return shared.steps[kind].run(q, cache, shared.tables[group], sinks=sinks)
