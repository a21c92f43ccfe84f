"""Projections of one input, such as Q, K and V: finding them, and whether one launch is faster.

Each keeps its own weights and its own output. The kernel picks between their addresses.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_rocm.cache.entry import TIE, Entry
from inductor_rocm.compat import inputs, ir, joint_graph
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.epilogues import CASTS, RESHAPES, copying_seconds, epilogue_seconds
from inductor_rocm.ops.gemm import lookahead
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed.custom_op import packed_mm
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.sibling_epilogues import Followers, find_followers
from inductor_rocm.ops.gemm.thin.lowering import added_to
from inductor_rocm.tuning.selection import whole_seconds

aten = torch.ops.aten

_MAX_MATMULS = 4  # each output lives from the launch on, however late it is needed
_MAX_CANDIDATES = 16  # so that an input with many readers is searched in linear time
# The position of the input among the op's arguments.
_PROJECTIONS: dict[object, int] = {
    aten.mm.default: 0,
    aten.addmm.default: 1,
    packed_mm: 0,
}


Timing = Callable[[GemmProblem], Entry | None]
Readers = Callable[[torch.fx.Node], Sequence[torch.fx.Node]]  # `readers_of`, or a memo of it


@dataclass(frozen=True)
class Group:
    """A matmul with its siblings, if it has any. Their operands may have yet to be cast."""

    nodes: Sequence[torch.fx.Node]
    matmuls: Sequence[Matmul]
    problem: GemmProblem
    followers: Sequence[Followers | None] = ()  # each one's epilogue, or a gated pair's only one
    unfused_seconds: float = 0  # of the kernel that separate launches of ours would take over
    whole: GemmProblem | None = None  # the one matmul whose halves they are, if they are

    @property
    def _own_unfused_seconds(self) -> float:
        return 0 if self.problem.gated else self.unfused_seconds

    @property
    def apart(self) -> Sequence[GemmProblem]:
        """What is launched if the group is not."""
        return [self.whole] if self.whole else self.problem.parts()

    def looks_faster(self, target: Target) -> bool:
        """By the cost model. A group that fails this is not worth timing."""
        apart = sum(part.estimated_seconds(target) for part in self.apart)
        apart += self.unfused_seconds if self.whole else 0
        together = self.problem.estimated_seconds(target) + self._own_unfused_seconds
        return together < apart * (1 + TIE if self.problem.gated else 1 - TIE)

    def seconds_together(self, timing: Timing) -> float:
        return whole_seconds(timing(self.problem))[0] + self._own_unfused_seconds

    def seconds_apart(self, timing: Timing, target: Target, library_allowed: bool) -> float:
        """With the best kernel for each matmul, launched in a row."""
        parts = self.apart
        ours, library = zip(*(whole_seconds(timing(part)) for part in parts), strict=True)
        best = sum(ours) + (self.unfused_seconds if self.whole else 0)
        if library_allowed:
            rivals = (t + p.widening_seconds(target) for t, p in zip(library, parts, strict=True))
            best = min(best, sum(map(min, ours, rivals)) + self.unfused_seconds)
        # Each timing includes a fixed cost that launches in a row pay once. The library shows how
        # much, if it was timed both ways.
        counted_again = sum(library) - whole_seconds(timing(self.problem))[1]
        return best - counted_again if 0 < counted_again < math.inf else best

    def ready(self, target: Target) -> list[Matmul]:
        """The matmuls, with all their operands in memory."""
        a = self.matmuls[0].a
        later = (_read_early(node, a, target, inputs.cast_early) for node in self.nodes[1:])
        return [*self.matmuls[: 2 if self.whole else 1], *filter(None, later)]


def gating_seconds(problem: GemmProblem, target: Target) -> float:
    """Those of a kernel that reads both matmuls' outputs and writes one."""
    return copying_seconds([problem.parts()[0].output_bytes * 3 // 2], target)


def find_group(
    node: torch.fx.Node,
    matmul: Matmul,
    target: Target,
    takes_gates: Callable[[GemmProblem], bool],
    readers: Readers,
) -> Group | None:
    """Return `node` with the later projections of its input that one launch could compute.

    A shared launch cannot compute a LoRA adapter's sum too. So layers with adapters are siblings
    only of each other, and share a launch only if the first is not fused with its adapter.
    """
    if node.target not in _PROJECTIONS or (kind := _kind(matmul)) is None:
        return None
    members = {node: matmul}
    for other in _later_projections(node, readers(_source(node))):
        if bool(added_to(other)) != bool(added_to(node)):
            continue
        sibling = _read_early(other, matmul.a, target, ir.as_traced)
        if sibling and _kind(sibling) == kind:
            members[other] = sibling
        if len(members) == _MAX_MATMULS:
            break
    first, *rest = problems = [each.problem() for each in members.values()]
    nodes, matmuls = [*members], [*members.values()]
    if not rest:
        return Group(nodes, matmuls, first)
    problem = replace(first, siblings=tuple(rest))
    is_pair = [each.n for each in rest] == [first.n] and first.out_dtype is None
    if is_pair and (gate := find_followers(*members, launched_at=node)) and takes_gates(problem):
        seconds = gating_seconds(problem, target)
        return Group(nodes, matmuls, replace(problem, gated=True), [gate], seconds)
    followers = [find_followers(each, launched_at=node) for each in members]
    # The others usually share one elementwise kernel.
    unfused = [
        epilogue_seconds(each, problem, target)
        for each, problem, own in zip(members, problems, followers, strict=True)
        if own is None
    ]
    return Group(nodes, matmuls, problem, followers, max(unfused, default=0))


def _later_projections(
    node: torch.fx.Node, readers: Sequence[torch.fx.Node]
) -> Iterator[torch.fx.Node]:
    """Those of the same input, whose operands no op changes in the meantime."""
    start = bisect.bisect_right(readers, node)
    candidates = {*readers[start : start + _MAX_CANDIDATES]}
    written: set[torch.fx.Node | None] = set()
    for other in itertools.takewhile(lambda _: candidates, ir.later_fx_nodes(node)):
        if other in candidates:
            candidates.remove(other)
            if ir.placement(other) != ir.placement(node) or not _is_alike(node, other):
                continue
            casts = filter(None, map(inputs.cast_behind, other.all_input_nodes))
            operands = [_source(other), *other.all_input_nodes, *(each.args[0] for each in casts)]
            if written.isdisjoint(map(inputs.base_of, operands)):
                yield other
        elif ir.may_write(other):  # such as a write into a KV cache
            written.add(inputs.written_tensor(other))
            if None in written:
                return


def _kind(matmul: Matmul) -> Hashable:
    """What siblings must have in common. None for a matmul that cannot have any."""
    problem = matmul.problem()
    if problem.n.dynamic or (matmul.alpha, matmul.beta) != (1, 1):
        return None
    return problem.layout, problem.b.aligned, type(problem), tuple(matmul.inputs)


def input_of(node: torch.fx.Node) -> Any:
    return node.args[_PROJECTIONS[node.target]]


def _source(node: torch.fx.Node) -> Any:
    """Each linear layer flattens its input with a node of its own, and under autocast casts it."""
    source = _before_reshapes(input_of(node))
    # Two casts of a tensor are equal only if none of the three is changed in place.
    if source.target in CASTS and not any(map(joint_graph.is_written, (source, source.args[0]))):
        return _before_reshapes(source.args[0])
    return source


def _before_reshapes(node: Any) -> Any:
    while node.target in RESHAPES:
        node = node.args[0]
    return node


def readers_of(source: torch.fx.Node) -> list[torch.fx.Node]:
    """The projections that have this `_source`, in the graph's order."""
    reached = [source]
    for node in reached:
        reached += [user for user in node.users if user.target in (*RESHAPES, *CASTS)]
    users = (user for node in reached for user in node.users if user.target in _PROJECTIONS)
    return sorted({user for user in users if _source(user) is source})


def _is_alike(one: torch.fx.Node, other: torch.fx.Node) -> bool:
    first, second = (ir.as_traced(input_of(each)) for each in (one, other))
    is_same_type = first.get_dtype() == second.get_dtype()
    return is_same_type and ir.same_size(first.get_size(), second.get_size())


def _read_early(
    node: torch.fx.Node, a: ir.Node, target: Target, cast: Callable[[torch.fx.Node], ir.Node]
) -> Matmul | None:
    """Return a later projection of `a`, if it needs only inputs of the graph, or casts of them."""
    operands = {each: inputs.view_of_input(each) for each in node.all_input_nodes}
    operands[input_of(node)] = a
    missing = [each for each, value in operands.items() if value is None]
    if not all(map(inputs.cast_behind, missing)):
        return None
    operands |= {each: cast(each) for each in missing}
    return lookahead.read(node, target.chip, operands.__getitem__)
