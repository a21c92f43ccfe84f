"""The op that stands for every matmul of experts, with the gathers around it."""

from __future__ import annotations

import enum
import functools
import itertools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_rocm.ops.gemm.experts.packing import Packing
from inductor_rocm.ops.gemm.packed.custom_op import flattened
from inductor_rocm.ops.gemm.packed.reading.reader import Source


class Kind(enum.Enum):
    """What the tensor `groups` has."""

    ROWS = "rows"  # where each expert's rows end
    PICKED = "picked"  # an expert for each `rows_each` rows
    DEPTH = "depth"  # where each expert's part of K ends


class Form(NamedTuple):
    kind: Kind
    experts: int
    out_dtype: torch.dtype
    rows_each: int = 1
    repeats: int = 1  # how many rows in a row read the same row of `a`
    fast_sums: bool = False
    packing: Packing | None = None
    sources: Sequence[Source] = ()

    def encoded(self) -> str:
        """As an argument of the op, it is part of the keys of Inductor's caches."""
        return pickle.dumps(self).hex()


@functools.lru_cache(maxsize=1024)
def decoded(text: str) -> Form:
    return pickle.loads(bytes.fromhex(text))


class Operands(NamedTuple):
    """`out[out_rows] = a[a_rows] @ weights * scale_a * scale_b + bias[bias_rows]`.

    The weights are experts x K x N, or K x N for `DEPTH`, or else the tensors of a recipe. Each
    scale has a row for each expert. `out_rows` is a permutation.
    """

    a: Any
    weights: Any
    groups: Any
    a_rows: Any = None
    bias: Any = None
    bias_rows: Any = None
    out_rows: Any = None
    scale_a: Any = None
    scale_b: Any = None


def output_size(form: Form, a: Any, b: Any, a_rows: Any) -> list[Any]:
    """From the sizes of those operands."""
    rows = (a if a_rows is None else a_rows)[0] * form.repeats
    size = [rows, form.packing.recipe.n if form.packing else b[-1]]
    return [form.experts, *size] if form.kind is Kind.DEPTH else size


def _empty(text: str, *operands: Any) -> Tensor:
    form, given = decoded(text), Operands(*operands)
    a_rows = None if given.a_rows is None else given.a_rows.shape
    size = output_size(form, given.a.shape, given.weights[0].shape, a_rows)
    return given.a.new_empty(size, dtype=form.out_dtype)


def _in_a_loop(text: str, *operands: Any) -> Tensor:
    """This runs only where no kernel of ours can."""
    form, given, out = decoded(text), Operands(*operands), _empty(text, *operands).float().zero_()
    a = given.a if given.a_rows is None else given.a[given.a_rows]
    a, groups = a.float().repeat_interleave(form.repeats, 0), given.groups.tolist()
    ends = range(0, len(a) + 1, form.rows_each) if form.kind is Kind.PICKED else [0, *groups]
    for number, (start, end) in enumerate(itertools.pairwise(ends)):
        expert = range(form.experts)[groups[number]] if form.kind is Kind.PICKED else number
        rows = slice(None) if form.kind is Kind.DEPTH else slice(start, end)
        if form.kind is Kind.DEPTH:
            sums = a[:, start:end] @ given.weights[0][start:end].float()
        else:
            sums = a[rows] @ _weights(form, given.weights, expert).float()
        if given.scale_a is not None:
            sums *= given.scale_a[expert, rows, None] * given.scale_b[expert]
        out[expert if form.kind is Kind.DEPTH else rows] = sums
    out = out if given.bias is None else out + given.bias[given.bias_rows]
    return (out if given.out_rows is None else out[given.out_rows.argsort()]).to(form.out_dtype)


def _weights(form: Form, tensors: Sequence[Tensor], expert: int) -> Tensor:
    if (packing := form.packing) is None:
        return tensors[0][expert]
    runs = flattened(packing.recipe, tensors, form.sources, packing.lengths(form.experts))
    return packing.weights(runs, expert, torch.arange(packing.recipe.n))


_SCHEMA = (
    "(str form, Tensor a, Tensor[] weights, Tensor groups, Tensor? a_rows, Tensor? bias, "
    "Tensor? bias_rows, Tensor? out_rows, Tensor? scale_a, Tensor? scale_b) -> Tensor"
)
torch.library.custom_op(
    "inductor_rocm::experts_mm", _in_a_loop, mutates_args=(), schema=_SCHEMA
).register_fake(_empty)
experts_mm = torch.ops.inductor_rocm.experts_mm.default
