"""Reach a graph's inputs, such as its weights, from any point of the lowering."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_node_due_to_unsupported_type, lowerings, pointwise_cat
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.ir import Node, converted, lower_with, settle, strided
from inductor_rocm.compat.joint_graph import is_view, is_written

aten = torch.ops.aten

_OF_MEMORY = ("as_strided", "resize", "aten.set")
_EARLY = "inductor_rocm_lowered_early"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WRITES = (aten.index_put_.default, aten.copy_.default)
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
    """The value of a node that is lowered already, a view of an input or a size, or else None."""
    if node < V.graph.current_node and node in V.graph.env:
        return V.graph.env[node]
    if isinstance(size := node.meta.get("val"), torch.SymInt):
        return None if free_unbacked_symbols(size) else size.node.expr
    return view_of_input(node)


def cast_behind(node: Any, *, is_only_use: bool = False) -> Any:
    """The cast of an input that `node` is a view of, as a weight is under autocast, or None."""
    while isinstance(node, torch.fx.Node) and not (is_only_use and len(node.users) > 1):
        if node.target is torch.ops.prims.convert_element_type.default or _EARLY in node.meta:
            source: Any = node.args[0]
            is_plain = source.meta["val"].dtype in _FLOATS and not free_symbols(node.meta["val"])
            is_ready = is_plain and not is_written(node) and view_of_input(source) is not None
            return node if is_ready else None
        if node.target is aten.view.dtype or not _is_constant_view(node):
            break
        node = node.args[0]
    return None


def before_cast(node: Any) -> Node | None:
    """For a node with a cast behind it: the same view of the input itself."""
    cast = cast_behind(node)
    view = cast and _lowered(node, {cast: view_of_input(cast.args[0])})
    return view if isinstance(view, ir.TensorBox) and is_input(view) else None


def cast_early(node: torch.fx.Node) -> Node:
    """Lower out of turn a node with a cast behind it. The cast is not done again in its turn."""
    cast = cast_behind(node)
    value, traced = cast.meta.get(_EARLY, ready_value(cast)), cast.meta["val"]
    if value is None:
        value = strided(converted(view_of_input(cast.args[0]), traced.dtype), traced.stride())
        cast.meta[_EARLY] = value
        settle(cast, value)
    return _lowered(node, {cast: strided(value, traced.stride())})


def base_of(node: Any) -> torch.fx.Node:
    """The tensor whose memory a view has, or the result of an op that works in place."""
    while is_view(node) or node.target in _WRITES:
        node = node.args[0]
    return node


def written_tensor(node: torch.fx.Node) -> torch.fx.Node | None:
    """What an op changes, if it is known to change nothing else.

    That is an input of the graph, or what was gathered for this op alone, as when a cache rolls.
    """
    base = base_of(node) if node.target in _WRITES else node
    is_own = base.target is aten.index.Tensor and [*base.users] == [node]
    return base if base.op == "placeholder" or is_own else None


def join_lazily(cat: torch.fx.Node) -> None:
    """Have a later `cat` computed where it is used, and not stored part by part."""
    is_lowered = not fallback_node_due_to_unsupported_type(cat)
    if cat.target is aten.cat.default and is_lowered and _joins_alike(cat):
        lower_with(cat, _cat)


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
    return not cat.kwargs and all(
        part.dtype == result.dtype and statically_known_true(part.numel() > 0) for part in parts
    )


def _cat(parts: Sequence[Node], axis: int = 0) -> Node:
    return pointwise_cat(parts, axis % len(parts[0].get_size()))


def is_input(node: Node) -> bool:
    if not ir.is_storage_and_layout(node):
        return False
    graph, name = V.graph, node.get_name()
    if name not in graph.graph_inputs and name not in graph.constants:
        return False
    return name not in graph.mutated_buffers and not graph.is_unspec_arg(name)


def _lowered(node: Any, given: Mapping[Any, Any] = MappingProxyType({})) -> Any:
    steps = []
    while node.op not in ("placeholder", "get_attr") and node not in given:
        if not _is_constant_view(node):
            return None
        steps.append(node)
        node = node.args[0]
    if node in given:
        value: Any = given[node]
    elif node.op == "placeholder":
        value = V.graph.graph_inputs.get(V.graph.qualify_name(node.target))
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
