"""Lower a matmul of experts to the GEMM template."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.codegen.inductor.templates import offer_variants
from inductor_rocm.codegen.template import HipTemplate, Pairing
from inductor_rocm.compat import indices, ir, settings
from inductor_rocm.ops.gemm.experts import library
from inductor_rocm.ops.gemm.experts.custom_op import (
    Kind,
    Operands,
    decoded,
    experts_mm,
    output_size,
)
from inductor_rocm.ops.gemm.experts.problem import ExpertsProblem, is_aligned_step
from inductor_rocm.ops.gemm.experts.streamed import StreamedProblem, StreamedTask
from inductor_rocm.ops.gemm.experts.task import ExpertsTask
from inductor_rocm.ops.gemm.halves import read_halves
from inductor_rocm.ops.gemm.projection.lowering import fastest, variant
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import NAMES, STORAGE
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, dim_of, operand_of


class ExpertsLowering:
    """Serves one graph."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._checked: dict[object, ir.Node] = {}  # up and down share their indices

    def __call__(self, stock: Callable[..., ir.Node], text: str, *operands: Any) -> ir.Node:
        node, form, given = ir.current_fx_node(), decoded(text), Operands(*operands)
        runtime = self._selector.runtime(given.a.get_device())
        assert runtime is not None
        a_rows = None if given.a_rows is None else given.a_rows.get_size()
        size = output_size(form, given.a.get_size(), given.weights[0].get_size(), a_rows)
        given = _in_memory(text, given)
        task: ExpertsTask = self._selector.task(_problem(text, given), runtime)
        tensors = self._tensors(task.problem, given, Operands(*node.args[1:]))
        if (
            product := self._streamed(task, tensors | {"out": Blank(size, form.out_dtype)})
        ) is not None:
            return product

        halves, followers = _gate(node, task.problem) or ((), None)
        gated = self._selector.task(replace(task.problem, halves=halves), runtime)
        entry = self._selector.timing(gated, upcoming(self._selector, runtime))
        if entry and entry.library:
            lost = library.surcharge(gated.problem, runtime.target)
            choice = self._selector.select(gated, library_surcharge=lost)
            if isinstance(choice, LibraryChoice):
                return ir.library_call(lambda: library.lower(task.problem, tensors), choice.reason)
        size_of_gated = [size[0], gated.problem.columns.value]
        is_usable = gated.configs and (entry is None or entry.best)
        if followers and is_usable and (epilogue := followers.lowered(size_of_gated)):
            tensors["out"] = Blank(size_of_gated, epilogue.result.get_dtype())
            config = self._selector.best(gated)
            product = launch(self._selector, gated, config, tensors, [epilogue])["out"]
            ir.settle(followers.nodes[-1], ir.reshaped(product, epilogue.result.get_size()))
            return ir.placeholder(size, form.out_dtype, runtime.device)
        tensors["out"] = Blank(size, form.out_dtype)
        config = self._selector.best(task, upcoming(self._selector, runtime))
        return launch(self._selector, task, config, tensors)["out"]

    def _streamed(self, usual: ExpertsTask, tensors: dict[str, Any]) -> ir.Node | None:
        """The result from the HIP kernel for a few rows, if that can serve."""
        selector = self._selector
        if (task := _streaming(usual.problem, selector, usual.runtime)) is None:
            return None
        selector.timing(task, upcoming(selector, task.runtime))
        if (best := next(fastest(selector, task), None)) is None:
            return None

        def variants(pairing: Pairing, normalises: bool) -> Iterator[tuple[HipTemplate, Any]]:
            paired = task.about(replace(task.problem, pairing=pairing))
            for config, _ in () if normalises else fastest(selector, task):
                if pairing.granule % config.block_n == 0:
                    yield variant(paired, config)

        product = launch(selector, task, best[0], tensors)["out"]
        offer_variants(product, variants)
        return product

    def _tensors(self, problem: ExpertsProblem, given: Operands, nodes: Operands) -> dict[str, Any]:
        form = problem.form
        tensors = {name: each for name, each in given._asdict().items() if each is not None}
        weights = tensors.pop("weights")
        if packing := form.packing:
            stored = zip(packing.recipe.tensors, packing.lengths(form.experts), strict=True)
            lengths = (length for each, length in stored if not each.table)
            described = zip(weights, form.sources, lengths, strict=True)
            runs = (ir.run_of(each, source.start, length) for each, source, length in described)
            device = given.a.get_device()
            weights = packing.recipe.with_tables(runs, lambda x: ir.constant(x.constants, device))
        tensors |= dict(zip(problem.weight_names, weights, strict=True))

        def checked(name: str, check: Callable[..., ir.Node], bound: ir.Expr, what: str) -> None:
            key = getattr(nodes, name), check, bound
            if key not in self._checked:
                self._checked[key] = check(tensors[name], bound, what)
            tensors[name] = self._checked[key]

        rows = given.a.get_size()[0] if given.a_rows is None else given.a_rows.get_size()[0]
        if form.kind is Kind.PICKED:
            checked("groups", indices.picked, form.experts, "an expert's index is out of range")
        else:
            length = given.a.get_size()[1] if form.kind is Kind.DEPTH else rows * form.repeats
            what = "the offsets of a grouped matmul must not fall, or lie outside its operand"
            checked("groups", indices.rising, length, what)
        for name, tensor, what in (
            ("a_rows", given.a, "a token's index is out of range"),
            ("bias_rows", given.bias, "an expert's index is out of range"),
        ):
            if name in tensors:
                checked(name, indices.picked, tensor.get_size()[0], what)
        if given.out_rows is not None:
            tensors["out_rows"] = ir.contiguous(given.out_rows)
        return tensors


