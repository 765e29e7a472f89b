"""The gated delta rule, for Gated DeltaNet and KDA layers: their state, plans and steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from libattn import _capi
from libattn._backend import Backend
from libattn._frameworks import require_tensor
from libattn._keywords import PlainBatch, RecurArgs, takes
from libattn._plan import with_workspace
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
        desc = {"recurrent": recurrent, "conv": conv, "first_slot": first_slot}
        self._native = _capi.State(backend._native, desc)


def _native_state(name: str, state: State) -> Any:
    if not isinstance(state, State):
        raise TypeError(f"{name} is a {type(state).__name__}, but must be a libattn.State")
    return state._native


class RecurPlan:
    """One kind of linear-attention layer at given capacities, with its kernels chosen and loaded.

    Make it outside graph capture. It never changes, and threads may share it.
    """

    def __init__(self, backend: Backend, **desc: Unpack[RecurDesc]) -> None:
        self._native = _capi.RecurPlan(backend._native, recur_desc(desc))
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
        return RecurStep(
            self, _capi.Step(self._native, with_workspace(keywords, self.workspace_size))
        )


class RecurStep:
    """A scheduled batch, from `RecurPlan.schedule`. It keeps its workspace and its arrays alive."""

    def __init__(self, plan: RecurPlan, native: Any) -> None:
        self._plan, self._native = plan, native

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
        `a`, `b`, `a_log` and `dt_bias` are required. Keywords are the fields of attn_recur_args.
        """
        keywords: dict[str, Any] = {**args, "q": q, "k": k, "v": v, "slots": slots}
        if args.get("out") is None:
            shape = (*v.shape[:1], *self._plan._out_row) if hasattr(v, "shape") else ()
            framework, dtype = require_tensor("v", v), self._plan._out_dtype
            keywords["out"] = framework.empty(v, shape, dtype, args.get("stream"))
        drafts = None if draft_state is None else _native_state("draft_state", draft_state)
        self._native.recur(self._plan._native, _native_state("state", state), drafts, keywords)
        return keywords["out"]
