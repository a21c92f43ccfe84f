"""Smaller GEMMs that build the same kernel, to be timed where the real one does not fit.

Each keeps the layout, the strides' alignment, and every size's remainder modulo the largest tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.gemm.problem import INPUTS, GemmProblem
from inductor_rocm.tuning.plan import halved, packed_strides
from inductor_rocm.tuning.tensors import DIVISORS, Dim

_LEAST = 512  # of K; with less, a tile's start and end would outweigh its loop
_FILLING_TILE, _FILLING_TILES_PER_CU = 128, 2


def ever_smaller(
    problem: GemmProblem, target: Target, bytes_of: Callable[[GemmProblem], int]
) -> Iterator[GemmProblem]:
    """The problem, then with its operands' gaps closed, then with one axis halved at a time."""
    yield problem
    problem = _without_gaps(problem)
    enough_tiles = min(_tiles(problem), _FILLING_TILES_PER_CU * target.cus)
    shortened = "k" if "b" in problem.tensors() else "n"  # packed weights keep their K
    while True:
        yield problem
        halves = [half for axis in ("batch", "m", "n") if (half := _halved(problem, axis))]
        if filling := [half for half in halves if _tiles(half) >= enough_tiles]:
            problem = min(filling, key=bytes_of)
        elif (half := _halved(problem, shortened)) and getattr(half, shortened).value >= _LEAST:
            problem = half
        else:
            return


def _tiles(problem: GemmProblem) -> int:
    rows, columns = (-(-size // _FILLING_TILE) for size in (problem.m.value, problem.columns))
    return problem.batch_count * rows * columns


def _halved(problem: GemmProblem, axis: str) -> GemmProblem | None:
    dim: Dim | None = getattr(problem, axis)
    half = dim and halved(dim, (dim.divisor or 1) if axis == "batch" else DIVISORS[0])
    if half == dim:
        return None
    if axis == "n":  # the only axis that siblings do not share
        siblings = tuple(_halved(sibling, axis) or sibling for sibling in problem.siblings)
        return _without_gaps(replace(problem.with_columns(half), siblings=siblings))  # type: ignore[arg-type]
    siblings = tuple(replace(each, **{axis: half}) for each in problem.siblings)  # type: ignore[arg-type]
    return _without_gaps(replace(problem, siblings=siblings, **{axis: half}))  # type: ignore[arg-type]


def _without_gaps(problem: GemmProblem) -> GemmProblem:
    operands = {
        name: replace(getattr(problem, name), strides=packed_strides(tensor))
        for name, tensor in problem.tensors().items()
        if name in INPUTS
    }
    return replace(problem, siblings=tuple(map(_without_gaps, problem.siblings)), **operands)
