"""Indexers, which choose the keys of sparse attention: their plans and steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from libattn import _capi
from libattn._backend import Backend, require_backend
from libattn._cache import Cache
from libattn._frameworks import require_tensor
from libattn._keywords import PlainBatch, SelectArgs, takes
from libattn._plan import Scheduled, schedule_step
from libattn._tracing import enrol, is_tracing, traced
from libattn._types import SCORE_KINDS, SelectDesc, Tensor, described, select_desc

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SelectPlan:
    """One kind of indexer at given capacities, with its kernels chosen and loaded.

    Make it outside graph capture. It never changes, and threads may share it.
    """

    def __init__(self, backend: Backend, **desc: Unpack[SelectDesc]) -> None:
        require_backend(backend)
        self._native = _capi.SelectPlan(backend._native, select_desc(desc))
        self._number = enrol(self)
        resolved = self._native.select_desc()
        lists = resolved.q_heads if resolved.score_kind == _capi.ATTN_SCORE_BLOCK_MAX else 1
        expanded = (resolved.top_k + 1) * resolved.ratio - 1
        self._lists = (lists, expanded if resolved.expand_entries else resolved.top_k)
        self.workspace_size: int = self._native.workspace_size()

    def describe(self) -> SelectDesc:
        """Returns the plan's keyword arguments with every default resolved, its kernel included."""
        struct = self._native.select_desc()
        names = {"kernel": self._native.kernel(), "score_kind": SCORE_KINDS[struct.score_kind]}
        return cast(SelectDesc, described(struct, SelectDesc) | names)

    @takes(PlainBatch)
    def schedule(
        self, q_offsets: Tensor, kv_lens: Tensor, **batch: Unpack[PlainBatch]
    ) -> SelectStep:
        """Divides a batch's work, on the device, as `Plan.schedule` does."""
        keywords = {"q_offsets": q_offsets, "kv_lens": kv_lens, **batch}
        return schedule_step(self, SelectStep, keywords)


class SelectStep(Scheduled):
    """A scheduled batch, from `SelectPlan.schedule`. It keeps its workspace and arrays alive."""

    @takes(SelectArgs)
    def run(
        self, q: Tensor, cache: Cache, page_table: Tensor, **args: Unpack[SelectArgs]
    ) -> Tensor:
        """Lists each query's best keys in `indices`, or in a new tensor, and returns that.

        It is int32 [tokens, lists, places], as `Step.run` takes its `block_indices`. `weights` is
        fp32 [tokens, q_heads]. The page table and `capture` are as in `Step.run`.
        """
        if not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}, but must be a libattn.Cache")
        keywords: dict[str, Any] = {**args, "q": q, "page_table": page_table}
        if is_tracing():
            return traced().select(self, cache, keywords)
        if self._pointer is None:
            self._schedule()
        if args.get("indices") is None:
            framework = require_tensor("q", q)
            shape = (*q.shape[:1], *self._plan._lists)
            keywords["indices"] = framework.empty(q, shape, "int32", args.get("stream"))
        plan = self._plan._native.this
        _capi._native.Step_select(self._pointer, plan, cache._native.this, keywords)
        return keywords["indices"]
