"""Check a candidate's answer, and its time, before it may win."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import torch

from inductor_rocm.autotune.operands import Operands, Product
from inductor_rocm.autotune.problem import GemmProblem
from inductor_rocm.heuristics.targets import Target

# Allowed error, relative to the largest output. Two right answers differ by a rounding of each, and
# a library may also round partial sums. tf32 is truncated by some kernels and rounded by others.
# Some matrix units sum fp8 products in fewer bits than they return.
_ROUNDING = {
    "fp16": 3 * 2**-10,
    "bf16": 3 * 2**-7,
    "tf32": 4 * 2**-10,
    "fp32": 0.0,
    "fp8": 3 * 2**-7,
}
_SUMMATION = 4 * 2**-23  # times the square root of K
_INTEGER_POISON = -(2**31)
_SPOT_ROWS = _SPOT_COLUMNS = 16
_SPOT_DEPTH = 512  # so that a spot check's temporaries stay within the plan's slack
_CLOCK_HEADROOM = 1.5  # cards run above their boost clock, though never by this much


def wrong_answer(
    operands: Operands,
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
    errors, sizes = zip(*itertools.chain.from_iterable(comparisons), strict=True)
    error, size = (torch.stack(values).amax().item() for values in (errors, sizes))
    if not math.isfinite(error):
        return "its output has NaNs, infinities or elements that it never wrote"
    allowed = _tolerance(operands.problem) * max(size, 1)
    return f"it is off by {error:.3g}, and {allowed:.3g} is allowed" if error > allowed else None


def _tolerance(problem: GemmProblem) -> float:
    if problem.dtype == "int8":
        return 0.0
    return _ROUNDING[problem.dtype] + _SUMMATION * math.sqrt(problem.k.value)


def _against_library(
    product: Product, scratch: torch.Tensor, library: str | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the largest error and the largest reference value of each slice of the output."""
    scratch = scratch.view(product.out.dtype)
    for index in _slices(product.out.shape, scratch.numel()):
        got = product.out[index]
        expected = scratch[: got.numel()].view(got.shape)
        product.sliced(index, out=expected).library(library)
        size = _largest(expected)
        yield _largest(expected.sub_(got)), size


def _slices(shape: torch.Size, capacity: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with boxes of at most `capacity` elements, whole along the inner axes."""
    cuts = []
    for length in reversed(shape):
        step = min(length, capacity)
        if 16 < step < length:
            step -= step % 16  # the library is slow on misaligned operands
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
        capacity //= step
    return itertools.product(*reversed(cuts))


def _against_spot_sums(product: Product) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """With no BLAS: every output must have been written, and a grid of them is summed again."""
    a, b, out = product.a, product.b, product.out
    wide = torch.float32 if out.is_floating_point() else out.dtype
    unwritten = _largest(out) * 0 if out.is_floating_point() else out.amin() == _INTEGER_POISON
    yield torch.where(unwritten != 0, math.nan, 0.0), torch.zeros((), device=out.device)
    rows, columns = _spread(out, -2, _SPOT_ROWS), _spread(out, -1, _SPOT_COLUMNS)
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
        yield _largest(expected - out[batch][spots]), _largest(expected)


def _spread(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    """Evenly spaced indices along an axis, with both ends."""
    last = tensor.size(axis) - 1
    return torch.tensor([last * i // (count - 1) for i in range(count)], device=tensor.device)


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, or NaN if there is one. It allocates nothing of the tensor's size."""
    if not tensor.is_floating_point():
        return torch.stack(tensor.aminmax()).float().abs().amax()
    return torch.linalg.vector_norm(tensor, math.inf).float()


def least_seconds(problem: GemmProblem, target: Target) -> float:
    """A time that no right kernel can beat: that of the arithmetic, or of storing the output."""
    uncached = target.uncached(problem.output_bytes)
    arithmetic = problem.flops / target.peak_flops(problem.arithmetic(target.chip))
    return max(arithmetic, uncached / (target.bandwidth_gbs * 1e9)) / _CLOCK_HEADROOM
