"""The problem for a shape that is named on the command line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inductor_rocm.errors import InvalidValue
from inductor_rocm.ops.gemm.experts.custom_op import Form, Kind
from inductor_rocm.ops.gemm.experts.packing import Packing
from inductor_rocm.ops.gemm.experts.problem import ExpertsProblem
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.problem import PackedProblem, widened
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.tensors import Dim, Operand, operand_strides

_OUTPUTS = {"int8": "int32", "fp8": "bf16"}


def dense_problem(
    shape: Sequence[int], dtype: str, layout: str, bias: bool, fp8_family: str = "ocp"
) -> GemmProblem:
    """The problem that contiguous or transposed operands of `[batch,] m, n, k` lower to.

    fp8 is that family's e4m3, with a scale for each tensor and a bf16 output.
    """
    *batch, m, n, k = shape
    if dtype in _OUTPUTS and (batch or (bias and dtype == "int8")):
        raise InvalidValue(
            f"PyTorch has no {dtype} matmul with a {'batch' if batch else 'bias'}. Leave it out."
        )
    stored = ("e4m3fnuz" if fp8_family == "fnuz" else "e4m3") if dtype == "fp8" else None

    def operand(size: Sequence[int], strides: Sequence[int], dtype: str | None) -> Operand:
        return Operand(operand_strides(map(Dim, size), map(Dim, strides)), dtype=dtype)

    def matrix(rows: int, columns: int, order: str) -> Operand:
        strides = [rows * columns] * len(batch) + ([columns, 1] if order == "r" else [1, rows])
        return operand([*batch, rows, columns], strides, stored)

    scale = operand([m, n], [0, 0], "fp32") if dtype == "fp8" else None
    vector = operand([*batch, m, n], [0] * len(batch) + [0, 1], _OUTPUTS.get(dtype))
    return GemmProblem(
        dtype=dtype,
        batch=Dim(batch[0]) if batch else None,
        m=Dim(m),
        n=Dim(n),
        k=Dim(k),
        a=matrix(m, k, layout[0]),
        b=matrix(k, n, layout[1]),
        scale_a=scale,
        scale_b=scale,
        bias=vector if bias else None,
        out_dtype=_OUTPUTS.get(dtype),
    )


def packed_problem(
    shape: Sequence[int], dtype: str, weights: str, bias: bool = False
) -> PackedProblem:
    """The problem of a linear layer of `m, n, k`, whose weights are in the format of that name."""
    if len(shape) != 3:
        raise InvalidValue("a batch of packed weights is not read as stored. Leave the batch out.")
    dense, (_, n, k) = dense_problem(shape, dtype, "rc", bias), shape
    recipe = FORMATS[weights].read(n, k, STORAGE["fp32" if dtype == "tf32" else dtype].torch).recipe
    return PackedProblem.of(replace(dense, b=widened(recipe)), recipe, [True] * len(recipe.tensors))


def grouped_problem(
    shape: Sequence[int], dtype: str, layout: str, experts: int, weights: str | None
) -> ExpertsProblem:
    """The problem of a grouped matmul, in which so many experts share the `m` rows of `m, n, k`."""
    if dtype == "int8":
        raise InvalidValue("PyTorch has no grouped matmul in int8. Give --weights int8 instead.")
    one = (
        packed_problem(shape, dtype, weights)
        if weights
        else dense_problem(shape, dtype, layout, False)
    )
    form = Form(Kind.ROWS, experts, STORAGE[one.tensors()["out"].dtype].torch)
    problem = ExpertsProblem(form=form, dtype=dtype, m=one.m, n=one.n, k=one.k, a=one.a)
    if isinstance(one, PackedProblem):
        steps = tuple(0 if each.table else each.length for each in one.recipe.tensors)
        return replace(
            problem, form=form._replace(packing=Packing(one.recipe, steps)), aligned=one.aligned
        )
    strides = Dim(one.n.value * one.k.value), *one.b.strides
    scales = (one.scale_a, one.scale_b) if one.scale_a and one.scale_b else ()
    return replace(problem, b=replace(one.b, strides=strides), scales=scales)
