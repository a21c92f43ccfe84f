"""Compute `view_as_real(a * b)` from real and imaginary parts, which is how some models rotate.

Inductor leaves each complex op to ATen, so RoPE that is written this way fuses with nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_rocm.compat import graphs, joint_graph
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import RuntimeOf
from inductor_rocm.tuning.selection import Selector

aten = torch.ops.aten

_PART_DTYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
# Like the elementwise ops, these write all the values that they return.
_MAKERS = (
    aten._fft_c2c.default,
    aten._fft_r2c.default,
    aten.complex.default,
    aten.polar.default,
    torch.ops.prims.convert_element_type.default,
)
# Each of these does the same to both parts.
_MOVES = (
    aten.alias.default,
    aten.cat.default,
    aten.clone.default,
    aten.expand.default,
    aten.index.Tensor,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
)


class ComplexProducts(Op):
    def tracing(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        selector: Selector,
        inductor_options: dict[str, Any],
    ) -> contextlib.AbstractContextManager[object]:
        ours = functools.partial(rewrite, runtime=selector.runtime)
        inductor_options |= joint_graph.running(ours, (), inductor_options)
        return contextlib.nullcontext()

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return {}


class _Parts(NamedTuple):
    """Nodes of the complex tensor's shape, or numbers."""

    real: Any
    imaginary: Any


def rewrite(graph: Graph, runtime: RuntimeOf) -> None:
    if not graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        return
    known: dict[Node, _Parts] = {}
    for node in [*graph.nodes]:
        if not (_is_complex(node) and runtime(graphs.traced_value(node).device)):
            continue
        if joint_graph.reads_a_size(node):  # which each part would have to read anew
            continue
        if (parts := _computed(node, known)) is None:
            continue
        known[node] = parts
        for part in () if joint_graph.is_view(node) else parts:
            joint_graph.never_recompute(part)  # from inputs that eager would not have saved
        if node.target in _PRODUCTS:
            _replace_real_views(node, parts)
    graph.eliminate_dead_code()
    graph.owning_module.recompile()  # type: ignore[union-attr]


def _replace_real_views(product: Node, parts: _Parts) -> None:
    value, views = graphs.traced_value(product), [*product.users]
    # Any other user might keep an alias of what a view shows.
    if not views or any(each.target is not aten.view_as_real.default for each in views):
        return
    if len(views) > 1 and any(user.op == "output" for each in views for user in each.users):
        return  # the caller must get two tensors
    sizes, strides = ([*map(joint_graph.example, each)] for each in (value.shape, value.stride()))
    if not all(strides):  # they depend on data
        return
    order = sorted(range(value.dim()), key=lambda at: (-strides[at], sizes[at] == 1))

    def with_its_strides(*both: Tensor) -> Tensor:
        pairs = torch.stack([each.permute(order) for each in both], -1).contiguous()
        return pairs.permute(*map(order.index, range(len(order))), -1)

    pairs = joint_graph.inline(min(views), with_its_strides, *parts)
    for view in views:
        view.replace_all_uses_with(pairs)


def _is_complex(node: Node) -> bool:
    value = graphs.traced_value(node)
    return graphs.is_plain_tensor(value) and value.dtype in _PART_DTYPES


def _computed(node: Node, known: dict[Node, _Parts]) -> _Parts | None:
    """Add the ops that give the parts of `node`, in front of it. Those that nobody reads go."""
    value = graphs.traced_value(node)
    inline = functools.partial(joint_graph.inline, node)
    if node.target is aten.view_as_complex.default:
        return _from_pairs(node, node.args[0])
    if node.target is aten.polar.default and _are_beside(node, node.args):
        length, angle = node.args
        return _Parts(*(inline(_scaled, length, angle, wave) for wave in (torch.cos, torch.sin)))
    if node.target in _PRODUCTS and _are_beside(node, node.args):
        one, other = (_operand(node, each, known) for each in node.args)
        if one is None or other is None:
            return None
        dtype = _PART_DTYPES[value.dtype]
        return _Parts(*(inline(_product, [*one, *other], dtype, part) for part in range(2)))
    if node.target is aten._conj.default and (parts := _operand(node, node.args[0], known)):
        return _Parts(parts.real, inline(torch.neg, parts.imaginary))
    if node.target not in _MOVES:
        return None
    sources: Any = node.args[0] if node.target is aten.cat.default else [node.args[0]]
    if any(graphs.traced_value(each).dtype != value.dtype for each in sources):
        return None
    found = {each: _operand(node, each, known) for each in sources}
    if None in found.values():
        return None
    move: Any = aten.reshape.default if node.target is aten.view.default else node.target

    def moved(part: int) -> Node:
        args = torch.fx.map_arg(node.args, lambda x: found[x][part] if x in found else x)  # type: ignore[index]
        return inline(move, *args, **node.kwargs)

    return _Parts(moved(0), moved(1))


def _are_beside(node: Node, operands: Sequence[Any]) -> bool:
    """Whether each is a constant number, or a tensor on the result's device."""
    values = [graphs.traced_value(each) for each in operands if isinstance(each, Node)]
    return all(
        graphs.is_plain_tensor(x) and x.device == graphs.traced_value(node).device for x in values
    )


def _operand(user: Node, operand: Any, known: dict[Node, _Parts]) -> _Parts | None:
    if not isinstance(operand, Node):
        return _Parts(complex(operand).real, complex(operand).imag)
    value = graphs.traced_value(operand)
    if not value.is_complex():
        return _Parts(operand, 0.0)  # eager multiplies by this zero too, so an infinity gives NaN
    if operand not in known and _is_complex(operand) and _holds_its_values(operand):
        pairs = joint_graph.call(user, aten.view_as_real.default, operand)
        known[operand] = _from_pairs(user, pairs)
    return known.get(operand)


def _holds_its_values(node: Node) -> bool:
    """Whether it cannot be conjugated lazily.

    A gradient that is handed in may be, whatever the trace says, and so may the result of `linalg`.
    """
    value = graphs.traced_value(node)
    if value.is_conj() or value.is_neg():
        return False
    node = joint_graph.before_views(node)
    if node.op != "call_function":
        return not joint_graph.is_given_gradient(node)
    target: Any = node.target
    return torch.Tag.pointwise in getattr(target, "tags", ()) or target in _MAKERS


def _from_pairs(before: Node, pairs: Any) -> _Parts:
    return _Parts(*(joint_graph.call(before, aten.select.int, pairs, -1, at) for at in range(2)))


def _scaled(length: Tensor, angle: Tensor, wave: Any) -> Tensor:
    return length * wave(angle)


def _product(parts: Sequence[Any], dtype: torch.dtype, part: int) -> Tensor:
    a, b, c, d = (each.to(dtype) if torch.is_tensor(each) else each for each in parts)
    return a * d + b * c if part else a * c - b * d
