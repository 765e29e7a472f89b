"""Finds, in the graph that Dynamo traced, the norms and RoPE that a cache write can take over.

    q, k, v = split(projection)
    q, k = rope(norm(q), norm(k))
    attention(q, k, v, after=cache_update(k, norm(v)))

The norms are optional, and views may lie between these steps. A layer that does anything else to Q
or K after RoPE, or that uses any of these values again, is left as it is.
"""

import contextlib
from typing import Any

from torch.fx import GraphModule, Node

from libattn.vllm import _rope
from libattn.vllm._graph import (
    NoMatch,
    argument,
    erase_unused,
    fake_mode_of,
    is_private,
    model_tensor,
    name,
    readers,
    require,
    value,
)


class _Path:
    """The way of Q, K or V to its layer, followed backwards."""

    def __init__(self, given: Node) -> None:
        self.head_size: int = value(given).shape[-1]
        self.nodes: list[Node] = []
        self.skipped: dict[Node, Node] = {}  # What the write will compute, and from what.
        self.norm: str | None = None
        self.weight: Node | None = None
        self.eps: float | None = None
        self._follow_views(given)

    @property
    def source(self) -> Node:
        return self.nodes[-1]

    def _follow_views(self, node: Node) -> None:
        self.nodes.append(node)
        while name(self.source) in ("view", "reshape", "flatten", "unflatten"):
            self.nodes.append(self.source.args[0])

    def skip_to(self, node: Node) -> None:
        self.skipped[self.source] = node
        self._follow_views(node)

    def skip_norm(self) -> None:
        norm = self.source
        if name(norm) != "vllm_ir.rms_norm" or value(norm).shape[-1] != self.head_size:
            return
        weight, self.eps = argument(norm, 1, "weight"), argument(norm, 2, "epsilon")
        require(argument(norm, 3, "variance_size") is None)
        require(isinstance(self.eps, float) and self.eps > 0)
        self.norm = "plain" if weight is None else "weight"
        if name(weight) == "add" and weight.args[1] == 1 and not weight.kwargs:
            self.norm, weight = "one_plus_weight", weight.args[0]
        if weight is not None:
            self.weight = model_tensor(weight)
            require(value(self.weight).shape == (self.head_size,))
        self.skip_to(norm.args[0])

    def check(self, layer: set[Node]) -> None:
        """Requires that only the layer will notice, and that the write can read the source."""
        if not self.skipped:
            return
        require(set(readers(self.nodes[0])) <= layer)
        require(all(len(readers(node)) == 1 for node in self.nodes[1:]))
        require(all(value(node).dtype == value(self.source).dtype for node in self.nodes))
        # Each node must have a token's heads end to end, so that a view can stand for it.
        row = value(self.nodes[0]).shape[1:].numel()
        require(all(_has_rows_of(value(node), row) for node in self.nodes))

    def bypass(self) -> None:
        for result, source in self.skipped.items():
            result.replace_all_uses_with(source)
        with fake_mode_of(self.source.graph):
            for node in self.nodes[:-1] if self.skipped else ():  # They take the source's strides.
                node.meta["example_value"] = value(self.source).view(value(node).shape)


def _has_rows_of(tensor: Any, row: int) -> bool:
    """Whether its last axes are `row` values in a run, with each run on a 16-byte boundary."""
    run = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if run == row:
            return bool(stride % 8 == 0 and tensor.storage_offset() % 8 == 0)
        if not isinstance(size, int) or (size > 1 and stride != run):
            return False
        run *= size
    return False


def _fuse(update: Node, write: Any, tables: _rope.Tables) -> bool:
    """Returns whether the write took a norm too."""
    require(len(update.users) == 1 and len(update.args) == 3)
    (attention,) = update.users
    require(name(attention) == "vllm.unified_attention_with_output")
    q, k, v = paths = [_Path(node) for node in (attention.args[0], *update.args[:2])]
    require(len({(path.head_size, value(path.source).dtype) for path in paths}) == 1)

    rope = _rope.match(q.source, k.source, q.head_size)
    q.skip_to(rope.q)
    k.skip_to(rope.k)
    for path in paths:
        path.skip_norm()
        path.check({update, attention})
    require(is_private(q.source))
    epsilons = {path.eps for path in paths if path.norm}
    require(len(epsilons) <= 1)
    require(len({value(path.weight).dtype for path in paths if path.weight}) <= 1)

    for path in paths:
        path.bypass()
    norms = [each for path in paths for each in (path.norm, path.weight)]
    args = attention.args[0], *update.args, *rope.angles(tables), rope.rotary
    with update.graph.inserting_before(attention):
        fused = update.graph.call_function(write, (*args, next(iter(epsilons), None), *norms))
    fused.meta["example_value"] = None
    update.replace_all_uses_with(None)
    update.graph.erase_node(update)
    erase_unused([result for path in paths for result in path.skipped])
    return bool(epsilons)


def fuse_writes(module: GraphModule, write: Any) -> tuple[int, int]:
    """Replaces each cache update that it can with a call of `write`.

    Returns how many there were, and how many of those had norms.
    """
    tables: _rope.Tables = {}
    normed = []
    for node in list(module.graph.nodes):
        if name(node) == "vllm.unified_kv_cache_update":
            with contextlib.suppress(NoMatch):
                normed.append(_fuse(node, write, tables))
    module.graph.lint()
    module.recompile()
    return len(normed), sum(normed)
