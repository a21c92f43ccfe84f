"""Fit a timing into a memory budget, on a smaller problem if need be. Nothing is allocated here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inductor_rocm.autotune.problem import DIVISORS, Dim, GemmProblem, Operand, span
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
    slice_bytes: int  # for the reference, which is computed a slice at a time
    flush_bytes: int

    @property
    def arena_bytes(self) -> int:
        return _operand_bytes(self.problem) + padded(self.slice_bytes) + padded(self.flush_bytes)


def plan_timing(problem: GemmProblem, target: Target, budget: int, flush_bytes: int) -> Plan | None:
    """Return the truest timing that fits `budget`, or None if none does.

    The flush gives way before the problem does. Operands that crowd it out of memory are larger
    than the caches, and so flush themselves.
    """
    for smaller in _ever_smaller(problem, target):
        spare = budget - SLACK_BYTES - _needed_bytes(smaller)
        output_bytes = padded(smaller.output_bytes)
        least = min(output_bytes, _MIN_SLICE_BYTES)
        if spare >= least:
            slice_bytes = max(least, min(output_bytes, _MAX_SLICE_BYTES, _floored(spare // 4)))
            return Plan(smaller, slice_bytes, min(flush_bytes, _floored(spare - slice_bytes)))
    return None


def least_bytes(problem: GemmProblem, target: Target) -> int:
    """About the smallest budget that `plan_timing` can do something with."""
    *_, smallest = _ever_smaller(problem, target)
    return _needed_bytes(smallest) + SLACK_BYTES + _MIN_SLICE_BYTES


def padded(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def tensor_bytes(shape: tuple[Dim, ...], operand: Operand, item_bytes: int) -> int:
    """The arena space for one tensor. A misaligned one starts an element late."""
    return padded((span(shape, operand) + (not operand.aligned)) * item_bytes)


def _floored(count: int) -> int:
    return count // ALIGNMENT * ALIGNMENT


def _operand_bytes(problem: GemmProblem) -> int:
    return sum(tensor_bytes(*tensor, problem.item_bytes) for tensor in problem.tensors().values())


def _needed_bytes(problem: GemmProblem) -> int:
    """The operands, and the dense copy that PyTorch makes of any that BLAS cannot address."""
    inputs = (problem.tensors()[name] for name in ("a", "b"))
    copied = [shape for shape, operand in inputs if not _suits_blas(shape, operand)]
    elements = sum(math.prod(size.value for size in shape) for shape in copied)
    return _operand_bytes(problem) + elements * problem.item_bytes


def _suits_blas(shape: tuple[Dim, ...], operand: Operand) -> bool:
    """Whether each matrix is dense along one axis, and does not overlap itself along the other."""
    axes = zip(operand.strides[-2:], shape[-2:], strict=True)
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
    rows, columns = (-(-dim.value // _FILLING_TILE) for dim in (problem.m, problem.n))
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
    return _packed(replace(problem, **{axis: half}))  # type: ignore[arg-type]


def _packed(problem: GemmProblem) -> GemmProblem:
    """Shrink the operands' strides as far as their order and their alignment allow."""
    operands = {}
    for name, (shape, operand) in problem.tensors().items():
        if name == "out":
            continue
        strides, extent = list(operand.strides), 1
        for axis in sorted(range(len(shape)), key=lambda axis: operand.strides[axis].value):
            old = strides[axis].value
            new = min(
                old, extent + (old - extent) % _PERIOD
            )  # 0, and any overlap, stay as they are
            strides[axis] = replace(strides[axis], value=new)
            extent = max(extent, new * shape[axis].value)
        operands[name] = replace(operand, strides=tuple(strides))
    return replace(problem, **operands)  # type: ignore[arg-type]
