"""Fit a product's timing into a memory budget, on a smaller product if need be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from string import digits

from inductor_rocm.autotune.gemm.problem import INPUTS, GemmProblem
from inductor_rocm.autotune.plan import (
    MIN_SLICE_BYTES,
    SLACK_BYTES,
    Plan,
    packed_strides,
    padded,
    share_out,
    tensor_bytes,
)
from inductor_rocm.autotune.tensors import DIVISORS, Dim, Tensor
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.targets import Target

_PERIOD = DIVISORS[0]  # sizes that agree modulo this are equally ragged and equally aligned
_MIN_K = 512  # with less, a tile's start and end would outweigh its loop
_FILLING_TILE, _FILLING_TILES_PER_CU = 128, 2


class GemmPlan(Plan[GemmProblem]):
    @property
    def tensors(self) -> dict[str, Tensor]:
        return arena_tensors(self.problem)

    def has_room_for(self, config: GemmConfig) -> bool:
        return _partial_sum_bytes(self.problem, config.split_k) <= self.slice_bytes


def plan_timing(
    problem: GemmProblem, target: Target, budget: int, flush_bytes: int
) -> GemmPlan | None:
    """Return the truest timing that fits `budget`, or None if none does."""
    most_planes = max(config.split_k for config in problem.ranked(target))
    for smaller in _ever_smaller(problem, target):
        useful = max(padded(smaller.output_bytes), _partial_sum_bytes(smaller, most_planes))
        spare = budget - _needed_bytes(smaller)
        if shares := share_out(spare, _least_slice_bytes(smaller), useful, flush_bytes):
            return GemmPlan(smaller, *shares)
    return None


def least_bytes(problem: GemmProblem, target: Target) -> int:
    """About the smallest budget that `plan_timing` can do something with."""
    *_, smallest = _ever_smaller(problem, target)
    return (
        _needed_bytes(smallest) + SLACK_BYTES + max(_least_slice_bytes(smallest), MIN_SLICE_BYTES)
    )


def arena_tensors(problem: GemmProblem) -> dict[str, Tensor]:
    """The kernel's tensors, and int8 weights again as the library needs them: widened."""
    tensors = problem.all_tensors()
    for name, weights in list(tensors.items()):
        if problem.has_int8_weights and name.rstrip(digits) == "b":
            (k, n), (down, across) = weights.shape, weights.strides
            strides = (n, Dim(1)) if across.value <= down.value else (Dim(1), k)
            tensors[f"wide_{name}"] = Tensor(weights.shape, strides, tensors["a"].dtype)
    return tensors


def _operand_bytes(problem: GemmProblem) -> int:
    return sum(map(tensor_bytes, arena_tensors(problem).values()))


def _least_slice_bytes(problem: GemmProblem) -> int:
    """The 8-bit libraries refuse many shapes, and so might refuse a slice of one that they take."""
    output_bytes = padded(problem.output_bytes)
    return min(output_bytes, MIN_SLICE_BYTES) if problem.routable else output_bytes


def _partial_sum_bytes(problem: GemmProblem, split_k: int) -> int:
    return sum(map(tensor_bytes, problem.partial_sums(split_k))) if split_k > 1 else 0


def _needed_bytes(problem: GemmProblem) -> int:
    """The operands, and the dense copy that PyTorch makes of any that BLAS cannot address."""
    dtype = problem.tensors()["a"].dtype
    copies = (
        sum(
            replace(t, dtype=dtype).dense_bytes
            for t in (each["a"], each["b"])
            if not _suits_blas(t)
        )
        for each in map(GemmProblem.tensors, problem.parts())
    )
    return _operand_bytes(problem) + max(copies)


def _suits_blas(tensor: Tensor) -> bool:
    """Whether each matrix is dense along one axis, and does not overlap itself along the other."""
    axes = zip(tensor.strides[-2:], tensor.shape[-2:], strict=True)
    steps = sorted((stride.value, size.value) for stride, size in axes if size.value > 1)
    return not steps or (steps[0][0] == 1 and steps[-1][0] >= (steps[0][1] if steps[1:] else 1))


def _ever_smaller(problem: GemmProblem, target: Target) -> Iterator[GemmProblem]:
    """The problem, then with its operands' gaps closed, then with one axis halved at a time."""
    yield problem
    problem = _packed(problem)
    enough_tiles = min(_tiles(problem), _FILLING_TILES_PER_CU * target.cus)
    while True:
        yield problem
        halves = [half for axis in ("batch", "m", "n") if (half := _halved(problem, axis))]
        if filling := [half for half in halves if _tiles(half) >= enough_tiles]:
            problem = min(filling, key=_needed_bytes)
        elif (half := _halved(problem, "k")) and half.k.value >= _MIN_K:
            problem = half
        else:
            return


def _tiles(problem: GemmProblem) -> int:
    rows, columns = (-(-size // _FILLING_TILE) for size in (problem.m.value, problem.columns))
    return problem.batch_count * rows * columns


def _halved(problem: GemmProblem, axis: str) -> GemmProblem | None:
    dim: Dim | None = getattr(problem, axis)
    if dim is None:
        return None
    period = (dim.divisor or 1) if axis == "batch" else _PERIOD
    periods, rest = divmod(dim.value, period)
    if periods < 2:
        return None
    half = replace(dim, value=(periods + 1) // 2 * period + rest)
    if axis == "n":  # the only axis that siblings do not share
        siblings = tuple(_halved(sibling, axis) or sibling for sibling in problem.siblings)
    else:
        siblings = tuple(replace(each, **{axis: half}) for each in problem.siblings)  # type: ignore[arg-type]
    return _packed(replace(problem, siblings=siblings, **{axis: half}))  # type: ignore[arg-type]


def _packed(problem: GemmProblem) -> GemmProblem:
    """Shrink the operands' strides as far as their order and their alignment allow."""
    operands = {
        name: replace(getattr(problem, name), strides=packed_strides(tensor))
        for name, tensor in problem.tensors().items()
        if name in INPUTS
    }
    return replace(problem, siblings=tuple(map(_packed, problem.siblings)), **operands)
