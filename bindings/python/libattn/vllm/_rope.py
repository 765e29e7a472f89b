"""Recognises RoPE in a traced graph: vLLM's own operator, and transformers' arithmetic."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from libattn.vllm._graph import (
    add_call,
    argument,
    arguments_of,
    model_tensor,
    name,
    readers,
    require,
    value,
)

Tables = dict[tuple[Node, Node], tuple[Node, Node]]  # Positions and cos_sin, by cos and sin.


@dataclass
class TableRope:
    """The model has a table of cosines and sines by position, as the write takes it."""

    q: Node
    k: Node
    rotary: str
    positions: Node
    cos_sin: Node

    def angles(self, tables: Tables) -> tuple[Node, Node]:
        return self.positions, self.cos_sin


@dataclass
class TokenRope:
    """The model computes [1, tokens, head_size] cosines and sines in each step."""

    q: Node
    k: Node
    cos: Node
    sin: Node
    rotary: str = "halves"

    def angles(self, tables: Tables) -> tuple[Node, Node]:
        """Makes of them a table with a row for each token, unless an earlier layer has."""
        if (self.cos, self.sin) not in tables:
            half = 0, slice(None), slice(value(self.cos).shape[-1] // 2)
            with self.cos.graph.inserting_before(max(self.cos, self.sin).next):
                cos_sin = add_call(
                    torch.cat,
                    [add_call(operator.getitem, x, half) for x in (self.cos, self.sin)],
                    -1,
                )
                rows = add_call("size", cos_sin, 0)
                positions = add_call(torch.arange, rows, device=value(cos_sin).device)
            tables[self.cos, self.sin] = positions, cos_sin
        return tables[self.cos, self.sin]


def match(q: Node, k: Node, head_size: int) -> TableRope | TokenRope:
    """Requires that `q` and `k` are the results of RoPE, and returns what it was given."""
    return (_match_operator if name(q) == "getitem" else _match_arithmetic)(q, k, head_size)


def _match_operator(q: Node, k: Node, head_size: int) -> TableRope:
    rope = q.args[0]
    require(name(rope) == "vllm_ir.rotary_embedding" and len(rope.args) == 6)
    require(q.args == (rope, 0) and k.args == (rope, 1) and len(rope.users) == 2)
    positions, q, k, size, cos_sin, is_neox = rope.args
    require(size == head_size and value(positions).stride() == (1,))
    return TableRope(q, k, "halves" if is_neox else "interleaved", positions, model_tensor(cos_sin))


def _match_arithmetic(q: Node, k: Node, head_size: int) -> TokenRope:
    (q, cos, sin), (k, *k_angles) = (_rotated(each, head_size // 2) for each in (q, k))
    require([cos, sin] == k_angles)
    for angles in (cos, sin):
        require(value(angles).shape[::2] == (1, head_size) and _has_equal_halves(angles))
    return TokenRope(q, k, cos, sin)


def _rotated(result: Node, half: int) -> tuple[Node, Node, Node]:
    """x, cos and sin in `x * cos + cat(-x[half:], x[:half]) * sin`, with heads before tokens."""
    total, *axes = arguments_of(result, "transpose", 3)
    straight, crossed = arguments_of(total, "add", 2)
    x, cos = arguments_of(straight, "mul", 2)
    turned, sin = arguments_of(crossed, "mul", 2)
    require(name(turned) == "cat" and argument(turned, 1, "dim") == -1 and len(turned.users) == 1)
    require(len(turned.args[0]) == 2)
    negated, first = turned.args[0]
    (second,) = arguments_of(negated, "neg", 1)
    require(arguments_of(first, "getitem", 2) == (x, (..., slice(None, half))))
    require(arguments_of(second, "getitem", 2) == (x, (..., slice(half, None))))
    require(name(x) == "transpose" and len(readers(x)) == 3 and list(x.args[1:]) == axes == [1, 2])
    require(value(x).dim() == 4 and value(x).shape[-1] == 2 * half)
    for angles in (cos, sin):
        require(name(angles) == "unsqueeze" and angles.args[1:] == (1,))
    return x.args[0], cos.args[0], sin.args[0]


def _has_equal_halves(node: Node) -> bool:
    """Whether it comes from `cat(x, x)` by steps that treat all values alike."""
    while name(node) in ("cos", "sin", "to", "float") or (
        name(node) == "mul" and isinstance(node.args[1], int | float)
    ):
        node = node.args[0]
    if name(node) != "cat" or argument(node, 1, "dim") != -1:
        return False
    return len(node.args[0]) == 2 and node.args[0][0] is node.args[0][1]
