"""Matmuls: our template, or the vendor library with a reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.cache.entry import Entry
from inductor_rocm.compat import blas, hooks, ir
from inductor_rocm.errors import KernelDoesNotFit, NoWorkingKernel
from inductor_rocm.ops.gemm import accumulating, no_blas
from inductor_rocm.ops.gemm.choosing import Chooser
from inductor_rocm.ops.gemm.group_launches import launch_group
from inductor_rocm.ops.gemm.libraries import keeping_subnormals
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed import unread
from inductor_rocm.ops.gemm.packed.custom_op import PackedMatmul
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.padding import Copies
from inductor_rocm.ops.gemm.projection.lowering import find_projection, has_few_rows
from inductor_rocm.ops.gemm.projection.surroundings import residual_sum
from inductor_rocm.ops.gemm.readers import READERS
from inductor_rocm.ops.gemm.siblings import Group
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.gemm.thin import lowering as thin
from inductor_rocm.ops.gemm.thin.rewrite import add_thin
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.vendor import call

aten = torch.ops.aten


def gemm_lowerings(selector: Selector) -> dict[Any, hooks.Lowering]:
    """Return the lowerings for one graph."""
    on_device = functools.cache(functools.partial(_GemmLowering, selector))

    def lower(op: Any, stock: Callable[..., ir.Node], *args: Any, **kwargs: Any) -> ir.Node:
        runtime = selector.runtime(next(filter(None, args)).get_device())
        return on_device(runtime)(op, stock, args, kwargs) if runtime else stock(*args, **kwargs)

    table: dict[Any, hooks.Lowering] = {op: functools.partial(lower, op) for op in READERS}
    # Inductor's own lowerings, such as that of a 1x1 convolution, name no overload.
    table |= {op: table[op.default] for op in (aten.mm, aten.addmm)}
    addmm = functools.partial(table[aten.addmm], hooks.stock_lowering(aten.addmm.default))
    table[add_thin] = lambda _, a, b, alpha, total: addmm(total, a, b, alpha=alpha)
    if selector.options.blas == "none":
        table[aten.addbmm.default] = lambda _, *args, **kw: no_blas.addbmm(addmm, *args, **kw)
    return table


class _GemmLowering:
    """Serves the matmuls of one graph on one device."""

    def __init__(self, selector: Selector, runtime: Runtime) -> None:
        self._selector, self._options = selector, selector.options
        self._runtime, self._target = runtime, runtime.target
        self._launched: dict[torch.fx.Node, ir.Node] = {}  # along with an earlier sibling
        self._padded: Copies = {}
        self._chooser = Chooser(selector, runtime)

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

        if op is accumulating.add_product:
            task = self._chooser.task((matmul := written.in_memory()).problem())
            choice = self._chooser.select(task, 0)
            return accumulating.lower(self._selector, task, choice, matmul, args[0])
        if self._chooser.is_elementwise(written):
            return written.outer_product()
        is_own_node = node.target is op  # and not, say, a convolution that is lowered as a matmul
        if is_own_node and (output := unread.fused(node, written)) is not None:
            return output
        matmul = written.in_memory()
        problem = matmul.problem()
        if is_own_node and has_few_rows(matmul) and (residual := residual_sum(node)):
            ir.store_result(residual)  # as this matmul's epilogue
        if is_own_node and (output := self._with_thin(matmul) or self._together(node, matmul)):
            return output
        surcharge = self._chooser.epilogue_seconds(node, problem)
        surcharge += self._chooser.widening_seconds(self._chooser.task(problem))
        padding = self._chooser.padding(node, problem) if is_own_node else None
        if padding is None or not self._chooser.padding_pays(padding):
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
        task = self._chooser.task(matmul.problem())
        if not task.has_kernel:
            has_library = self._options.blas != "none" and self._selector.tuner.rivals(task).names
            if not has_library and isinstance(matmul, PackedMatmul):
                return ir.library_call(
                    as_stock, "only Triton reads these weights, and it cannot build for this chip"
                )
            if not has_library and (reduced := no_blas.by_reduction(written)) is not None:
                return reduced
        choice = self._chooser.select(task, surcharge)
        if isinstance(choice, LibraryChoice):
            if isinstance(task, PackedTask):
                written, as_stock = self._widened(matmul, task)
            by_library = functools.partial(_by_library, written, choice, as_stock)
            return ir.library_call(by_library, choice.reason)
        scaled = task.about(replace(task.problem, alpha=matmul.alpha, beta=matmul.beta))
        config = self._selector.refitted(task, choice, scaled)
        return launch(self._selector, scaled, config, matmul.tensors())["out"]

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

    def _with_thin(self, matmul: Matmul) -> ir.Node | None:
        chooser = self._chooser
        task = chooser.task(matmul.problem())
        if not thin.added_to(ir.current_fx_node()) or keeping_subnormals(task, self._selector):
            return None

        def timing(each: GemmTask) -> Entry | None:
            return self._selector.timing(each, chooser.upcoming([task.problem]))

        return thin.together(self._selector, task, matmul, timing, chooser.widening_seconds(task))

    def _together(self, node: torch.fx.Node, matmul: Matmul) -> ir.Node | None:
        """Launch `node` with its siblings or its norm, if it has any and that is faster."""
        chooser = self._chooser
        if node in chooser.considered or (group := chooser.group(node, matmul)) is None:
            return None
        chooser.consider(group)
        alone = chooser.task(group.problem.parts()[0])
        if self._selector.trusts_library(alone) or keeping_subnormals(alone, self._selector):
            return None
        results = self._as_projection(group) or self._as_group(chooser.or_its_halves(group))
        if not results:
            chooser.separate(group)
            return None
        self._launched |= dict(zip(group.nodes[1:], results[1:], strict=True))
        return results[0]

    def _as_projection(self, group: Group) -> list[ir.Node] | None:
        chooser = self._chooser
        if (projection := find_projection(group, self._selector, self._runtime)) is None:
            return None
        self._selector.timing(projection.task, chooser.upcoming(chooser.problems(group)))
        return projection.launch(self._selector, functools.partial(chooser.usual_seconds, group))

    def _as_group(self, group: Group) -> list[ir.Node] | None:
        chooser = self._chooser
        if not chooser.is_worth_timing(group):
            return None
        task = chooser.task(group.problem)
        try:
            config = chooser.select(task, chooser.widening_seconds(task))
        except (KernelDoesNotFit, NoWorkingKernel):  # they may still work apart
            return None
        if isinstance(config, LibraryChoice):
            return None
        apart, together = chooser.seconds_apart(group), group.seconds_together(chooser.timing)
        if apart < together and (together < math.inf or group.problem.gated):
            return None
        return launch_group(self._selector, group, task, config)


def _by_library(matmul: Matmul, choice: LibraryChoice, as_stock: Callable[[], ir.Node]) -> ir.Node:
    if choice.library is None:
        return as_stock()
    matmul = matmul.in_memory().broadcast().in_memory()
    terms = matmul.a, matmul.b, matmul.bias, matmul.alpha, matmul.beta
    return blas.routed_call(call.routed_matmul, choice.library, *terms, own_works=choice.own_works)