def _in_memory(text: str, given: Operands) -> Operands:
    form = decoded(text)
    if form.packing:
        pairs = zip(given.weights, form.sources, strict=True)
        weights = [ir.strided(each, source.strides) for each, source in pairs]
    else:
        weights = [ir.in_memory(given.weights[0])]
    read = {name: getattr(given, name) for name in ("a", "bias", "scale_a", "scale_b")}
    stored = {name: ir.in_memory(each) for name, each in read.items() if each is not None}
    return given._replace(weights=weights, **stored)


def _problem(text: str, given: Operands) -> ExpertsProblem:
    """Its operands must be in memory, or traced."""
    form, stored = decoded(text), NAMES[given.a.get_dtype()]
    own = "fp8" if STORAGE[stored].fp8_family else stored

    def operand(node: ir.Node) -> Any:
        dtype = NAMES[node.get_dtype()]
        return operand_of(node, None if dtype == own else dtype)

    a_rows = None if given.a_rows is None else given.a_rows.get_size()
    *_, m, n = output_size(form, given.a.get_size(), given.weights[0].get_size(), a_rows)
    aligned: tuple[bool, ...] = ()
    if packing := form.packing:
        starts = (ir.is_aligned(each, ALIGNMENT_BYTES) for each in given.weights)
        tensors = packing.recipe.tensors
        described = zip(
            packing.recipe.with_tables(starts, lambda _: True), packing.steps, tensors, strict=True
        )
        aligned = tuple(
            is_so and is_aligned_step(step, NAMES[x.dtype]) for is_so, step, x in described
        )
    return ExpertsProblem(
        form=form._replace(sources=tuple(form.sources)),
        dtype=settings.matmul_arithmetic(own),
        m=dim_of(m),
        n=dim_of(n),
        k=dim_of(given.a.get_size()[1]),
        a=operand(given.a),
        b=None if form.packing else operand(given.weights[0]),
        aligned=aligned,
        gathered=a_rows and dim_of(given.a.get_size()[0]),
        bias=None if given.bias is None else operand(given.bias),
        scales=tuple(operand(x) for x in (given.scale_a, given.scale_b) if x is not None),
        scatters=given.out_rows is not None,
    )


def _gate(node: Node, problem: ExpertsProblem) -> tuple[tuple[range, ...], Any] | None:
    """The columns of the gate and of up, and the ops that combine them."""
    if problem.form.kind is Kind.DEPTH or problem.scatters or not (found := read_halves(node)):
        return None
    (gate, up), followers = found
    packing = problem.form.packing
    are_readable = not packing or all(map(packing.recipe.with_columns, (gate, up)))
    return ((gate, up), followers) if gate.step == up.step and are_readable else None


def _streaming(
    problem: ExpertsProblem, selector: Selector, runtime: Runtime
) -> StreamedTask | None:
    streamed = StreamedProblem.of(problem)
    task = streamed and selector.task(streamed, runtime)
    return task if task and task.has_kernel else None


def upcoming(selector: Selector, runtime: Runtime) -> Iterator[ExpertsProblem]:
    """Predict the problems that the graph will ask for, so that they are tuned together."""
    for later in ir.later_fx_nodes(ir.current_fx_node()):
        if later.target is experts_mm and runtime.serves(later.meta["val"].device):
            text, *operands = torch.fx.map_arg(later.args, ir.as_traced)
            problem = _problem(text, Operands(*operands))  # type: ignore[arg-type]
            if task := _streaming(problem, selector, runtime):
                yield task.problem
            else:
                yield replace(problem, halves=(_gate(later, problem) or [()])[0])
