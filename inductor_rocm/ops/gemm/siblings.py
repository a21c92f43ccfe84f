"""Projections of one input, such as Q, K and V: finding them, and whether one launch is faster.

Each keeps its own weights and its own output. The kernel picks between their addresses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_rocm.cache.entry import TIE, Entry
from inductor_rocm.compat import inputs, ir
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.epilogues import RESHAPES, epilogue_seconds
from inductor_rocm.ops.gemm import lookahead
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed.custom_op import packed_mm
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.sibling_epilogues import Followers, find_followers
from inductor_rocm.tuning.selection import whole_seconds

aten = torch.ops.aten

_MAX_MATMULS = 4  # each output lives from the launch on, however late it is needed
# The position of the input among the op's arguments.
_PROJECTIONS: dict[object, int] = {
    aten.mm.default: 0,
    aten.addmm.default: 1,
    packed_mm: 0,
}


@dataclass(frozen=True)
class Group:
    nodes: Sequence[torch.fx.Node]
    matmuls: Sequence[Matmul]
    problem: GemmProblem
    followers: Sequence[Followers | None]  # the ops that each can apply as its epilogue
    unfused_seconds: float  # what it loses to separate launches, which may fuse an epilogue

    def looks_faster(self, target: Target) -> bool:
        """By the cost model. What fails this is not worth timing."""
        apart = sum(part.estimated_seconds(target) for part in self.problem.parts())
        return self.problem.estimated_seconds(target) + self.unfused_seconds < apart * (1 - TIE)

    def was_slower(
        self, timing: Callable[[GemmProblem], Entry | None], target: Target, library_allowed: bool
    ) -> bool:
        """Whether the best kernel for each matmul, launched in a row, beats it by the clock."""
        parts = self.problem.parts()
        together, library_together = whole_seconds(timing(self.problem))
        ours, library = zip(*(whole_seconds(timing(part)) for part in parts), strict=True)
        best = sum(ours) - self.unfused_seconds
        if library_allowed:
            rivals = (t + p.widening_seconds(target) for t, p in zip(library, parts, strict=True))
            best = min(best, sum(map(min, ours, rivals)))
        # Each timing includes a fixed cost that launches in a row pay once. The library shows how
        # much, as it was timed both ways.
        counted_again = sum(library) - library_together
        if 0 < counted_again < math.inf:
            best -= counted_again
        return best < together < math.inf


def find_group(node: torch.fx.Node, matmul: Matmul, target: Target) -> Group | None:
    """Return `node` with the later projections of its input that one launch could compute."""
    if node.target not in _PROJECTIONS or (kind := _kind(matmul)) is None:
        return None
    members = {node: matmul}
    for other in ir.later_fx_nodes(node):
        if len(members) == _MAX_MATMULS or ir.may_write(other):
            break
        is_projection = other.target in _PROJECTIONS and ir.placement(other) == ir.placement(node)
        if is_projection and _has_same_input(node, other):
            sibling = _read_early(other, matmul.a, target)
            if sibling and _kind(sibling) == kind:
                members[other] = sibling
    if len(members) == 1:
        return None
    first, *rest = problems = [each.problem() for each in members.values()]
    followers = [*map(find_followers, members)]
    # The others usually share one elementwise kernel, as gate and up do.
    unfused = [
        epilogue_seconds(each, problem, target)
        for each, problem, own in zip(members, problems, followers, strict=True)
        if own is None
    ]
    problem = replace(first, siblings=tuple(rest))
    return Group([*members], [*members.values()], problem, followers, max(unfused, default=0))


def _kind(matmul: Matmul) -> Hashable:
    """What siblings must have in common. None for a matmul that cannot have any."""
    problem = matmul.problem()
    if problem.n.dynamic or (matmul.alpha, matmul.beta) != (1, 1):
        return None
    return problem.layout, problem.b.aligned, type(problem), tuple(matmul.inputs)


def _input(node: torch.fx.Node) -> Any:
    return node.args[_PROJECTIONS[node.target]]


def _has_same_input(one: torch.fx.Node, other: torch.fx.Node) -> bool:
    """Each linear layer flattens its input with a node of its own."""
    sources = [_input(one), _input(other)]
    sizes = (ir.as_traced(_input(each)).get_size() for each in (one, other))
    for index in range(2):
        while sources[index].target in RESHAPES:
            sources[index] = sources[index].args[0]
    return sources[0] is sources[1] and ir.same_size(*sizes)


def _read_early(node: torch.fx.Node, a: ir.Node, target: Target) -> Matmul | None:
    """Return a later projection of `a`, if it needs nothing else that is yet to be computed."""

    def value(argument: torch.fx.Node) -> ir.Node:
        if argument is _input(node):
            return a
        view = inputs.view_of_input(argument)
        return ir.as_traced(argument) if view is None else view

    matmul = lookahead.read(node, target.chip, value)
    if matmul is None:
        return None
    is_ready = all(map(inputs.is_input, [*matmul.weights, *matmul.epilogue_inputs.values()]))
    return matmul if is_ready else None
