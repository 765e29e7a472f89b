"""Each call as torch.compile traces it: one operator, with the tensors of its handles spelt out.

A call that no operator can stand for breaks the graph, and runs as it does outside one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from libattn import _one_shot
from libattn._backend import Backend
from libattn._cache import Cache
from libattn._operators import Arguments, parameters
from libattn._plan import Scheduled, Step
from libattn._recur import RecurStep, State
from libattn._select import SelectStep
from libattn._types import Tensor


def _call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


_outside_the_graph = torch.compiler.disable(_call)


def _is_plain_tensor(value: object) -> bool:
    """Only an eager call can make a backward pass through its result fail."""
    if not isinstance(value, torch.Tensor):
        return False
    return not (torch.is_grad_enabled() and value.requires_grad)


def _suits(kind: str | None, value: Any) -> bool:
    if kind == "Tensor[]":
        return len(value) > 0 and all(_is_plain_tensor(item) for item in value)
    return _is_plain_tensor(value) if kind == "Tensor" else kind is not None


def _fits(operator: str, arguments: Arguments) -> bool:
    types = parameters[operator]
    return all(value is None or _suits(types.get(key), value) for key, value in arguments.items())


def _emit(operator: str, arguments: Arguments) -> Any:
    values = [arguments.get(name) for name in parameters[operator]]
    return getattr(torch.ops.libattn, operator).default(*values)


def _prefixed(prefix: str, arguments: Arguments) -> Arguments:
    return {prefix + name: value for name, value in arguments.items()}


def _view(cache: Cache) -> Arguments:
    return _prefixed("cache_", {"backend": cache._backend._number, **cache._desc})


def _holds_gradients(cache: Cache) -> bool:
    return torch.is_grad_enabled() and cache._may_hold_gradients


def _view_of_part(cache: Cache, part: str) -> Arguments:
    """A cache whose K is the "k" or the "v" of this one, and that has no V of its own."""
    pages, scale = cache._desc[part], cache._desc.get(f"{part}_scale")
    desc = {"k": pages, "k_scale": scale, "dim_v": pages.shape[-1], "v": None, "v_scale": None}
    return {**_view(cache), **_prefixed("cache_", desc), "cache_dim_qk": None}


def _part_by_part(method: str, cache: Cache, keywords: Arguments) -> list[Arguments]:
    """The arguments of operators that do to K and to V, in turn, what one would do to both."""
    of_k, of_v = _view_of_part(cache, "k"), _view_of_part(cache, "v")
    if method == "copy":
        return [{**of_k, **keywords}, {**of_v, **keywords}]
    if keywords["v"] is None:
        return [{**(of_k if keywords["k"] is None else _view(cache)), **keywords}]
    for name, value in keywords.items():
        if name.startswith("v"):
            of_v["k" + name[1:]] = value
        else:
            of_k[name] = value
        if name in ("slots", "norm_eps", "status"):
            of_v[name] = value
    return [of_k, of_v]


def on_cache(method: str, cache: Cache, keywords: Arguments) -> None:
    """`method` is "write", "gather" or "copy"."""
    arguments = {**_view(cache), **keywords}
    if not _fits(method, arguments) or _holds_gradients(cache):
        if method == "write" and torch.is_grad_enabled():
            cache._may_hold_gradients = True
        _outside_the_graph(getattr(Cache, method), cache, **keywords)
    elif cache._shares_allocation and method != "gather":
        # Inductor lets an operator write one slice of an allocation in place, and copies the rest.
        for part in _part_by_part(method, cache, keywords):
            _emit(method, part)
    else:
        _emit(method, arguments)


def schedule(plan: Any, kind: type[Scheduled], batch: Arguments) -> Scheduled:
    # The graph owns the workspace. It could move a caller's, behind the back of other steps there.
    arguments = {"plan": plan._number, "workspace_size": plan.workspace_size, **batch}
    arguments["workspace"] = None
    if not _fits("schedule", arguments) or batch["q_offsets"] is None:
        step: Scheduled = _outside_the_graph(type(plan).schedule, plan, **batch)
        return step
    names = [name for name in batch if name != "status" and arguments[name] is not None]
    copies = _emit("snapshot", {"arrays": [batch[name] for name in names]})
    arrays = dict(zip(names, copies, strict=True))
    operator = "schedule_without_status" if batch.get("status") is None else "schedule"
    return kind(plan, {**arrays, "workspace": _emit(operator, {**arguments, **arrays})}, None)


def _of_step(step: Scheduled) -> Arguments:
    batch = {name: array for name, array in step._batch.items() if name != "status"}
    return {"plan": step._plan._number, **_prefixed("batch_", batch)}


def run(step: Step, cache: Cache | None, extra_cache: Cache | None, keywords: Arguments) -> Tensor:
    plan, q = step._plan, keywords["q"]
    arguments = {**_of_step(step), **keywords}
    for prefix, given in (("", cache), ("extra_", extra_cache)):
        if isinstance(given, Cache) and not _holds_gradients(given):
            arguments.update(_prefixed(prefix, _view(given)))
        else:
            arguments[prefix + "cache"] = given  # Fits only if it is None.
    if not _fits("run", arguments) or q is None:
        return _outside_the_graph(Step.run, step, cache=cache, extra_cache=extra_cache, **keywords)
    if arguments.get("out") is None:
        shape = (q.shape[0], *plan._out_row)
        arguments["out"] = q.new_empty(shape, dtype=getattr(torch, plan._out_dtype))
    _emit("run", arguments)
    return arguments["out"]


def select(step: SelectStep, cache: Cache, keywords: Arguments) -> Tensor:
    arguments, q = {**_of_step(step), **_view(cache), **keywords}, keywords["q"]
    if not _fits("select", arguments) or q is None or _holds_gradients(cache):
        return _outside_the_graph(SelectStep.run, step, cache=cache, **keywords)
    if arguments.get("indices") is None:
        arguments["indices"] = q.new_empty((q.shape[0], *step._plan._lists), dtype=torch.int32)
    _emit("select", arguments)
    return arguments["indices"]


def recur(step: RecurStep, state: State, drafts: State | None, keywords: Arguments) -> Tensor:
    plan, v = step._plan, keywords["v"]
    arguments, is_apart = {**_of_step(step), **keywords}, True
    for prefix, each in (("state_", state), ("draft_", drafts)):
        if each is not None:
            arguments.update(_prefixed(prefix, {"backend": each._backend._number, **each._desc}))
            # PyTorch cannot compile writes to views of one allocation in two types.
            is_apart = is_apart and not each._shares_allocation
    if not _fits("recur", arguments) or v is None or not is_apart:
        return _outside_the_graph(RecurStep.run, step, state=state, draft_state=drafts, **keywords)
    if arguments.get("out") is None:
        shape = (v.shape[0], *plan._out_row)
        arguments["out"] = v.new_empty(shape, dtype=getattr(torch, plan._out_dtype))
    _emit("recur", arguments)
    return arguments["out"]


def merge_into(backend: Backend, keywords: Arguments) -> None:
    arguments = {"backend": backend._number, **keywords}
    if _fits("merge_into", arguments):
        _emit("merge_into", arguments)
    else:
        _outside_the_graph(Backend.merge, backend, **keywords)


def _with_tensors(keywords: Arguments, like: Tensor, floats: Sequence[str]) -> Arguments:
    """Turns the lists and numbers that stand for tensors into tensors beside `like`."""
    arguments = dict(keywords)
    for name, value in keywords.items():
        if not isinstance(like, torch.Tensor) or not isinstance(value, (list, tuple, int, float)):
            continue
        if name in floats:
            arguments[name] = torch.tensor(value, dtype=torch.float32, device=like.device)
        elif name in ("q_offsets", "kv_lens", "page_table"):
            arguments[name] = torch.tensor(value, device=like.device)
    return arguments


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Any) -> Any:
    keywords = {"outs": list(outs), "lses": list(lses), "sinks": sinks}
    arguments = _with_tensors(keywords, outs[0] if len(outs) > 0 else None, ["sinks"])
    if _fits("merge", arguments):
        return _emit("merge", arguments)
    return _outside_the_graph(_one_shot.merge, **keywords)


def attention(**keywords: Any) -> Any:
    arguments = _with_tensors(keywords, keywords["q"], ["sinks", "k_scale", "v_scale"])
    if not _fits("attention", arguments):
        return _outside_the_graph(_one_shot.attention, **keywords)
    results = _emit("attention", arguments)
    return tuple(results) if keywords["return_lse"] else results[0]
