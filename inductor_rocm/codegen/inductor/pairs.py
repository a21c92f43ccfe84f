"""Epilogues in which an element needs two of a template's results: a rotation, or a gate.

Nothing here knows those ops. We compute which results each point of an elementwise loop reads. If
those are always one result or one pair, the thread that holds that result does the point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch

from inductor_rocm.codegen.fuser.dtypes import compute_type
from inductor_rocm.codegen.fuser.evaluation import Integers, Spread, evaluate
from inductor_rocm.codegen.fuser.ir import Graph, Op, Program, Unsupported, Value
from inductor_rocm.codegen.inductor.indexing import Indexer
from inductor_rocm.codegen.inductor.tracing import Tracer, index_dtype
from inductor_rocm.codegen.template import Pairing
from inductor_rocm.compat.ir import Expr


@dataclass(frozen=True)
class Member:
    """An elementwise loop of Inductor's that reads the template's result."""

    node: Any
    anchors: Spread  # for each point, the result whose thread does it
    stored: Spread | None  # where its points go, if other members may compute them again
    lower: Integers  # the columns that it reads together with a later one
    distances: frozenset[int]  # how much later


def read_member(node: Any, template: Any, earlier: Sequence[Member]) -> Member:
    """Raises `Unsupported` if no thread of the template would hold all that a point reads."""
    count, (rows, columns) = node.group[1][0], map(int, template.node.get_size())
    if not sympy.sympify(count).is_Integer or not 0 < count <= rows * columns:
        raise Unsupported("the loop has more points than the template has results")
    points = {"x": np.arange(int(count))}
    low, high, reads = np.full(count, rows * columns), np.full(count, -1), []

    def read(index: Value, mask: Value | None) -> Value:
        places, is_read = evaluate(index, points), True if mask is None else evaluate(mask, points)
        if places is None or is_read is None:
            raise Unsupported("data decide which results the loop reads")
        np.minimum(low, places, out=low, where=is_read != 0)
        np.maximum(high, places, out=high, where=is_read != 0)
        reads.append((places, is_read))
        return tracer.graph.make(Op.RESULT, template.node.get_dtype())

    tracer = _PairTracer(template, earlier, count, torch.int32, set(), read)
    tracer.run_point(node, tracer.x)
    reads_more = any(((at != low) & (at != high) & (is_read != 0)).any() for at, is_read in reads)
    if reads_more or (low > high).any() or (low // columns != high // columns).any():
        raise Unsupported("a point reads no result, or more than two of one row")
    # Of two points that read the same pair, the later is done by the second result's thread.
    is_first = np.zeros(count, bool)
    is_first[np.unique(low, return_index=True)[1]] = True
    anchors, is_pair = Spread.of(np.where(is_first, low, high)), low < high
    lower, distances = low[is_pair] % columns, np.unique((high - low)[is_pair]).tolist()
    return Member(node, anchors, _stored(node, tracer, points), lower, frozenset(distances))


def _stored(node: Any, tracer: Tracer, points: dict[str, Integers]) -> Spread | None:
    if node.has_aliasing_or_mutation() or len(tracer.stores) != 1 or tracer.stores[0].mask:
        return None
    places = evaluate(tracer.stores[0].index, points)
    return None if places is None else Spread.of(places)


def common_pairing(members: Sequence[Member]) -> Pairing:
    distances = frozenset().union(*(each.distances for each in members))
    if not distances:
        return Pairing()
    lower, distance = np.unique(np.concatenate([each.lower for each in members])), max(distances)
    starts = lower[~np.isin(lower - 1, lower)]
    period = 2 if distance == 1 else int(np.gcd.reduce(starts)) or 2 * distance
    if (
        len(distances) > 1
        or period % 2
        or period < 2 * distance
        or (lower % period >= distance).any()
    ):
        raise Unsupported("the loops pair the columns in different ways")
    if not np.isin(lower // period * period + distance - 1, lower).all():
        raise Unsupported("a run of paired columns is cut short")
    return Pairing(period, distance)


def trace_members(template: Any, members: Sequence[Member], local: Set[str]) -> Program:
    """The epilogue, for a template that hands over each result with its partner."""
    count, dtype = template.node.get_numel(), template.node.get_dtype()
    nodes = [template, *(each.node for each in members)]

    def read(index: Value, _: Value | None) -> Value:
        own, partner = (tracer.graph.make(Op.RESULT, dtype, detail=side) for side in (None, 1))
        return tracer.ops("where", tracer.ops("eq", index, tracer.x), own, partner)

    tracer = _PairTracer(template, members, count, index_dtype(nodes, count), local, read)
    tracer.take_result(template)
    for member in members:
        is_hit, point = member.anchors.point_at(tracer.x, tracer.ops)
        with tracer.under(is_hit):
            tracer.run_point(member.node, point)
    return Program(tracer.graph, tracer.size, None, tracer.stores, tracer.checks)


class _PairTracer(Tracer):
    """What one member reads of another is computed again, since another thread stores it."""

    def __init__(
        self,
        template: Any,
        members: Sequence[Member],
        count: Expr,
        dtype: torch.dtype,
        local: Set[str],
        read: Callable[[Value, Value | None], Value],
    ) -> None:
        graph = Graph()
        indexer = Indexer(graph, {"x": sympy.sympify(count), "r": sympy.S.One}, dtype)
        super().__init__(graph, indexer, local, {})
        self.graph, self.ops, self._read = graph, self._ops, read
        self.x, self.size = indexer.axis("x"), indexer.address(count)
        self._template = template.node.get_name()
        self._members = {name: each for each in members for name in each.node.get_buffer_names()}
        self._inlined: list[
            list[Value]
        ] = []  # collects the result of each member that is under way

    def run_point(self, node: Any, point: Value) -> None:
        lengths, variables = [*map(int, node.get_ranges()[0])], []
        for place, length in enumerate(lengths):
            below = math.prod(lengths[place + 1 :])
            digit = self.ops("floordiv", point, below) if below > 1 else point
            digit = self.ops("remainder", digit, length) if place else digit
            variables.append(self._indexer.bind(digit))
        outer = self._node
        self.run(node, [variables, []], per_element=False)
        self._node = outer

    def load(self, name: str, index: Expr) -> Value:
        if name == self._template:
            result = self._read(self._indexer.address(index), self._mask)
            return self.graph.cast(result, compute_type(result.dtype))
        member = self._members.get(name)
        if member is None and name not in self._written:
            return super().load(name, index)
        if member is None or member.stored is None:
            raise Unsupported("the loop reads what the template's other threads write")
        self._inlined.append([])
        self.run_point(
            member.node, member.stored.point_at(self._indexer.address(index), self.ops)[1]
        )
        (value,) = self._inlined.pop()
        return self.ops("to_dtype", value, member.node.node.get_dtype())

    def store(self, name: str, index: Expr, value: Value, mode: str | None = None) -> None:
        if mode is not None:
            raise Unsupported("the loop adds to memory")
        if self._inlined:
            self._inlined[-1].append(value)
        else:
            super().store(name, index, value)
