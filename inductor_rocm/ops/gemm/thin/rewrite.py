"""Pair each thin matmul of a sum with a deep one, so that one launch can compute both."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_rocm.compat import graphs, ir, joint_graph, settings
from inductor_rocm.compat.hooks import define
from inductor_rocm.ops.epilogues import RESHAPES
from inductor_rocm.ops.gemm.packed.custom_op import packed_mm
from inductor_rocm.runtime.base import RuntimeOf

aten = torch.ops.aten

_HIGHEST_RANK = 128
_LEAST_DEPTH = 8  # of the other matmul, in multiples of the rank
_FEWEST_ROWS = 64  # with fewer, reading the weights takes all the time
# The place of the input among each op's arguments.
_DEEP: dict[object, int] = {aten.mm.default: 0, aten.addmm.default: 1, packed_mm: 0}


def _add_thin(a: Tensor, b: Tensor, alpha: float, total: Tensor) -> Tensor:
    """Inductor would take an `addmm` apart again. It lowers the operands in this order."""
    return torch.addmm(total, a, b, alpha=alpha)


add_thin = define("add_thin", _add_thin, lambda *args: args[-1].new_empty(args[-1].shape))


class _Term(NamedTuple):
    top: Node  # which the sum reads
    matmul: Node
    factor: float

    @property
    def depth(self) -> Any:
        return _traced(self.matmul.args[_DEEP[self.matmul.target]]).shape[1]

    def between(self) -> list[Node]:
        """From `top` down, without the matmul."""
        nodes = [self.top]
        while nodes[-1] is not self.matmul:
            nodes.append(nodes[-1].all_input_nodes[0])
        return nodes[:-1]


def pair_thin_matmuls(module: GraphModule, runtime_of: RuntimeOf) -> None:
    for body in () if settings.leaves_ops_to_aten() else graphs.graph_modules(module):
        nodes = [*body.graph.nodes]
        last = next((node for node in nodes if ir.may_write(node) and _may_change(node)), nodes[-1])
        changes = 0
        for root in (node for node in nodes if node < last and _is_root(node)):
            runtime = runtime_of(_traced(root).device)
            for deep, thin in [*_pairs(root)] if runtime and runtime.has_triton else ():
                _join(deep, thin)
                changes += 1
        if changes:
            body.graph.eliminate_dead_code()
            body.recompile()


def _traced(node: Any) -> Tensor:
    return node.meta["val"]


def _may_change(node: Node) -> bool:
    """Attention's and FlexAttention's higher-order ops change nothing."""
    return joint_graph.works_in_place(node) or "mutation" in str(node.target)


def _is_like(one: Any, other: Node) -> bool:
    if not (isinstance(one, Node) and graphs.is_plain_tensor(value := graphs.traced_value(one))):
        return False
    alike = (value.dtype, str(value.shape)) == (_traced(other).dtype, str(_traced(other).shape))
    return alike and joint_graph.is_contiguous(value) and ir.placement(one) == ir.placement(other)


def _is_sum(node: Node) -> bool:
    is_plain = node.target is aten.add.Tensor and not node.kwargs and _is_like(node, node)
    return is_plain and len(node.all_input_nodes) == 2 and all(_is_like(x, node) for x in node.args)


def _is_root(node: Node) -> bool:
    is_inner = len(node.users) == 1 and _is_sum(next(iter(node.users)))
    return _is_sum(node) and not is_inner and _traced(node).dtype in (torch.half, torch.bfloat16)


def _terms(root: Node) -> Iterator[_Term]:
    """The matmuls in a sum of sums that nothing else reads."""
    sums = [root]
    for each in sums:  # the list grows
        for top in (node for node in each.all_input_nodes if len(node.users) == 1):
            if _is_sum(top):
                sums.append(top)
            elif term := _term(top):
                yield term


def _term(top: Node) -> _Term | None:
    node: Any = top
    factor = 1.0
    while node.target not in _DEEP:
        if node.target is aten.mul.Tensor and type(node.args[1]) in (int, float):
            factor *= node.args[1]
        elif node.target not in RESHAPES:
            return None
        node = node.args[0]
        if not isinstance(node, Node) or len(node.users) > 1 or not _is_like(node, node):
            return None
    is_whole = _traced(node).dtype == _traced(top).dtype and ir.placement(node) == ir.placement(top)
    return _Term(top, node, factor) if is_whole and 0 < abs(factor) < math.inf else None


def _pairs(root: Node) -> Iterator[tuple[_Term, _Term]]:
    """Each thin matmul takes the nearest deep one, so that no operand lives much longer."""
    terms = sorted(_terms(root), key=lambda term: term.matmul)
    may_regroup = _traced(root).dtype != torch.half  # where a part of the sum could overflow
    free = {at: term for at, term in enumerate(terms) if type(term.depth) is int}
    for at, thin in [*free.items()]:
        is_thin = thin.matmul.target is aten.mm.default and 1 < thin.depth <= _HIGHEST_RANK
        if (
            at in free
            and is_thin
            and joint_graph.example(_traced(thin.matmul).size(0)) >= _FEWEST_ROWS
        ):
            fits = (
                place
                for place, deep in free.items()
                if deep.factor == 1
                and deep.depth >= _LEAST_DEPTH * thin.depth
                and _is_like(deep.matmul, thin.matmul)
                and (may_regroup or deep.top.users.keys() == thin.top.users.keys())
            )
            if (place := min(fits, key=lambda place: abs(place - at), default=None)) is not None:
                yield free.pop(place), free.pop(at)


def _join(deep: _Term, thin: _Term) -> None:
    """The later term becomes the sum of both, and the earlier one leaves its sum."""
    earlier, later = sorted([deep, thin], key=lambda term: term.matmul)
    (needless,) = earlier.top.users
    if later is thin:
        thin.matmul.prepend(deep.matmul)
    before = later.matmul.next
    joined = joint_graph.call(before, add_thin, *thin.matmul.args, thin.factor, deep.matmul)
    joined.meta = deep.matmul.meta | {"val": _traced(joined)}
    for node in later.between():
        if node.target is aten.mul.Tensor:
            node.replace_all_uses_with(node.all_input_nodes[0])
    later.matmul.replace_all_uses_with(joined, lambda user: user is not joined)
    needless.replace_all_uses_with(
        next(x for x in needless.all_input_nodes if x is not earlier.top)
    )
    for node in (needless, *earlier.between()):
        node.graph.erase_node(node)
