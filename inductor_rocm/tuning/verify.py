"""Compare a kernel's outputs with its op's reference, on a sample of their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where

# Two right answers differ by a rounding of each, and a library may also round partial sums. tf32 is
# truncated by some kernels and rounded by others. Some matrix units sum fp8 in under 32 bits.
_ROUNDING = {
    "fp16": 3 * 2**-10,
    "bf16": 3 * 2**-7,
    "tf32": 4 * 2**-10,
    "fp32": 0.0,
    "fp8": 3 * 2**-7,
}
_SUMMATION = 4 * 2**-23  # times the square root of the number of terms
_FLUSHED = 16  # times the least normal number; some matrix units read a subnormal one as zero

Comparison = tuple[torch.Tensor, torch.Tensor]  # the largest error, and the largest right value


def tolerance(dtype: str, terms: int) -> float:
    """The relative error that is allowed in a sum of that many products."""
    return _ROUNDING[dtype] + _SUMMATION * math.sqrt(terms)


class Sample(NamedTuple):
    output: str
    where: Where
    expected: Expected


def sample_places(problem: Problem, output: str, shape: Sequence[int]) -> Where:
    """Evenly spaced indices along each axis, with both ends."""
    counts = zip(shape, problem.sample_counts(output, len(shape)), strict=True)
    return [
        torch.tensor(sorted({(n - 1) * i // (count - 1) for i in range(count)}), device="cpu")
        for n, count in counts
    ]


def samples(problem: Problem, tensors: Tensors) -> list[Sample]:
    places = {name: sample_places(problem, name, tensors[name].shape) for name in problem.outputs}
    return [Sample(name, at, problem.reference(tensors, name, at)) for name, at in places.items()]


def sample_error(chosen: Iterable[Sample], outputs: Tensors, overflow: float = math.inf) -> float:
    """The largest error relative to its row's magnitude. What cannot be finite is passed over.

    Any other element that is not finite counts as an error of `overflow`.
    """
    errors = [0.0]
    for name, where, (values, magnitudes) in chosen:
        if (output := outputs.get(name)) is not None:
            sizes = torch.maximum(values.abs(), magnitudes).amax(-1, keepdim=True)
            limits = torch.finfo(output.dtype if output.is_floating_point() else torch.float64)
            error = (gather(output, where) - values).abs() / (sizes + _FLUSHED * limits.tiny)
            error = error.where(sizes < limits.max / 2, 0).nan_to_num(overflow, overflow)
            errors.append(error.amax().item())
    return max(errors)


def gather(tensor: torch.Tensor, where: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Copy the chosen elements to the host, in float64. None chooses a whole axis."""
    chosen = {axis: at.to(tensor.device) for axis, at in enumerate(where) if at is not None}
    axes, front = list(chosen), list(range(len(chosen)))
    mesh = torch.meshgrid(*chosen.values(), indexing="ij")
    return tensor.movedim(axes, front)[mesh].movedim(front, axes).cpu().double()


def sum_of_products(function: Callable[..., torch.Tensor], *operands: torch.Tensor) -> Expected:
    """Apply a function that only multiplies its operands and adds up the results."""
    least = _FLUSHED * torch.finfo(torch.float16).tiny
    return Expected(
        function(*operands), function(*(x.abs().add_(least).square_() for x in operands)).sqrt()
    )


def verdict(error: float, allowed: float) -> str | None:
    """Say what is wrong with an output that started as NaN, if anything is."""
    if not math.isfinite(error):
        return "its output has NaNs, infinities or elements that it never wrote"
    return f"it is off by {error:.3g}, and {allowed:.3g} is allowed" if error > allowed else None


def judge(comparisons: Iterable[Comparison], relative_error: float) -> str | None:
    errors, sizes = zip(*comparisons, strict=True)
    error, size = (torch.stack(values).amax().item() for values in (errors, sizes))
    return verdict(error, relative_error * max(size, 1))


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


def largest(tensor: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, or NaN if there is one. It allocates nothing of the tensor's size."""
    if not tensor.is_floating_point():
        return torch.stack(tensor.aminmax()).float().abs().amax()
    return torch.linalg.vector_norm(tensor, math.inf).float()
