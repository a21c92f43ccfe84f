"""Find the matmuls of experts in a graph, and bring each into one form."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import joint_graph
from inductor_rocm.ops.gemm.experts.custom_op import Form, Kind, Operands
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph

aten = torch.ops.aten

_FALLBACK, _ITS_BACKWARD = (
    f"transformers.grouped_mm_fallback{x}.default" for x in ("", "_backward")
)
_GROUPED = (
    _FALLBACK,
    *(f"aten.{x}.default" for x in ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")),
)
_ROW_WISE = 1  # of `F.ScalingType`
_INDICES = (torch.int32, torch.int64)
_MOST_EXPERTS = 1024  # a workgroup reads all the offsets at once


class Found(NamedTuple):
    node: Node  # whose value it is
    form: Form
    operands: Operands
    is_turned: bool = False  # whether that value is its transpose
    picks: Sequence[Node] = ()  # each `stored[ids]`, if the weights are dequantised after that


def traced(node: Any) -> torch.Tensor:
    return node.meta["val"]


def are_equal(one: Any, other: Any) -> bool:
    return statically_known_true(one == other)


def find(node: Node) -> Iterator[Found]:
    """This may add views to the graph."""
    args: Any = node.args
    if node.target is aten.bmm.default:
        ways = (way(node, is_left) for way in (_picked, _picked_first) for is_left in (False, True))
        yield from itertools.islice(filter(None, ways), 1)
    elif str(node.target) == _ITS_BACKWARD:
        x, weights, ends, gradient = args
        for user in [*node.users]:
            pair = (
                (gradient, turned(node, weights))
                if user.args[1] == 0
                else (turned(node, x), gradient)
            )
            yield from _grouped(user, pair[0], pair[1], ends)
    elif str(node.target) in _GROUPED:
        names = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
        named: Any = dict(zip(names, args, strict=False)) | node.kwargs
        scales: Any = [named[name] for name in ("scale_a", "scale_b") if name in named]
        is_plain = named.get("bias") is None and named.get("scale_result") is None
        if "recipe_a" in named:  # then there are lists of scales
            recipes = [*named["recipe_a"], *named["recipe_b"]]
            others = (x for name in ("swizzle_a", "swizzle_b") for x in named[name])
            is_plain &= recipes == [_ROW_WISE] * 2 and not any(
                [*others, named.get("contraction_dim")]
            )
            scales = [each[0] for each in scales]
        if is_plain and all(traced(each).dtype == torch.float32 for each in scales):
            fast = bool(named.get("use_fast_accum"))
            yield from _grouped(node, args[0], args[1], named.get("offs"), scales, fast)


def turned(before: Node, matrices: Node) -> Node:
    *batch, down, across = range(traced(matrices).dim())
    return joint_graph.call(before, aten.permute.default, matrices, [*batch, across, down])


def as_matrix(before: Node, tensor: Node) -> Node:
    """With its last axis as the columns."""
    if traced(tensor).dim() == 2:
        return tensor
    return joint_graph.inline(before, lambda x: x.flatten(0, -2), tensor)


def _grouped(
    node: Node, a: Node, b: Node, ends: Any, scales: Any = (), fast_sums: bool = False
) -> Iterator[Found]:
    ranks = traced(a).dim(), traced(b).dim()
    count = traced(a if ends is None else ends).shape[0]
    if not 0 < joint_graph.example(count) <= _MOST_EXPERTS:
        return
    experts, kind = int(count), Kind.DEPTH if ranks == (2, 2) else Kind.ROWS
    # The columns are grouped, or the result lies transposed, as a weight's gradient does.
    is_turned = ranks == (3, 2) or (
        kind is Kind.DEPTH and not are_equal(traced(node).stride(-1), 1)
    )
    if is_turned:
        a, b, scales = turned(node, b), turned(node, a), scales[::-1]
    if ranks == (3, 3):
        ends = joint_graph.inline(node, _even_ends, a)
        a = as_matrix(node, a)
    named = {}
    if scales:
        shared = (
            (lambda x: x.view(experts, -1))
            if kind is Kind.DEPTH
            else (lambda x: x.flatten().expand(experts, -1))
        )
        named["scale_a"] = joint_graph.inline(node, shared, scales[0])
        named["scale_b"] = joint_graph.inline(node, lambda x: x.reshape(experts, -1), scales[1])
    form = Form(kind, experts, traced(node).dtype, fast_sums=fast_sums)
    yield Found(node, form, Operands(a, [b], ends, **named), is_turned)


def _even_ends(batch: torch.Tensor) -> torch.Tensor:
    return torch.arange(1, len(batch) + 1, device=batch.device) * batch.shape[1]


def picking(node: Any) -> tuple[Node, Node] | None:
    """The tensor and the indices, if the node is `tensor[indices]`."""
    if node.target is not aten.index.Tensor or len(node.args[1]) != 1:
        return None
    tensor, (indices,) = node.args
    is_usable = (
        traced(indices).dtype in _INDICES and traced(indices).device == traced(tensor).device
    )
    return (tensor, indices) if is_usable else None


def _picked(node: Node, is_left: bool) -> Found | None:
    """`bmm(x, W[ids])`, with any views of `W[ids]` that keep each expert whole."""
    x, matrices = node.args[:: -1 if is_left else 1]
    order = -1 if is_left else 1
    source: Any = matrices
    while joint_graph.is_view(source) and source.target is not operator.getitem:
        source = source.args[0]
    view, rows = traced(matrices), traced(x).shape[1:][::order][0]
    if not (pair := picking(source)) or traced(pair[0]).dim() != 3 or type(rows) is not int:
        return None
    (weights, ids), whole = pair, traced(source)
    shape = [*traced(weights).shape]
    if view.dtype != whole.dtype or 0 in (rows, *map(joint_graph.example, (*shape, *view.shape))):
        return None
    if view.untyped_storage() is not whole.untyped_storage():  # a `reshape` that copies
        return None
    if not are_equal(view.storage_offset(), whole.storage_offset()):
        return None
    (k, n), (k_step, n_step) = view.shape[1:][::order], view.stride()[1:][::order]
    size, slots = shape[1] * shape[2], traced(ids).numel()
    if not _are_in_order(whole, size):
        return None
    for is_turned in (False, True):
        axes = [*zip(shape[1:], whole.stride()[-2:], strict=True)][:: -1 if is_turned else 1]
        (depth, down), (width, across) = axes
        # Several experts may lie side by side, so that they all read the same row.
        repeats = joint_graph.example(n) // joint_graph.example(width)
        tests = [(k, depth), (k_step, down), (n, repeats * width), (n_step, across)]
        tests += [(view.shape[0] * repeats, slots)]
        tests += [(width * across, size), (rows, 1)] * (repeats > 1)
        tests += [(view.stride(0), repeats * size)] * (not are_equal(view.shape[0], 1))
        if all(are_equal(*each) for each in tests):
            a = as_matrix(node, turned(node, x) if is_left else x)  # type: ignore[arg-type]
            form = Form(Kind.PICKED, int(shape[0]), traced(node).dtype, rows, repeats)
            b = turned(node, weights) if is_turned else weights
            return Found(node, form, Operands(a, [b], ids), is_left)
    return None


def _picked_first(node: Node, is_left: bool) -> Found | None:
    """`bmm(x, dequantise(codes[ids], scales[ids]))`, if the weights turn out to be readable."""
    x, matrices = cast(Any, node.args[:: -1 if is_left else 1])
    if not (subgraph := Subgraph(matrices)).looks_packed:
        return None
    found = ((each, picking(each)) for each in subgraph.nodes if each in subgraph.ops)
    pairs = {each: pair for each, pair in found if pair and pair[0].op == "placeholder"}
    rows, batch = traced(x).shape[2 if is_left else 1], Subgraph.shape(matrices)[0]
    if not pairs or type(rows) is not int or not batch:
        return None
    # The largest has the codes. Other indices may look up a table.
    codes, ids = max(pairs.values(), key=lambda pair: math.prod(Subgraph.shape(pair[0])))
    picks, experts = [each for each in pairs if pairs[each][1] is ids], Subgraph.shape(codes)[0]
    if any(Subgraph.shape(pairs[each][0])[0] != experts for each in picks):
        return None
    repeats, rest = divmod(math.prod(Subgraph.shape(ids)), batch)
    if rest or not repeats or (repeats > 1 and rows != 1):
        return None
    a, b = (turned(node, each) if is_left else each for each in (x, matrices))
    form = Form(Kind.PICKED, experts, traced(node).dtype, rows, repeats)
    return Found(node, form, Operands(as_matrix(node, a), [b], ids), is_left, picks)


def _are_in_order(picked: torch.Tensor, size: Any) -> bool:
    """Whether the picked experts lie one after another in memory, in the order of their indices."""
    *outer, _, _ = picked.shape
    return all(
        are_equal(length, 1) or are_equal(picked.stride(axis), size * math.prod(outer[axis + 1 :]))
        for axis, length in enumerate(outer)
    )
