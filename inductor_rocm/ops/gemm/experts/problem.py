"""A matmul of experts, as the tuner sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from inductor_rocm.heuristics.gemm.experts import busy_experts
from inductor_rocm.ops.gemm.experts.custom_op import Form, Kind
from inductor_rocm.ops.gemm.packed.problem import PackedProblem, stored_names, weights_name, widened
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.dtypes import NAMES, STORAGE
from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, Dim, Operand, Tensor


@dataclass(frozen=True, kw_only=True)
class ExpertsProblem(Problem):
    """Its tensors are named as in `Operands`, with `b` for weights that are not packed."""

    form: Form
    dtype: str  # of the arithmetic
    m: Dim
    n: Dim
    k: Dim
    a: Operand
    b: Operand | None = None
    aligned: tuple[bool, ...] = ()  # for each tensor of packed weights
    gathered: Dim | None = None  # the rows of `a`, if `a_rows` picks among them
    bias: Operand | None = None
    scales: tuple[Operand, ...] = ()
    scatters: bool = False
    halves: tuple[range, ...] = ()  # the columns of the gate and of up, if the output is gated

    @property
    def columns(self) -> Dim:
        """Those of the output."""
        return Dim(len(self.halves[0])) if self.halves else self.n

    @property
    def flops(self) -> int:
        return 2 * self.m.value * self.n.value * self.k.value

    @property
    def tolerance(self) -> float:
        return verify.tolerance(self.dtype, self.k.value)

    @property
    def weight_names(self) -> list[str]:
        return stored_names(self.form.packing.recipe) if self.form.packing else ["b"]

    @property
    def busy_experts(self) -> int:
        """How many are likely to get any work, or to be picked."""
        form = self.form
        if form.kind is Kind.PICKED:
            return self.m.value // form.rows_each
        shared = self.k if form.kind is Kind.DEPTH else self.m
        return busy_experts(form.experts, shared.value)

    def typical(self, share: float = 1) -> GemmProblem:
        """A batch of matmuls that is like it, if each expert had that `share` of the average."""
        form, busy, (m, k) = self.form, self.busy_experts, (self.m, self.k)
        if form.kind is Kind.DEPTH:
            k = Dim(math.ceil(share * k.value / busy), 1)
        else:
            m = Dim(
                form.rows_each if form.kind is Kind.PICKED else math.ceil(share * m.value / busy)
            )
        packing = form.packing
        b = widened(packing.recipe) if packing else self.b
        assert b is not None
        one = GemmProblem(
            dtype=self.dtype,
            batch=Dim(busy),
            m=m,
            n=self.columns,
            k=k,
            a=self.a,
            b=b,
            fast_sums=form.fast_sums,
        )
        parts = [one] * max(len(self.halves), 1)
        if packing:
            recipes = [
                packing.recipe.with_columns(each) for each in self.halves or [range(self.n.value)]
            ]
            parts = [PackedProblem.of(one, each, self.aligned) for each in recipes if each]
        return replace(parts[0], siblings=tuple(parts[1:]), gated=bool(self.halves))

    def tensors(self) -> dict[str, Tensor]:
        form, (m, n, k) = self.form, (self.m, self.n, self.k)
        experts, own = Dim(form.experts), "fp32" if self.dtype == "tf32" else self.dtype

        def laid_out(operand: Operand, *shape: Dim) -> Tensor:
            return Tensor(shape, operand.strides, operand.dtype or own, operand.aligned)

        def indices(count: Dim, dtype: str = "int32") -> Tensor:
            return Tensor.dense([count], dtype)

        listed = _divided(m, form.repeats)
        groups = _divided(m, form.rows_each) if form.kind is Kind.PICKED else experts
        batch = [experts] * (form.kind is Kind.DEPTH)
        tensors = {"a": laid_out(self.a, self.gathered or listed, k), "groups": indices(groups)}
        if self.b:
            tensors["b"] = laid_out(self.b, *[experts] * (not batch), k, n)
        if packing := form.packing:
            stored, lengths = packing.recipe.tensors, packing.lengths(form.experts)
            for at, name in enumerate(self.weight_names):
                dtype = NAMES[stored[at].dtype]
                tensors[name] = Tensor((Dim(lengths[at]),), (Dim(1),), dtype, self.aligned[at])
        if self.gathered:
            tensors["a_rows"] = indices(listed)
        if self.bias:
            tensors |= {"bias": laid_out(self.bias, experts, n), "bias_rows": indices(m)}
        for name, operand, length in zip(("scale_a", "scale_b"), self.scales, (m, n), strict=False):
            tensors[name] = laid_out(operand, experts, length)
        if self.scatters:
            tensors["out_rows"] = indices(m)
        return tensors | {"out": Tensor.dense([*batch, m, self.columns], NAMES[form.out_dtype])}

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        if self.form.kind is Kind.DEPTH:
            found = [self._of_depth(tensors, int(expert), *where[1:]) for expert in where[0]]
        else:
            rows = tensors["out_rows"].cpu().argsort()[where[0]] if self.scatters else where[0]
            found = [self._of_row(tensors, int(row), where[1]) for row in rows]
        return Expected(*map(torch.stack, zip(*found, strict=True)))

    def _of_depth(
        self, tensors: Tensors, expert: int, rows: torch.Tensor, columns: torch.Tensor
    ) -> Expected:
        depths = torch.arange(*[0, *tensors["groups"].tolist()][expert : expert + 2])
        a, b = (
            verify.gather(tensors["a"], [rows, depths]),
            verify.gather(tensors["b"], [depths, columns]),
        )
        return self._scaled(tensors, expert, rows, columns, a, b)

    def _of_row(self, tensors: Tensors, row: int, columns: torch.Tensor) -> Expected:
        if not self.halves:
            return self._sums(tensors, row, columns)
        gate, up = (self._sums(tensors, row, x.start + columns * x.step) for x in self.halves)
        return Expected(F.silu(gate.values) * up.values, 2 * gate.magnitudes * up.magnitudes)

    def _sums(self, tensors: Tensors, row: int, columns: torch.Tensor) -> Expected:
        form, groups, source = self.form, tensors["groups"].cpu(), row // self.form.repeats
        is_picked = form.kind is Kind.PICKED
        expert = int(groups[row // form.rows_each] if is_picked else (groups <= row).sum())
        source = int(tensors["a_rows"][source]) if self.gathered else source
        a = tensors["a"][source][None].cpu().double() * (expert < form.experts)
        expert = min(expert, form.experts - 1)
        if form.packing:
            b = form.packing.weights([tensors[x] for x in self.weight_names], expert, columns)
        else:
            b = verify.gather(tensors["b"][expert], [None, columns])
        found = self._scaled(tensors, expert, torch.tensor([row]), columns, a, b.cpu().double())
        values, magnitudes = (each[0] for each in found)
        if self.bias:
            bias = verify.gather(tensors["bias"][int(tensors["bias_rows"][row])], [columns])
            values, magnitudes = values + bias, magnitudes + bias.abs()
        return Expected(values, magnitudes)

    def _scaled(self, tensors: Tensors, expert: int, *rest: torch.Tensor) -> Expected:
        rows, columns, a, b = rest
        if self.scales:
            a = a * verify.gather(tensors["scale_a"][expert], [rows])[:, None]
            b = b * verify.gather(tensors["scale_b"][expert], [columns])
        return verify.sum_of_products(torch.mm, a, b)

    def with_half_the_experts(self) -> ExpertsProblem:
        """Each of them keeps its share of the work."""
        form = self.form._replace(experts=self.form.experts // 2)
        axis = {Kind.ROWS: "m", Kind.DEPTH: "k"}.get(form.kind)
        if axis is None:
            return replace(self, form=form)
        length: Dim = getattr(self, axis)
        unit = form.repeats * (length.divisor or 1)
        half = replace(length, value=-(-length.value // (2 * unit)) * unit)
        return replace(self, form=form, **{axis: half})  # type: ignore[arg-type]

    def __str__(self) -> str:
        form = self.form
        b = weights_name(form.packing.recipe, self.aligned) if form.packing else self.b
        words: Sequence[object] = [
            f"experts_mm {form.kind.value} {self.dtype} {form.experts}x{self.m}x{self.n}x{self.k}",
            f"a={self.a} b={b} out={NAMES[form.out_dtype]}",
            form.rows_each > 1 and f"each={form.rows_each}",
            form.repeats > 1 and f"repeats={form.repeats}",
            self.gathered and f"gathers={self.gathered}",
            self.bias and f"bias={self.bias}",
            self.scales and "scaled",
            form.fast_sums and "fast",
            self.scatters and "scatters",
            self.halves and f"gated/{self.halves[0].step}",
        ]
        return " ".join(map(str, filter(None, words)))


def is_aligned_step(step: int, dtype: str) -> bool:
    return step * STORAGE[dtype].torch.itemsize % ALIGNMENT_BYTES == 0


def _divided(size: Dim, factor: int) -> Dim:
    return Dim(size.value // factor, size.divisor and 1)
