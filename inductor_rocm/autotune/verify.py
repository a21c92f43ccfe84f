"""Check a candidate's answer, and its time, before it may win."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import torch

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
_CLOCK_HEADROOM = 1.5  # cards run above their boost clock, though never by this much

Comparison = tuple[torch.Tensor, torch.Tensor]  # the largest error, and the largest right value


def tolerance(dtype: str, terms: int) -> float:
    """The error allowed in a sum of that many products, relative to the largest output."""
    return _ROUNDING[dtype] + _SUMMATION * math.sqrt(terms)


def judge(comparisons: Iterable[Comparison], relative_error: float) -> str | None:
    """Say what is wrong with an output that started as NaN, if anything is."""
    errors, sizes = zip(*comparisons, strict=True)
    error, size = (torch.stack(values).amax().item() for values in (errors, sizes))
    if not math.isfinite(error):
        return "its output has NaNs, infinities or elements that it never wrote"
    allowed = relative_error * max(size, 1)
    return f"it is off by {error:.3g}, and {allowed:.3g} is allowed" if error > allowed else None


def slices(shape: torch.Size, capacity: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with boxes of at most `capacity` elements, whole along the inner axes."""
    cuts = []
    for length in reversed(shape):
        step = min(length, capacity)
        if 16 < step < length:
            step -= step % 16  # the library is slow on misaligned operands
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
        capacity //= step
    return itertools.product(*reversed(cuts))


def spread(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    """Evenly spaced indices along an axis, with both ends."""
    last = tensor.size(axis) - 1
    return torch.tensor([last * i // (count - 1) for i in range(count)], device=tensor.device)


def largest(tensor: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, or NaN if there is one. It allocates nothing of the tensor's size."""
    if not tensor.is_floating_point():
        return torch.stack(tensor.aminmax()).float().abs().amax()
    return torch.linalg.vector_norm(tensor, math.inf).float()


def least_seconds(target: Target, *, flops: int, dtype: str, output_bytes: int) -> float:
    """A time that no right kernel can beat: that of the arithmetic, or of storing the output."""
    storing = target.uncached(output_bytes) / (target.bandwidth_gbs * 1e9)
    return max(flops / target.peak_flops(dtype), storing) / _CLOCK_HEADROOM
