"""Put the configs for one problem in order."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from inductor_rocm.heuristics.calibration import calibration
from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.gemm import space
from inductor_rocm.heuristics.gemm.cost import SUM_BYTES, Estimate, Model, Size, Step, step_for
from inductor_rocm.heuristics.gemm.footprint import Inputs
from inductor_rocm.heuristics.targets import MIB, Target

_SPLITS = (2, 4, 8, 16, 32)
_SPLITS_PER_TILE = 3  # the largest that are allowed
_MAX_PARTIAL_BYTES = 64 * MIB
_FILLING_WORKGROUPS = 2  # per CU
_KIND_PENALTY = 1.03
_MIRROR_SHARE = 0.25  # a 64x128 tile is this much a variant of a 128x64 one


class RankedConfig(NamedTuple):
    config: GemmConfig
    shape: space.Shape
    step: Step


class Ranking:
    """The candidates for one problem, best first."""

    def __init__(self, target: Target, inputs: Inputs, size: Size, triton: tuple[int, int]) -> None:
        self._target, self._size = target, size
        self._model = Model(target, inputs, size)
        tallest, widest = size.largest_tile
        useful, oversized = [], []
        for kernel in ("one_row", "gemm") if size.m == 1 else ("gemm",):
            for each in _candidates(target, inputs, kernel, triton):
                if each.step.m > tallest or each.step.n > widest:
                    oversized.append(each)
                else:
                    useful += [each, *self._with_splits(each)]
        self.candidates = self._in_order(useful) + oversized[::-1]

    def estimate(self, candidate: RankedConfig) -> Estimate:
        return self._model.estimate(candidate.step, candidate.config.split_k)

    def splits(self, tiles: int, step: Step) -> Sequence[int]:
        """K is split only to fill a chip that the tiles leave idle."""
        target = self._target
        room = min(target.processors * step.resident, _FILLING_WORKGROUPS * target.cus)
        most = min((2 * room - 1) // tiles, self.most_splits(step))
        return _SPLITS[: max(most.bit_length() - 1, 0)][-_SPLITS_PER_TILE:]

    def most_splits(self, step: Step) -> int:
        batch, m, n, k = self._size
        return min(k // step.k, _MAX_PARTIAL_BYTES // (batch * m * n * SUM_BYTES))

    def _with_splits(self, candidate: RankedConfig) -> list[RankedConfig]:
        (batch, m, n, _), step = self._size, candidate.step
        splits = self.splits(batch * -(-m // step.m) * -(-n // step.n), step)
        return [RankedConfig(_split(candidate.config, x), candidate.shape, step) for x in splits]

    def _in_order(self, candidates: list[RankedConfig]) -> list[RankedConfig]:
        """Sort by time, but mark each config down for the better ones that are like it.

        The model is surer of a tile's best variant than of the best tile, or of the best kind of
        kernel: split or not, on the matrix unit or not. So a short list should hold several.
        """
        variant_penalty = calibration(self._target.chip).variant_penalty
        variants: defaultdict[tuple[int, int], float] = defaultdict(float)
        kinds: defaultdict[tuple[bool, bool], int] = defaultdict(int)
        marks = [self.estimate(candidate).clocks for candidate in candidates]
        for index in _ascending(marks):
            config = candidates[index].config
            rows, columns = config.block_m, config.block_n
            kind, earlier = (config.split_k > 1, rows == 1), variants[rows, columns]
            marks[index] *= variant_penalty**earlier * _KIND_PENALTY ** kinds[kind]
            kinds[kind] += earlier < 1
            variants[columns, rows] += _MIRROR_SHARE
            variants[rows, columns] = earlier + 1
        ranked = [candidates[index] for index in _ascending(marks)]
        if self._size.m == 1:  # both kinds run at the memory's speed, and one row usually wins
            for one_row in (False, True):
                first = next(i for i, each in enumerate(ranked) if (each.step.m == 1) == one_row)
                ranked.insert(0, ranked.pop(first))
        return ranked


def _ascending(values: list[float]) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__)


@functools.lru_cache(maxsize=64)
def _candidates(
    target: Target, inputs: Inputs, kernel: str, triton: tuple[int, int]
) -> list[RankedConfig]:
    found = []
    for shape in space.shapes(target.chip, inputs, kernel, triton):
        config = space.config_for(target, inputs, shape)
        found.append(RankedConfig(config, shape, step_for(target, inputs, shape, config.group_m)))
    return found


@functools.lru_cache(maxsize=4096)
def _split(config: GemmConfig, split: int) -> GemmConfig:
    return GemmConfig(**vars(config) | {"split_k": split})
