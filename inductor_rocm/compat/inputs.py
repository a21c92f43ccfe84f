"""Reach a graph's inputs, such as its weights, from any point of the lowering."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_node_due_to_unsupported_type, lowerings, pointwise_cat
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.ir import Node
from inductor_rocm.compat.joint_graph import is_written

aten = torch.ops.aten

_OF_MEMORY = ("as_strided", "resize", "aten.set")
_VIEWS = (
    aten.permute.default,
    aten.reshape.default,
    aten.view.default,
    aten.view.dtype,
    aten.slice.Tensor,
    aten.select.int,
    aten.unsqueeze.default,
    aten.split.Tensor,
    aten.split_with_sizes.default,
)


def view_of_input(node: torch.fx.Node) -> Node | None:
    """Lower `node` out of turn, if it is a view of an input that has not been written to."""
    view = _lowered(node)
    return view if isinstance(view, ir.TensorBox) and is_input(view) else None


def ready_value(node: torch.fx.Node) -> Any:
    """The value of a node that has been lowered already, or else of a view of an input, or None."""
    is_earlier = node < V.graph.current_node and node in V.graph.env
    return V.graph.env[node] if is_earlier else view_of_input(node)


def computed_in_line(nodes: Sequence[torch.fx.Node]) -> Node | None:
    """Lower ops again, from the graph's inputs on, with none of their results stored for reuse.

    Return the last one's, or None if they need more than inputs that have not been written to.
    That includes a result that was changed in place, and one whose place in memory matters.
    """
    values: dict[torch.fx.Node, Any] = {}
    for node in nodes:
        if node.op != "call_function":
            values[node] = _lowered(node)
            if node.op == "placeholder" and view_of_input(node) is None:
                return None
            continue
        reads_memory = any(word in str(node.target) for word in _OF_MEMORY)
        if reads_memory or is_written(node) or fallback_node_due_to_unsupported_type(node):
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        with V.graph.set_current_node(node), V.set_current_node(node):
            is_cat = node.target is aten.cat.default and _joins_alike(node)
            lower: Any = _cat if is_cat else V.graph.call_function
            values[node] = lower(*args) if is_cat else lower(node.target, args, kwargs)
    return values[nodes[-1]]


def _joins_alike(cat: Any) -> bool:
    result, parts = cat.meta["val"], [part.meta["val"] for part in cat.args[0]]
    return not cat.kwargs and all(part.dtype == result.dtype and part.numel() for part in parts)


def _cat(parts: Sequence[Node], axis: int = 0) -> Node:
    return pointwise_cat(parts, axis % len(parts[0].get_size()))


def is_input(node: Node) -> bool:
    if not ir.is_storage_and_layout(node):
        return False
    graph, name = V.graph, node.get_name()
    if name not in graph.graph_inputs and name not in graph.constants:
        return False
    return name not in graph.mutated_buffers and not graph.is_unspec_arg(name)


def _lowered(node: Any) -> Any:
    steps = []
    while node.op not in ("placeholder", "get_attr"):
        if not _is_constant_view(node):
            return None
        steps.append(node)
        node = node.args[0]
    if node.op == "placeholder":
        value: Any = V.graph.graph_inputs.get(V.graph.qualify_name(node.target))
    else:  # a frozen weight
        value = V.graph.get_attr(node.target, (), {})
    for step in reversed(steps):
        if value is not None and step.target is operator.getitem:
            value = value[step.args[1]]
        elif ir.is_storage_and_layout(value):
            value = lowerings[step.target](value, *step.args[1:])
        else:
            return None
    return value


def _is_constant_view(node: Any) -> bool:
    if node.target not in (*_VIEWS, operator.getitem) or node.kwargs:
        return False
    source, *rest = node.args
    if node.target is aten.view.dtype and source.meta["val"].itemsize != rest[0].itemsize:
        return False  # Inductor leaves that to ATen
    # A view of a tensor whose size depends on data binds new sizes, in its own turn.
    return not (
        any(isinstance(leaf, torch.fx.Node) for leaf in tree_leaves(rest))
        or free_unbacked_symbols(source.meta.get("val"))
    )
