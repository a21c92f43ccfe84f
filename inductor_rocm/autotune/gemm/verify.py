"""Check a product against the library's, or against sums of our own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from inductor_rocm.autotune.verify import Comparison, judge, largest, slices, spread, tolerance

if TYPE_CHECKING:
    from inductor_rocm.autotune.gemm.operands import GemmOperands, Product

_INTEGER_POISON = -(2**31)
_SPOT_ROWS = _SPOT_COLUMNS = 16
_SPOT_DEPTH = 512  # so that a spot check's temporaries stay within the plan's slack


def wrong_answer(
    operands: GemmOperands,
    launch: Callable[[], object],
    *,
    use_library: bool,
    library: str | None = None,
) -> str | None:
    """Run `launch` on a poisoned output, and return what is wrong with the result, if anything."""
    for product in operands.products:
        product.out.fill_(math.nan if product.out.is_floating_point() else _INTEGER_POISON)
    launch()
    comparisons = (
        _against_library(product, operands.scratch, library)
        if use_library
        else _against_spot_sums(product)
        for product in operands.products
    )
    problem = operands.problem
    allowed = 0.0 if problem.dtype == "int8" else tolerance(problem.dtype, problem.k.value)
    return judge(itertools.chain.from_iterable(comparisons), allowed)


def _against_library(
    product: Product, scratch: torch.Tensor, library: str | None
) -> Iterator[Comparison]:
    """Yield the largest error and the largest reference value of each slice of the output."""
    scratch = scratch.view(product.out.dtype)
    for index in slices(product.out.shape, scratch.numel()):
        got = product.out[index]
        expected = scratch[: got.numel()].view(got.shape)
        product.sliced(index, out=expected).library(library)
        size = largest(expected)
        yield largest(expected.sub_(got)), size


def _against_spot_sums(product: Product) -> Iterator[Comparison]:
    """With no BLAS: every output must have been written, and a grid of them is summed again."""
    a, b, out = product.a, product.b, product.out
    wide = torch.float32 if out.is_floating_point() else out.dtype
    unwritten = largest(out) * 0 if out.is_floating_point() else out.amin() == _INTEGER_POISON
    yield torch.where(unwritten != 0, math.nan, 0.0), torch.zeros((), device=out.device)
    rows, columns = spread(out, -2, _SPOT_ROWS), spread(out, -1, _SPOT_COLUMNS)
    for batch in [(...,)] if out.dim() == 2 else [(0,), (-1,)]:
        spots = rows[:, None], columns
        expected = torch.zeros(len(rows), len(columns), device=out.device, dtype=wide)
        depths = zip(a[batch].split(_SPOT_DEPTH, 1), b[batch].split(_SPOT_DEPTH, 0), strict=True)
        for left, right in depths:
            terms = left[rows, :, None].to(wide) * right[:, columns].to(wide)
            expected += terms.sum(1, dtype=wide)
        for scale in product.scales:
            expected *= scale[batch][spots]
        if product.bias is not None:
            expected += product.bias[batch][spots]
        yield largest(expected - out[batch][spots]), largest(expected)
