"""What the tuner is asked about a graph's matmuls, so that they are all tuned as one batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from inductor_rocm.cache.entry import Entry
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.epilogues import LAUNCH_SECONDS, epilogue_seconds
from inductor_rocm.ops.gemm.halves import find_halves
from inductor_rocm.ops.gemm.libraries import keeping_subnormals
from inductor_rocm.ops.gemm.lookahead import later_matmuls
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.padding import Padding, find_padding
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.projection.lowering import find_projection
from inductor_rocm.ops.gemm.siblings import Group, find_group, readers_of
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.gemm.thin import lowering as thin
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.selection import LibraryChoice, Selector, whole_seconds


class Chooser:
    """Serves one graph on one device."""

    def __init__(self, selector: Selector, runtime: Runtime) -> None:
        self._selector, self._options = selector, selector.options
        self._runtime, self._target = runtime, runtime.target
        self.considered: set[torch.fx.Node] = set()  # as members of a group
        self._gated: set[torch.fx.Node] = set()
        self._inseparable: set[torch.fx.Node] = set()
        self._readers = functools.cache(readers_of)

    def task(self, problem: GemmProblem) -> GemmTask:
        return self._selector.task(problem, self._runtime)

    def is_elementwise(self, matmul: Matmul) -> bool:
        return self._options.kernels == "auto" and matmul.is_outer_product

    def timing(self, problem: GemmProblem) -> Entry | None:
        return self._selector.timing(self.task(problem))

    def select(self, task: GemmTask, surcharge: float) -> GemmConfig | LibraryChoice:
        if choice := keeping_subnormals(task, self._selector):
            return choice
        upcoming = self.upcoming(() if _stays_whole(task) else task.problem.parts())
        return self._selector.select(task, library_surcharge=surcharge, upcoming=upcoming)

    def consider(self, group: Group) -> None:
        self.considered.update(group.nodes)
        self._gated.update(group.nodes if group.problem.gated else ())
        self._inseparable.update(group.nodes if self._is_inseparable(group) else ())

    def separate(self, group: Group) -> None:
        """From now on its matmuls are expected one by one."""
        self._inseparable.difference_update(group.nodes)

    def epilogue_seconds(self, node: torch.fx.Node, problem: GemmProblem) -> float:
        """What a library loses because it cannot fuse an epilogue.

        A gated pair that is launched apart saves only a launch. Its first matmul is stored anyway,
        and on an H200 the second's epilogue reads that no faster than a kernel of its own does.
        """
        seconds = epilogue_seconds(node, problem, self._target)
        return min(seconds, LAUNCH_SECONDS) if node in self._gated else seconds

    def widening_seconds(self, task: GemmTask) -> float:
        """What a library loses because the weights must first be written out for it."""
        if not (self._options.library_allowed and task.widenings):
            return 0.0
        upcoming = self.upcoming([task.problem, *task.problem.parts()])
        timings = [self._selector.timing(each, upcoming) for each in task.widenings]
        timed = sum(whole_seconds(each)[0] for each in timings)
        return timed if timed < math.inf else task.problem.widening_seconds(self._target)

    def padding(self, node: torch.fx.Node, problem: GemmProblem) -> Padding | None:
        """Whoever sets `shape_padding` gets Inductor's own padding, or none."""
        if "shape_padding" in self._options.inductor or not self._selector.is_timed(self._runtime):
            return None
        padding = find_padding(node, problem, self._target)
        fits = padding and padding.fits(self._runtime.available_bytes(self._options.memory_budget))
        return padding if fits else None

    def padding_pays(self, padding: Padding) -> bool:
        self._selector.timing(self.task(padding.problem), self.upcoming([padding.padded]))
        return padding.was_faster(self.timing, self._options.library_allowed)

    def group(self, node: torch.fx.Node, matmul: Matmul) -> Group | None:
        return find_group(
            node, matmul, self._target, lambda each: self.task(each).takes_gates, self._readers
        )

    def or_its_halves(self, group: Group) -> Group:
        is_alone = len(group.nodes) == 1 and self.task(group.problem).takes_gates
        return (is_alone and find_halves(group.nodes[0], group.matmuls[0], self._target)) or group

    def is_worth_timing(self, group: Group) -> bool:
        task = self.task(group.problem)
        may_serve = bool(group.problem.siblings) and task.takes_siblings and bool(task.configs)
        return may_serve and group.looks_faster(self._target)

    def _is_inseparable(self, group: Group) -> bool:
        return _stays_whole(self.task(group.problem)) and self.is_worth_timing(group)

    def seconds_apart(self, group: Group) -> float:
        """A group that is not worth timing is not timed for this either."""
        if self._is_inseparable(group):
            best: Any = entry.best if (entry := self.timing(group.problem)) else None
            if best and not self.task(group.problem).may_gain_apart(best.config):
                return math.inf
            self._selector.timing(self.task(group.apart[0]), group.apart)
        is_timed = not group.problem.siblings or self.is_worth_timing(group)

        def timing(problem: GemmProblem) -> Entry | None:
            return self.timing(problem) if is_timed or not problem.siblings else None

        return group.seconds_apart(timing, self._target, self._options.library_allowed)

    def usual_seconds(self, group: Group) -> float:
        together = group.seconds_together(self.timing) if self.is_worth_timing(group) else math.inf
        return min(together, self.seconds_apart(group))

    def problems(self, group: Group) -> list[GemmProblem]:
        """Those that are timed to choose how to launch a group."""
        projection = find_projection(group, self._selector, self._runtime)
        group = self.or_its_halves(group)
        together = [group.problem] if self.is_worth_timing(group) else []
        return [
            *(() if self._is_inseparable(group) else group.apart),
            *together,
            *([projection.task.problem] if projection else []),
        ]

    def upcoming(self, first: Sequence[GemmProblem]) -> Iterator[Problem]:
        """Predict the problems that the graph will ask for, so that they are tuned together."""
        yield from first
        grouped, inseparable = set(self.considered), set(self._inseparable)
        for node, matmul in later_matmuls(self._runtime.device, self._target.chip):
            if self.is_elementwise(matmul):
                continue
            problem, added = matmul.problem(), thin.added_to(node)
            group = None if added or node in grouped else self.group(node, matmul)
            if group:
                grouped.update(group.nodes)
                inseparable.update(group.nodes if self._is_inseparable(group) else ())
            if node not in inseparable:
                yield problem
            if self._options.library_allowed:
                yield from (widening.problem for widening in self.task(problem).widenings)
            if padding := self.padding(node, problem):
                yield padding.padded
            if added:
                yield thin.with_thin(problem, added)
            if group:
                yield from self.problems(group)


def _stays_whole(task: GemmTask) -> bool:
    """Whether it has siblings that will not be timed one by one, if its best-ranked config wins."""
    first = task.configs[:1] if task.problem.siblings else ()
    return not all(map(task.may_gain_apart, first))
