"""Matmuls: our template, or the vendor library with a reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.cache.entry import Entry
from inductor_rocm.compat import blas, hooks, ir
from inductor_rocm.errors import KernelDoesNotFit, NoWorkingKernel
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.epilogues import epilogue_seconds
from inductor_rocm.ops.gemm import no_blas
from inductor_rocm.ops.gemm.halves import find_halves
from inductor_rocm.ops.gemm.libraries import keeping_subnormals
from inductor_rocm.ops.gemm.lookahead import later_matmuls
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed import unread
from inductor_rocm.ops.gemm.packed.custom_op import PackedMatmul
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.padding import Copies, Padding, find_padding
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.projection.lowering import find_projection, has_few_rows
from inductor_rocm.ops.gemm.projection.surroundings import residual_sum
from inductor_rocm.ops.gemm.readers import READERS
from inductor_rocm.ops.gemm.siblings import Group, find_group
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.launching import Blank, is_checked_at_first_run, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.selection import LibraryChoice, Selector, whole_seconds
from inductor_rocm.tuning.task import task_for
from inductor_rocm.tuning.vendor import call

aten = torch.ops.aten

_MOST_SUMS_WITH_EPILOGUE = 64  # for each lane; with more, a sibling's epilogue might spill


def gemm_lowerings(selector: Selector) -> dict[Any, hooks.Lowering]:
    """Return the lowerings for one graph."""
    on_device = functools.cache(functools.partial(_GemmLowering, selector))

    def lower(op: Any, stock: Callable[..., ir.Node], *args: Any, **kwargs: Any) -> ir.Node:
        runtime = selector.runtime(args[0].get_device())
        return on_device(runtime)(op, stock, args, kwargs) if runtime else stock(*args, **kwargs)

    table: dict[Any, hooks.Lowering] = {op: functools.partial(lower, op) for op in READERS}
    # Inductor's own lowerings, such as that of a 1x1 convolution, name no overload.
    table |= {op: table[op.default] for op in (aten.mm, aten.addmm)}
    if selector.options.blas == "none":
        addmm = functools.partial(table[aten.addmm], hooks.stock_lowering(aten.addmm.default))
        table[aten.addbmm.default] = lambda _, *args, **kw: no_blas.addbmm(addmm, *args, **kw)
    return table


class _GemmLowering:
    """Serves the matmuls of one graph on one device."""

    def __init__(self, selector: Selector, runtime: Runtime) -> None:
        self._selector, self._options = selector, selector.options
        self._runtime, self._target = runtime, runtime.target
        self._launched: dict[torch.fx.Node, ir.Node] = {}  # along with an earlier sibling
        self._padded: Copies = {}
        self._considered: set[torch.fx.Node] = set()  # as members of a group

    def __call__(self, op: Any, stock: Callable[..., ir.Node], args: Any, kwargs: Any) -> ir.Node:
        node, target = ir.current_fx_node(), self._target
        if node in self._launched:
            return self._launched.pop(node)
        as_stock = functools.partial(stock, *args, **kwargs)
        written = READERS[op](*args, **kwargs)
        if isinstance(written, str):
            return ir.library_call(as_stock, written)
        if reason := written.beyond_template(target.chip):
            reduced = no_blas.by_reduction(written) if self._options.blas == "none" else None
            return ir.library_call(as_stock, reason) if reduced is None else reduced
        if written.multiplies_nothing:
            return written.bias_term()

        if self._options.kernels == "auto" and written.is_outer_product:
            return written.outer_product()
        is_own_node = node.target is op  # and not, say, a convolution that is lowered as a matmul
        if is_own_node and (output := unread.fused(node, written)) is not None:
            return output
        matmul = written.in_memory()
        problem = matmul.problem()
        if is_own_node and has_few_rows(matmul) and (residual := residual_sum(node)):
            ir.store_result(residual)  # as this matmul's epilogue
        if is_own_node and (output := self._together(node, matmul)) is not None:
            return output
        surcharge = epilogue_seconds(node, problem, target) + self._widening_seconds(
            self._task(problem)
        )
        padding = self._padding(node, problem) if is_own_node else None
        if padding is None or not self._pays(padding):
            return self._compute(written, matmul, as_stock, surcharge)
        wider = padding.apply(matmul, node, self._padded)
        operands = (each for each in (wider.bias, wider.a, wider.b) if each is not None)
        as_stock = functools.partial(stock, *operands, **kwargs)
        if padding.cuts_output:  # then no epilogue can be fused
            return ir.corner(self._compute(wider, wider, as_stock, 0), matmul.size)
        return self._compute(wider, wider, as_stock, surcharge)

    def _compute(
        self, written: Matmul, matmul: Matmul, as_stock: Callable[[], ir.Node], surcharge: float
    ) -> ir.Node:
        task = self._task(matmul.problem())
        if not task.has_kernel:
            has_library = self._options.blas != "none" and self._selector.tuner.rivals(task).names
            if not has_library and isinstance(matmul, PackedMatmul):
                return ir.library_call(
                    as_stock, "only Triton reads these weights, and it cannot build for this chip"
                )
            if not has_library and (reduced := no_blas.by_reduction(written)) is not None:
                return reduced
        choice = self._select(task, surcharge)
        if isinstance(choice, LibraryChoice):
            if isinstance(task, PackedTask):
                written, as_stock = self._widened(matmul, task)
            by_library = functools.partial(_by_library, written, choice, as_stock)
            return ir.library_call(by_library, choice.reason)
        task = task.about(replace(task.problem, alpha=matmul.alpha, beta=matmul.beta))
        return launch(self._selector, task, choice, matmul.tensors())["out"]

    def _widened(self, matmul: Matmul, task: PackedTask) -> tuple[Matmul, Callable[[], ir.Node]]:
        """Write the weights out. Return the matmul of those, and Inductor's own lowering of it."""
        (widening,), blank = task.widenings, Blank(matmul.b.get_size(), matmul.b.get_dtype())
        tensors = matmul.tensors() | {"b": blank}
        b = launch(self._selector, widening, self._selector.best(widening), tensors)["b"]
        factors = {"alpha": matmul.alpha, "beta": matmul.beta}
        dense = Matmul(matmul.a, b, matmul.out_dtype, bias=matmul.bias, **factors)
        if matmul.bias is None and matmul.alpha == 1:
            return dense, functools.partial(hooks.stock_lowering(aten.mm.default), matmul.a, b)
        bias = dense.bias_term() if matmul.bias is None else matmul.bias
        addmm = hooks.stock_lowering(aten.addmm.default)
        return replace(dense, bias=bias), functools.partial(addmm, bias, matmul.a, b, **factors)

    def _widening_seconds(self, task: GemmTask) -> float:
        """What a library loses because the weights must first be written out for it."""
        if not (self._options.library_allowed and task.widenings):
            return 0.0
        upcoming = self._upcoming([task.problem, *task.problem.parts()])
        timings = [self._selector.timing(each, upcoming) for each in task.widenings]
        timed = sum(whole_seconds(each)[0] for each in timings)
        return timed if timed < math.inf else task.problem.widening_seconds(self._target)

    def _task(self, problem: GemmProblem) -> GemmTask:
        return task_for(problem, self._runtime, self._options)

    def _timing(self, problem: GemmProblem) -> Entry | None:
        return self._selector.timing(self._task(problem))

    def _select(self, task: GemmTask, surcharge: float) -> GemmConfig | LibraryChoice:
        if choice := keeping_subnormals(task, self._selector):
            return choice
        upcoming = self._upcoming(task.problem.parts())
        return self._selector.select(task, library_surcharge=surcharge, upcoming=upcoming)

    def _padding(self, node: torch.fx.Node, problem: GemmProblem) -> Padding | None:
        """Whoever sets `shape_padding` gets Inductor's own padding, or none."""
        if "shape_padding" in self._options.inductor or not self._selector.is_timed(self._runtime):
            return None
        padding = find_padding(node, problem, self._target)
        fits = padding and padding.fits(self._runtime.available_bytes(self._options.memory_budget))
        return padding if fits else None

    def _pays(self, padding: Padding) -> bool:
        self._selector.timing(self._task(padding.problem), self._upcoming([padding.padded]))
        return padding.was_faster(self._timing, self._options.library_allowed)

    def _group(self, node: torch.fx.Node, matmul: Matmul) -> Group | None:
        return find_group(node, matmul, self._target, lambda each: self._task(each).takes_gates)

    def _or_its_halves(self, group: Group) -> Group:
        is_alone = len(group.nodes) == 1 and self._task(group.problem).takes_gates
        return (is_alone and find_halves(group.nodes[0], group.matmuls[0], self._target)) or group

    def _is_worth_timing(self, group: Group) -> bool:
        task = self._task(group.problem)
        may_serve = bool(group.problem.siblings) and task.takes_siblings and bool(task.configs)
        return may_serve and group.looks_faster(self._target)

    def _seconds_apart(self, group: Group) -> float:
        """A group that is not worth timing is not timed for this either."""
        is_timed = not group.problem.siblings or self._is_worth_timing(group)

        def timing(problem: GemmProblem) -> Entry | None:
            return self._timing(problem) if is_timed or not problem.siblings else None

        return group.seconds_apart(timing, self._target, self._options.library_allowed)

    def _usual_seconds(self, group: Group) -> float:
        together = (
            group.seconds_together(self._timing) if self._is_worth_timing(group) else math.inf
        )
        return min(together, self._seconds_apart(group))

    def _together(self, node: torch.fx.Node, matmul: Matmul) -> ir.Node | None:
        """Launch `node` with its siblings or its norm, if it has any and that is faster."""
        if node in self._considered or (group := self._group(node, matmul)) is None:
            return None
        self._considered.update(group.nodes)
        alone = self._task(group.problem.parts()[0])
        if self._selector.trusts_library(alone) or keeping_subnormals(alone, self._selector):
            return None
        if projection := find_projection(group, self._selector, self._runtime):
            self._selector.timing(projection.task, self._upcoming(self._problems(group)))
            usual = functools.partial(self._usual_seconds, group)
            if results := projection.launch(self._selector, usual):
                self._launched |= dict(zip(group.nodes[1:], results[1:], strict=True))
                return results[0]
        group = self._or_its_halves(group)
        if not self._is_worth_timing(group):
            return None
        task = self._task(group.problem)
        try:
            config = self._select(task, self._widening_seconds(task))
        except (KernelDoesNotFit, NoWorkingKernel):  # they may still work apart
            return None
        if isinstance(config, LibraryChoice):
            return None
        apart, together = self._seconds_apart(group), group.seconds_together(self._timing)
        if apart < together and (together < math.inf or group.problem.gated):
            return None
        launch_group = self._launch_gated if group.problem.gated else self._launch_group
        return launch_group(group, task, config)

    def _launch_gated(self, group: Group, task: GemmTask, config: GemmConfig) -> ir.Node | None:
        """The pair's last follower gets the result. Nothing reads the matmuls' own."""
        (followers,), size = group.followers, group.matmuls[0].size
        if followers is None or (epilogue := followers.lowered(size)) is None:
            return None
        gate, up = group.ready(self._target)
        tensors = gate.tensors() | up.tensors("1")
        tensors["out"] = Blank(size, epilogue.result.get_dtype())
        task = task.about(replace(task.problem, siblings_with_epilogue=(1,)))
        result = launch(self._selector, task, config, tensors, [epilogue])["out"]
        ir.settle(followers.nodes[-1], ir.reshaped(result, epilogue.result.get_size()))
        if group.whole:
            return ir.placeholder([size[0], 2 * size[1]], gate.out_dtype, self._runtime.device)
        self._launched[group.nodes[1]] = epilogue.matrices[1]
        return epilogue.matrices[0]

    def _launch_group(self, group: Group, task: GemmTask, config: GemmConfig) -> ir.Node:
        """Return the first output, and keep the others until their turn."""
        lanes = config.num_warps * self._target.chip.wave_size
        has_room = config.block_m * config.block_n <= _MOST_SUMS_WITH_EPILOGUE * lanes
        # After a split K, Inductor fuses each epilogue into the kernel that adds up the planes.
        fuses = (
            has_room and config.split_k == 1 and not is_checked_at_first_run(self._selector, task)
        ) and type(config) is GemmConfig
        tensors: dict[str, ir.Node | Blank] = {}
        epilogues = {}
        members = zip(group.ready(self._target), group.followers, strict=True)
        for at, (matmul, followers) in enumerate(members):
            tensors |= matmul.tensors(str(at or ""))
            if at and fuses and followers and (epilogue := followers.lowered(matmul.size)):
                epilogues[at] = followers.nodes[-1], epilogue
                tensors[f"out{at}"] = Blank(matmul.size, epilogue.result.get_dtype())
        task = task.about(replace(task.problem, siblings_with_epilogue=tuple(epilogues)))
        results = launch(self._selector, task, config, tensors, [e for _, e in epilogues.values()])
        for at, node in enumerate(group.nodes[1:], start=1):
            self._launched[node] = results[f"out{at}"]
            if at in epilogues:
                last, epilogue = epilogues[at]
                ir.settle(last, ir.reshaped(self._launched[node], epilogue.result.get_size()))
                (self._launched[node],) = epilogue.matrices
        return results["out"]

    def _problems(self, group: Group) -> list[GemmProblem]:
        """Those that are timed to choose how to launch a group."""
        projection = find_projection(group, self._selector, self._runtime)
        group = self._or_its_halves(group)
        together = [group.problem] if self._is_worth_timing(group) else []
        return [
            *group.apart,
            *together,
            *([projection.task.problem] if projection else []),
        ]

    def _upcoming(self, first: Sequence[GemmProblem]) -> Iterator[Problem]:
        """Predict the problems that the graph will ask for, so that they are tuned together."""
        yield from first
        grouped = set(self._considered)
        for node, matmul in later_matmuls(self._runtime.device, self._target.chip):
            yield (problem := matmul.problem())
            if self._options.library_allowed:
                yield from (widening.problem for widening in self._task(problem).widenings)
            if padding := self._padding(node, problem):
                yield padding.padded
            if node not in grouped and (group := self._group(node, matmul)):
                grouped.update(group.nodes)
                yield from self._problems(group)


def _by_library(matmul: Matmul, choice: LibraryChoice, as_stock: Callable[[], ir.Node]) -> ir.Node:
    if choice.library is None:
        return as_stock()
    matmul = matmul.in_memory().broadcast().in_memory()
    terms = matmul.a, matmul.b, matmul.bias, matmul.alpha, matmul.beta
    return blas.routed_call(call.routed_matmul, choice.library, *terms, own_works=choice.own_works)
