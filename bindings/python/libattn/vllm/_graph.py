"""Questions about the nodes of a graph that Dynamo has traced."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node


class NoMatch(Exception):
    """The graph is not as a pattern expects."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


def name(node: object) -> str:
    """The method, function or operator that a node calls, such as "view" or "vllm_ir.rms_norm"."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    target = getattr(node.target, "overloadpacket", node.target)
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target).removeprefix("aten.")
    return str(getattr(target, "__name__", target))


def value(node: Node) -> Any:
    """A fake tensor with the node's type, shape and strides."""
    return node.meta["example_value"]


def fake_mode_of(graph: Graph) -> Any:
    values = (node.meta.get("example_value") for node in graph.nodes)
    return next(each.fake_mode for each in values if isinstance(each, torch.Tensor))


def argument(node: Node, index: int, keyword: str) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(keyword)


def readers(node: Node) -> list[Node]:
    """The users that need more than the node's shape."""
    return [user for user in node.users if name(user) not in ("size", "sym_size")]


def arguments_of(node: Node, called: str, count: int) -> tuple[Any, ...]:
    """Requires a call with so many arguments, whose result is read once."""
    require(name(node) == called and len(node.args) == count and len(readers(node)) == 1)
    require(not node.kwargs.keys() - {"dim"})
    return tuple(node.args)


def model_tensor(node: Node) -> Node:
    """Requires that the node is one of the model's tensors, in whichever type, and returns that."""
    while name(node) in ("_get_data_attr", "detach", "float", "to"):
        node = node.args[0]
    require(isinstance(node, Node) and node.op == "placeholder" and value(node).is_contiguous())
    return node


def is_private(node: Node) -> bool:
    """Whether the graph made this tensor's memory, and reads it only through this node, once."""
    if not name(node) or len(readers(node)) != 1:
        return False
    if node.target is operator.getitem and not isinstance(value(node.args[0]), torch.Tensor):
        split = node.args[0]
        parts = [user.args[1] if user.target is operator.getitem else None for user in split.users]
        is_disjoint = None not in parts and len(set(parts)) == len(parts)
        return name(split) in ("split", "chunk") and is_disjoint and is_private(split.args[0])
    memory = value(node).untyped_storage()
    return all(
        is_private(source)
        for source in node.all_input_nodes
        if isinstance(tensor := source.meta.get("example_value"), torch.Tensor)
        and tensor.untyped_storage() is memory
    )


def add_call(target: Any, *args: Any, **keywords: Any) -> Node:
    """Adds a call of a function, or of a method by its name, where its graph is inserting."""
    inputs: list[Node] = []
    torch.fx.map_arg(args, inputs.append)
    graph, fakes = inputs[0].graph, torch.fx.map_arg(args, value)
    is_method = isinstance(target, str)
    node = (graph.call_method if is_method else graph.call_function)(target, args, keywords)
    with fake_mode_of(graph):
        call = getattr(torch.Tensor, target) if is_method else target
        node.meta["example_value"] = call(*fakes, **keywords)
    return node


def erase_unused(nodes: list[Node]) -> None:
    """Erases those that nothing uses, and likewise what only they used."""
    while nodes:
        node = nodes.pop()
        if not node.users and not node._erased and node.op != "placeholder":
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
