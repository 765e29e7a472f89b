"""The gated delta rule, for Gated DeltaNet and KDA layers: their state, plans and steps."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from libattn import _capi
from libattn._backend import Backend, require_backend
from libattn._frameworks import require_tensor
from libattn._keywords import PlainBatch, RecurArgs, takes
from libattn._plan import Scheduled, schedule_step
from libattn._tracing import enrol, is_tracing, traced
from libattn._types import DTYPE_NAMES, RecurDesc, Tensor, described, kernel_names, recur_desc

if TYPE_CHECKING:
    from typing_extensions import Unpack


class State:
    """A view of one linear-attention layer's slots, which it keeps alive and never copies.

    `recurrent` is [slots, v_heads, dim_v, dim_k]. `conv` is [slots, rows, channels] in any strides,
    so pass `conv.transpose(1, 2)` where channels come first. Slots below `first_slot` are skipped.
    The view follows a PyTorch tensor that is given other memory later.
    """

    def __init__(
        self, backend: Backend, recurrent: Tensor, conv: Tensor | None = None, first_slot: int = 0
    ) -> None:
        require_backend(backend)
        self._backend = backend
        self._desc = {"recurrent": recurrent, "conv": conv, "first_slot": first_slot}
        self._shares_allocation = False
        if not is_tracing():
            self._native = _capi.State(backend._native, self._desc)
            framework = require_tensor("recurrent", recurrent)
            self._shares_allocation = framework.share_allocation(recurrent, conv)

    @cached_property
    def _native(self) -> Any:
        """A state that a compiled function has made gets its handle on its first eager use."""
        return _capi.State(self._backend._native, self._desc)


def _require_state(name: str, state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"{name} is a {type(state).__name__}, but must be a libattn.State")


class RecurPlan:
    """One kind of linear-attention layer at given capacities, with its kernels chosen and loaded.

    Make it outside graph capture. It never changes, and threads may share it.
    """

    def __init__(self, backend: Backend, **desc: Unpack[RecurDesc]) -> None:
        require_backend(backend)
        self._native = _capi.RecurPlan(backend._native, recur_desc(desc))
        self._number = enrol(self)
        resolved = self._native.recur_desc()
        self._out_row = (resolved.v_heads, resolved.dim_v)
        self._out_dtype = DTYPE_NAMES[resolved.dtype]
        self.workspace_size: int = self._native.workspace_size()

    def describe(self) -> RecurDesc:
        """Returns the plan's keyword arguments with every default resolved, kernels included."""
        fields = described(self._native.recur_desc(), RecurDesc)
        return cast(RecurDesc, fields | kernel_names(self._native))

    @takes(PlainBatch)
    def schedule(
        self, q_offsets: Tensor, kv_lens: Tensor | None = None, **batch: Unpack[PlainBatch]
    ) -> RecurStep:
        """Notes a batch's lengths, on the device, as `Plan.schedule` does.

        A request with no more keys than queries is new, and starts from zeros. Without `kv_lens`
        every request goes on from its slot.
        """
        keywords = {"q_offsets": q_offsets, "kv_lens": kv_lens, **batch}
        return schedule_step(self, RecurStep, keywords)


class RecurStep(Scheduled):
    """A scheduled batch, from `RecurPlan.schedule`. It keeps its workspace and its arrays alive."""

    @takes(RecurArgs)
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: State,
        slots: Tensor,
        *,
        draft_state: State | None = None,
        **args: Unpack[RecurArgs],
    ) -> Tensor:
        """Computes one layer into `out`, or into a new tensor, returns it, and updates `state`.

        `slots` is [requests], or [requests, columns] of which only drafts use more than the first.
        `a`, `b`, `a_log` and `dt_bias` are required. Keywords are the fields of attn_recur_args,
        and `capture` and `capture_tensors` as in `Step.run`.
        """
        _require_state("state", state)
        if draft_state is not None:
            _require_state("draft_state", draft_state)
        keywords: dict[str, Any] = {**args, "q": q, "k": k, "v": v, "slots": slots}
        if is_tracing():
            return traced().recur(self, state, draft_state, keywords)
        if self._pointer is None:
            self._schedule()
        if args.get("out") is None:
            framework, dtype = require_tensor("v", v), self._plan._out_dtype
            shape = (*v.shape[:1], *self._plan._out_row) if hasattr(v, "shape") else ()
            keywords["out"] = framework.empty(v, shape, dtype, args.get("stream"))
        plan, drafts = self._plan._native.this, draft_state and draft_state._native.this
        _capi._native.Step_recur(self._pointer, plan, state._native.this, drafts, keywords)
        return keywords["out"]
