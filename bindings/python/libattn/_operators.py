"""The custom operators `torch.ops.libattn.*`, which stand for calls in a compiled graph.

Each takes its call's keywords, with every tensor that the call reaches through a handle, and its
schema marks those that it writes. A compiler may give it other memory in each run, so it keeps no
tensor. A workspace is not marked: it is scratch, and only the library can read it.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch

from libattn import _keywords
from libattn._cache import Cache
from libattn._one_shot import attention, merge
from libattn._plan import Scheduled
from libattn._recur import State
from libattn._tracing import handles
from libattn._types import DTYPE_NAMES

Arguments = dict[str, Any]

_UNTRACEABLE = ("stream", "capture", "capture_tensors")
_SCHEMA_TYPES = {Any: "Tensor", int: "int", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES[Sequence[int]] = "int[]"
_REMEMBERED_SCHEDULES = 256

_library = torch.library.Library("libattn", "DEF")

parameters: dict[str, dict[str, str]] = {}
"""Each operator's parameters in order, with their types."""


def _types_of(keywords: type, prefix: str = "") -> dict[str, str]:
    hints = get_type_hints(keywords).items()
    return {prefix + name: _SCHEMA_TYPES[hint] for name, hint in hints if name not in _UNTRACEABLE}


def _tensors(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Tensor")


def _operator(
    types: dict[str, str],
    *,
    writes: Sequence[str] = (),
    returns: str = "()",
    fake: Callable[[Arguments], Any] = lambda _: None,
) -> Callable[[Callable[[Arguments], Any]], None]:
    """Defines the operator that is named after a function. `fake` makes results with no values."""

    def given(values: tuple[Any, ...]) -> Arguments:
        return {name: value for name, value in zip(types, values, strict=True) if value is not None}

    def define(function: Callable[[Arguments], Any]) -> None:
        name = function.__name__.removeprefix("_")
        marks = {written: f"(a{index}!)" for index, written in enumerate(writes)}
        schema = ", ".join(f"{kind}{marks.get(key, '')}? {key}" for key, kind in types.items())
        parameters[name] = types
        _library.define(f"{name}({schema}) -> {returns}")
        _library.impl(name, lambda *values: function(given(values)), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"libattn::{name}", lambda *values: fake(given(values)), lib=_library
        )

    return define


def _take(arguments: Arguments, prefix: str) -> Arguments:
    names = [name for name in arguments if name.startswith(prefix)]
    return {name.removeprefix(prefix): arguments.pop(name) for name in names}


# ---- Caches ----

_CACHE = _tensors("cache_k", "cache_v") | _types_of(_keywords.CacheDesc, "cache_")
_CACHE |= {"cache_backend": "SymInt", "cache_dtype": "int"}


def _take_cache(arguments: Arguments, prefix: str = "cache_") -> Cache | None:
    if not (desc := _take(arguments, prefix)):
        return None
    return Cache(handles[desc.pop("backend")], dtype=DTYPE_NAMES.get(desc.pop("dtype")), **desc)


def _on_cache(method: Callable[..., None], arguments: Arguments) -> None:
    method(_take_cache(arguments), **arguments)


@_operator(
    _CACHE | _tensors("slots", "k", "v") | _types_of(_keywords.WriteArgs),
    writes=("cache_k", "cache_v", "q", "status"),
)
def _write(arguments: Arguments) -> None:
    _on_cache(Cache.write, arguments)


@_operator(
    _CACHE | _tensors("page_table", "offsets") | _types_of(_keywords.GatherArgs),
    writes=("k", "v", "status"),
)
def _gather(arguments: Arguments) -> None:
    _on_cache(Cache.gather, arguments)


@_operator(
    _CACHE | _tensors("sources", "destinations") | _types_of(_keywords.CopyArgs),
    writes=("cache_k", "cache_v", "status"),
)
def _copy(arguments: Arguments) -> None:
    _on_cache(Cache.copy, arguments)


# ---- Steps ----

_BATCH = _tensors("q_offsets", "kv_lens") | _types_of(_keywords.Batch)

# By workspace, the step that was last scheduled there, and where its arrays were. A schedule holds
# their addresses, so a run that is given them elsewhere has to schedule again.
_schedules: dict[object, tuple[object, Scheduled]] = {}


def _place(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype


def _signature(plan: Any, batch: Arguments) -> object:
    return plan, {name: _place(array) for name, array in batch.items() if name != "status"}


def _schedule_and_remember(plan: Any, batch: Arguments) -> Scheduled:
    step: Scheduled = plan.schedule(**batch)
    step._release_tensors()
    _schedules[_place(batch["workspace"])] = _signature(plan, batch), step
    for oldest in list(_schedules)[:-_REMEMBERED_SCHEDULES]:
        _schedules.pop(oldest, None)
    return step


def _copies(arguments: Arguments) -> list[torch.Tensor]:
    return [array.clone() for array in arguments["arrays"]]


@_operator({"arrays": "Tensor[]"}, returns="Tensor[]", fake=_copies)
def _snapshot(arguments: Arguments) -> list[torch.Tensor]:
    """Fixes arrays in memory. A compiler may compute any other input afresh for each run."""
    return _copies(arguments)


def _new_workspace(arguments: Arguments) -> torch.Tensor:
    return arguments["q_offsets"].new_empty(arguments.pop("workspace_size"), dtype=torch.uint8)


def _scheduled_workspace(arguments: Arguments) -> torch.Tensor:
    arguments["workspace"] = _new_workspace(arguments)
    _schedule_and_remember(handles[arguments.pop("plan")], arguments)
    return arguments["workspace"]


_SCHEDULE = {"plan": "SymInt", "workspace_size": "SymInt"}
_SCHEDULE |= {name: kind for name, kind in _BATCH.items() if name not in ("workspace", "status")}


@_operator(
    _SCHEDULE | _tensors("status"), writes=("status",), returns="Tensor", fake=_new_workspace
)
def _schedule(arguments: Arguments) -> torch.Tensor:
    return _scheduled_workspace(arguments)


@_operator(_SCHEDULE, returns="Tensor", fake=_new_workspace)
def _schedule_without_status(arguments: Arguments) -> torch.Tensor:
    """Inductor fails on an operator that has a result, and is given nothing that it may write."""
    return _scheduled_workspace(arguments)


_STEP = {"plan": "SymInt"}
_STEP |= {f"batch_{name}": kind for name, kind in _BATCH.items() if name != "status"}


def _take_step(arguments: Arguments) -> Any:
    plan, batch = handles[arguments.pop("plan")], _take(arguments, "batch_")
    signature, step = _schedules.get(_place(batch["workspace"]), (None, None))
    if step is None or signature != _signature(plan, batch):
        step = _schedule_and_remember(plan, batch)
    return step


@_operator(
    _STEP
    | _CACHE
    | {f"extra_{name}": kind for name, kind in _CACHE.items()}
    | _tensors("q", "page_table")
    | _types_of(_keywords.RunArgs),
    writes=("out", "lse", "status"),
)
def _run(arguments: Arguments) -> None:
    cache, extra_cache = _take_cache(arguments), _take_cache(arguments, "extra_cache_")
    _take_step(arguments).run(cache=cache, extra_cache=extra_cache, **arguments)


@_operator(
    _STEP | _CACHE | _tensors("q", "page_table") | _types_of(_keywords.SelectArgs),
    writes=("indices", "index_lens", "status"),
)
def _select(arguments: Arguments) -> None:
    _take_step(arguments).run(cache=_take_cache(arguments), **arguments)


_STATE = _tensors("recurrent", "conv") | {"first_slot": "int", "backend": "SymInt"}


def _take_state(arguments: Arguments, prefix: str) -> State | None:
    desc = _take(arguments, prefix)
    return State(handles[desc.pop("backend")], **desc) if desc else None


@_operator(
    _STEP
    | {prefix + name: kind for prefix in ("state_", "draft_") for name, kind in _STATE.items()}
    | _tensors("q", "k", "v", "slots")
    | _types_of(_keywords.RecurArgs),
    writes=("state_recurrent", "state_conv", "draft_recurrent", "draft_conv", "out", "status"),
)
def _recur(arguments: Arguments) -> None:
    state, drafts = _take_state(arguments, "state_"), _take_state(arguments, "draft_")
    _take_step(arguments).run(state=state, draft_state=drafts, **arguments)


# ---- Merges and one-shot calls ----

_PARTIALS = {"outs": "Tensor[]", "lses": "Tensor[]"}


@_operator(
    {"backend": "SymInt", "out": "Tensor"} | _PARTIALS | _types_of(_keywords.MergeArgs),
    writes=("out", "lse"),
)
def _merge_into(arguments: Arguments) -> None:
    handles[arguments.pop("backend")].merge(**arguments)


def _fake_state(like: torch.Tensor, dim: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    rows = like.shape[:2]
    return like.new_empty((*rows, dim), dtype=dtype), like.new_empty(rows, dtype=torch.float32)


def _fake_merge(arguments: Arguments) -> tuple[torch.Tensor, ...]:
    first = arguments["outs"][0]
    return _fake_state(first, first.shape[-1], first.dtype)


@_operator(_PARTIALS | _tensors("sinks"), returns="(Tensor, Tensor)", fake=_fake_merge)
def _merge(arguments: Arguments) -> tuple[torch.Tensor, ...]:
    return merge(**arguments)


def _fake_attention(arguments: Arguments) -> list[torch.Tensor]:
    q = arguments["q"]
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    out, lse = _fake_state(q, arguments["v"].shape[-1], dtype)
    return [out, lse] if arguments["return_lse"] else [out]


@_operator(
    _tensors("q", "k", "v", "q_offsets", "kv_lens", "page_table", "block_indices")
    | _tensors("sinks", "k_scale", "v_scale")
    | {"causal": "bool", "window": "SymInt", "scale": "float", "softcap": "float"}
    | {"return_lse": "bool"},
    returns="Tensor[]",
    fake=_fake_attention,
)
def _attention(arguments: Arguments) -> list[torch.Tensor]:
    result = attention(**arguments)
    return list(result) if arguments["return_lse"] else [result]
