"""Plans, and the steps that they schedule."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from libattn import _capi
from libattn._backend import Backend
from libattn._cache import Cache
from libattn._frameworks import require_tensor
from libattn._types import DTYPE_NAMES, Path, PlanDesc, Stream, Tensor, described, plan_desc

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What SWIG's proxy classes call, with the pointers that they keep as `this`. Going through a proxy
# would add a microsecond or two to each call.
_new_step, _run_step = _capi._native.new_Step, _capi._native.Step_run


class Plan:
    """One kind of layer at given capacities, with its kernels chosen and loaded.

    Make it outside graph capture. It never changes, and threads may share it.
    """

    def __init__(self, backend: Backend, **desc: Unpack[PlanDesc]) -> None:
        self._native = _capi.Plan(backend._native, plan_desc(desc))
        resolved = self._native.desc()
        self._out_row = (resolved.q_heads, resolved.dim_v)
        self._out_dtype = DTYPE_NAMES[resolved.out_dtype]
        self.workspace_size: int = self._native.workspace_size()

    def describe(self) -> PlanDesc:
        """Returns the plan's keyword arguments with every default resolved, kernels included."""
        return described(self._native)

    def schedule(
        self,
        q_offsets: Tensor,
        kv_lens: Tensor | None = None,
        *,
        kv_offsets: Tensor | None = None,
        prefix_offsets: Tensor | None = None,
        prefix_lens: Tensor | None = None,
        tree_mask: Tensor | None = None,
        tree_lens: Tensor | None = None,
        tree_positions: Tensor | None = None,
        span_offsets: Tensor | None = None,
        spans: Tensor | None = None,
        workspace: Tensor | None = None,
        status: Tensor | None = None,
        stream: Stream = None,
    ) -> Step:
        """Divides a batch's work, on the device. The arguments are the fields of attn_batch.

        The arrays must not change until the step's last run. `workspace` is any contiguous tensor
        of at least `workspace_size` bytes, and belongs to the last step scheduled in it. By
        default the framework of `q_offsets` allocates one.
        """
        if workspace is None:
            framework = require_tensor("q_offsets", q_offsets)
            workspace = framework.empty(q_offsets, (self.workspace_size,), "uint8")
        pointer = _new_step(
            self._native.this, workspace, q_offsets, kv_lens, kv_offsets, prefix_offsets,
            prefix_lens, tree_mask, tree_lens, tree_positions, span_offsets, spans, status, stream,
        )  # fmt: skip
        return Step(self, pointer)


class Step:
    """A scheduled batch, from `Plan.schedule`. It keeps its workspace and its arrays alive."""

    def __init__(self, plan: Plan, pointer: Any) -> None:
        self._plan = plan
        self._pointer = pointer

    def run(
        self,
        q: Tensor,
        cache: Cache | None = None,
        page_table: Tensor | None = None,
        *,
        page_rows: Tensor | None = None,
        page_offsets: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        out_scale: Tensor | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        block_indices: Tensor | None = None,
        keep_padding: bool = False,
        status: Tensor | None = None,
        capture: Path | None = None,
        capture_tensors: bool = True,
        stream: Stream = None,
    ) -> Tensor:
        """Computes one layer's attention into `out`, or into a new tensor, and returns it.

        A paged plan takes `cache` and `page_table`: either [requests, pages], whose rows
        `page_rows` may pick, or flat with the CSR `page_offsets`. A ragged plan takes `k` and `v`.
        With `capture`, it then waits for the stream and writes the call to that file, for `attn
        replay`. The other arguments are the fields of attn_run_args.
        """
        if out is None:
            shape = (*q.shape[:1], *self._plan._out_row) if hasattr(q, "shape") else ()
            out = require_tensor("q", q).empty(q, shape, self._plan._out_dtype)
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}, but must be a libattn.Cache")
        _run_step(
            self._pointer, q, cache and cache._native.this, page_table, page_rows, page_offsets, k,
            v, out, lse, q_rope, k_rope, q_scale, k_scale, v_scale, out_scale, sinks, alibi_slopes,
            block_indices, bool(keep_padding), status,
            None if capture is None else os.fsencode(capture), bool(capture_tensors), stream,
        )  # fmt: skip
        return out
