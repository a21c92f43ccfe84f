"""Fit a timing into a memory budget, on a smaller problem if need be. Nothing is allocated here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from string import digits

from inductor_rocm.autotune.problem import DIVISORS, INPUTS, Dim, GemmProblem, Tensor
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.targets import MIB, Target

ALIGNMENT = 512  # of each part of the arena, as of the allocator's own blocks
SLACK_BYTES = 4 * MIB  # the allocator's rounding, and the scratch space of a few reductions

_PERIOD = DIVISORS[0]  # sizes that agree modulo this are equally ragged and equally aligned
_MAX_SLICE_BYTES = 64 * MIB
_MIN_SLICE_BYTES = MIB
_MIN_K = 512  # with less, a tile's start and end would outweigh its loop
_FILLING_TILE, _FILLING_TILES_PER_CU = 128, 2


@dataclass(frozen=True)
class Plan:
    """The problem to time, and the sizes of what is needed besides its tensors."""

    problem: GemmProblem
    slice_bytes: int  # for partial sums, and then for the reference, a slice at a time
    flush_bytes: int

    @property
    def arena_bytes(self) -> int:
        return _operand_bytes(self.problem) + padded(self.slice_bytes) + padded(self.flush_bytes)

    def has_room_for(self, config: GemmConfig) -> bool:
        return _partial_sum_bytes(self.problem, config.split_k) <= self.slice_bytes


def plan_timing(problem: GemmProblem, target: Target, budget: int, flush_bytes: int) -> Plan | None:
    """Return the truest timing that fits `budget`, or None if none does.

    The flush gives way before the problem does. Operands that crowd it out of memory are larger
    than the caches, and so flush themselves.
    """
    most_planes = max(config.split_k for config in problem.ranked(target))
    for smaller in _ever_smaller(problem, target):
        spare = budget - SLACK_BYTES - _needed_bytes(smaller)
        if spare >= (least := _least_slice_bytes(smaller)):
            useful = max(padded(smaller.output_bytes), _partial_sum_bytes(smaller, most_planes))
            slice_bytes = max(least, min(useful, _MAX_SLICE_BYTES, _floored(spare // 4)))
            return Plan(smaller, slice_bytes, min(flush_bytes, _floored(spare - slice_bytes)))
    return None


def least_bytes(problem: GemmProblem, target: Target) -> int:
    """About the smallest budget that `plan_timing` can do something with."""
    *_, smallest = _ever_smaller(problem, target)
    return (
        _needed_bytes(smallest) + SLACK_BYTES + max(_least_slice_bytes(smallest), _MIN_SLICE_BYTES)
    )


def padded(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def arena_tensors(problem: GemmProblem) -> dict[str, Tensor]:
    """The kernel's tensors, and int8 weights again as the library needs them: widened."""
    tensors = problem.all_tensors()
    for name, weights in list(tensors.items()):
        if problem.has_int8_weights and name.rstrip(digits) == "b":
            (k, n), (down, across) = weights.shape, weights.strides
            strides = (n, Dim(1)) if across.value <= down.value else (Dim(1), k)
            tensors[f"wide_{name}"] = Tensor(weights.shape, strides, tensors["a"].dtype)
    return tensors


def tensor_bytes(tensor: Tensor) -> int:
    """The arena space for one tensor. A misaligned one starts an element late."""
    return padded((tensor.span + (not tensor.aligned)) * tensor.item_bytes)


def _floored(count: int) -> int:
    return count // ALIGNMENT * ALIGNMENT


def _operand_bytes(problem: GemmProblem) -> int:
    return sum(map(tensor_bytes, arena_tensors(problem).values()))


def _least_slice_bytes(problem: GemmProblem) -> int:
    """The 8-bit libraries refuse many shapes, and so might refuse a slice of one that they take."""
    output_bytes = padded(problem.output_bytes)
    return min(output_bytes, _MIN_SLICE_BYTES) if problem.routable else output_bytes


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
    operands = {}
    for name, tensor in problem.tensors().items():
        if name not in INPUTS:
            continue
        shape, operand = tensor.shape, getattr(problem, name)
        strides, extent = list(operand.strides), 1
        for axis in sorted(range(len(shape)), key=lambda axis: operand.strides[axis].value):
            old = strides[axis].value
            # 0, and any overlap, stay as they are.
            new = min(old, extent + (old - extent) % _PERIOD)
            strides[axis] = replace(strides[axis], value=new)
            extent = max(extent, new * shape[axis].value)
        operands[name] = replace(operand, strides=tuple(strides))
    return replace(problem, siblings=tuple(map(_packed, problem.siblings)), **operands)
