"""Describe a call to the tuner, from fake tensors or from Inductor's nodes alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from inductor_rocm.compat import ir, settings
from inductor_rocm.compat.sdpa import FusedKernel
from inductor_rocm.ops.attention.formulas.formula import PLAIN, Formula
from inductor_rocm.ops.attention.problem import TUNED_DROPOUT, AttentionProblem, Mask
from inductor_rocm.tuning.dtypes import NAMES
from inductor_rocm.tuning.tensors import (
    ALIGNMENT_BYTES,
    Dim,
    Tensor,
    dim_of,
    operand_of,
    operand_strides,
    traced_dim,
)


class View(NamedTuple):
    """How a tensor lies in memory. An axis of length 1 has the stride 0."""

    shape: Sequence[Dim]
    strides: Sequence[Dim]
    dtype: torch.dtype
    starts_aligned: bool

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> View:
        shape = [traced_dim(size) for size in tensor.shape]
        strides = operand_strides(shape, map(traced_dim, tensor.stride()))
        period = ALIGNMENT_BYTES // tensor.element_size()
        offset = traced_dim(tensor.storage_offset())
        return cls(shape, strides, tensor.dtype, offset.is_multiple_of(period))

    @classmethod
    def of_node(cls, node: ir.Node) -> View:
        operand = operand_of(node)
        return cls(
            [*map(dim_of, node.get_size())], operand.strides, node.get_dtype(), operand.aligned
        )

    @property
    def alignment(self) -> int:
        """The bytes that every row starts at a multiple of, or an element's if rows have gaps."""
        size = self.dtype.itemsize
        if not self.starts_aligned or self.strides[-1] != Dim(1):
            return size
        steps = ((stride.divisor or stride.value) * size for stride in self.strides[:-1])
        return math.gcd(ALIGNMENT_BYTES, *steps)


def describe(
    inputs: Iterable[View],
    *,
    causal: bool,
    dropout: float,
    rival: FusedKernel | None,
    trains: bool,
    mask_gradient: bool = False,
    formula: Formula = PLAIN,
    leaves: Iterable[View] = (),
    sinks: torch.dtype | None = None,
) -> tuple[AttentionProblem, ...]:
    """Return the forward kernel's problem, and in training those of "dq" and "dkdv".

    The `inputs` are the query, the key, the value and any mask.
    """
    q, k, v, *masks = inputs
    batch, heads, queries, head_dim = q.shape
    dtype, described = NAMES[q.dtype], None
    for mask in masks:
        varies = tuple(stride != Dim(0) for stride in mask.strides)
        described = Mask(NAMES[mask.dtype], varies, mask.alignment, mask_gradient)
    return AttentionProblem(
        dtype=settings.matmul_arithmetic(dtype),
        batch=batch,
        heads=heads,
        queries=queries,
        keys=k.shape[2],
        head_dim=head_dim.value,
        value_dim=v.shape[3].value,
        group=heads.value // k.shape[1].value,
        causal=causal,
        mask=described,
        dropout=TUNED_DROPOUT if dropout else 0.0,
        formula=replace(formula, gives_nan=False),
        leaves=tuple(Tensor.dense(leaf.shape, NAMES[leaf.dtype]) for leaf in leaves),
        sinks=None if sinks is None else NAMES[sinks],
        cache=None if k.dtype == v.dtype == q.dtype else (NAMES[k.dtype], NAMES[v.dtype]),
        trains=trains,
        rival=rival,
    ).kernels()
