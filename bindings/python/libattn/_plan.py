"""Plans, and the steps that they schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, cast

from libattn import _capi
from libattn._backend import Backend, require_backend
from libattn._cache import Cache
from libattn._frameworks import require_tensor
from libattn._keywords import Batch, RunArgs, takes
from libattn._tracing import enrol, is_tracing, traced
from libattn._types import DTYPE_NAMES, PlanDesc, Tensor, described, kernel_names, plan_desc

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What SWIG's proxy classes call, with the pointers that they keep as `this`. Going through a proxy
# would add a microsecond or two to each call.
_new_step, _run_step = _capi._native.new_Step, _capi._native.Step_run

_Step = TypeVar("_Step", bound="Scheduled")


def schedule_step(plan: Any, kind: type[_Step], batch: dict[str, Any]) -> _Step:
    """A batch that has no workspace gets one from the framework of its offsets."""
    if is_tracing():
        step: _Step = traced().schedule(plan, kind, batch)
        return step
    if batch.get("workspace") is None:
        offsets, size = batch["q_offsets"], plan.workspace_size
        framework = require_tensor("q_offsets", offsets)
        batch["workspace"] = framework.empty(offsets, (size,), "uint8", batch.get("stream"))
    return kind(plan, batch, _new_step(plan._native.this, batch))


class Plan:
    """One kind of layer at given capacities, with its kernels chosen and loaded.

    `causal` has no default. Make a plan outside graph capture. It never changes, and threads may
    share it.
    """

    def __init__(self, backend: Backend, **desc: Unpack[PlanDesc]) -> None:
        require_backend(backend)
        if desc.get("causal") is None:
            raise TypeError("a Plan needs the keyword `causal`, True or False")
        self._native = _capi.Plan(backend._native, plan_desc(desc))
        self._number = enrol(self)
        resolved = self._native.desc()
        self._out_row = (resolved.q_heads, resolved.dim_v)
        self._out_dtype = DTYPE_NAMES[resolved.out_dtype]
        self.workspace_size: int = self._native.workspace_size()

    def describe(self) -> PlanDesc:
        """Returns the plan's keyword arguments with every default resolved, kernels included."""
        return cast(PlanDesc, described(self._native.desc(), PlanDesc) | kernel_names(self._native))

    @takes(Batch)
    def schedule(
        self, q_offsets: Tensor, kv_lens: Tensor | None = None, **batch: Unpack[Batch]
    ) -> Step:
        """Divides a batch's work, on the device. The arguments are the fields of attn_batch.

        The arrays must not change until the step's last run. `workspace` is any contiguous tensor
        of at least `workspace_size` bytes. By default the framework of `q_offsets` allocates one.
        """
        return schedule_step(self, Step, {"q_offsets": q_offsets, "kv_lens": kv_lens, **batch})


class Scheduled:
    """What the steps of all kinds of plan share."""

    def __init__(self, plan: Any, batch: dict[str, Any], pointer: Any) -> None:
        self._plan = plan
        self._batch = batch
        self._pointer = pointer  # None if a compiled function made the step, until an eager run.

    def _schedule(self) -> None:
        self._pointer = _new_step(self._plan._native.this, self._batch)

    def _release_tensors(self) -> None:
        """From now on the step knows only their addresses, and its owner keeps them alive."""
        self._batch = {}
        _capi._native.Step_release_tensors(self._pointer)


class Step(Scheduled):
    """A scheduled batch, from `Plan.schedule`. It keeps its workspace and its arrays alive.

    If another step has used its workspace since, a run schedules the batch again first.
    """

    @takes(RunArgs)
    def run(
        self,
        q: Tensor,
        cache: Cache | None = None,
        page_table: Tensor | None = None,
        *,
        extra_cache: Cache | None = None,
        **args: Unpack[RunArgs],
    ) -> Tensor:
        """Computes one layer's attention into `out`, or into a new tensor, and returns it.

        A paged plan takes `cache` and `page_table`: either [requests, pages], whose rows
        `page_rows` may pick, or flat with the CSR `page_offsets`. A ragged plan takes `k` and `v`.
        An `extra_cache` has a table of its own, under the same names with `extra_` in front.
        With `capture`, it then waits for the stream and writes the call to that file, for `attn
        replay`, with its tensors unless `capture_tensors` is false. The other arguments are the
        fields of attn_run_args.
        """
        keywords: Any = args
        keywords["q"], keywords["page_table"] = q, page_table
        if is_tracing():
            return traced().run(self, cache, extra_cache, keywords)
        if self._pointer is None:
            self._schedule()
        if (out := args.get("out")) is None:
            framework = require_tensor("q", q)
            shape = (*q.shape[:1], *self._plan._out_row) if hasattr(q, "shape") else ()
            out = framework.empty(q, shape, self._plan._out_dtype, args.get("stream"))
            keywords["out"] = out
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}, but must be a libattn.Cache")
        if extra_cache is not None and not isinstance(extra_cache, Cache):
            kind = type(extra_cache).__name__
            raise TypeError(f"extra_cache is a {kind}, but must be a libattn.Cache")
        extra = extra_cache and extra_cache._native.this
        _run_step(self._pointer, cache and cache._native.this, extra, keywords)
        return out
