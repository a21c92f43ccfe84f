"""Rank the configs for the gradient of a convolution's weights: a small output, and a long K."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from inductor_rocm.heuristics.config import ITEM_BYTES
from inductor_rocm.heuristics.conv import (
    LONGEST_STRIP_KERNEL,
    ConvConfig,
    is_direct,
    merges,
    strip_configs,
)
from inductor_rocm.heuristics.gemm.cost import SUM_BYTES, Estimate, Size, Step
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE, WIDEST_LOAD, Inputs, Loads
from inductor_rocm.heuristics.gemm.space import vgpr_limit
from inductor_rocm.heuristics.gemm.tiles import RankedConfig, Ranking
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import MIB, Target

_MOST_SPLITS = 512
_MOST_PARTIAL_BYTES = 32 * MIB
_STRIP_WORKGROUPS = 4  # per CU
_LEAST_STEPS = 2  # of a workgroup, which then adds up its lanes' sums
_LOAD_COST = 2.5  # times a GEMM's, since each finds its pixel first; fitted on an H200
_VGPRS_PER_LOAD = 4  # beyond a GEMM's: the pixel's place, the tap's, and the masked offset


class WeightsShape(NamedTuple):
    dtype: str
    pixels: int  # of the coarser image, over the whole batch
    groups: int
    coarse: int  # the channels of a group, in each image
    fine: int
    kernel: tuple[int, ...]
    channels_last: bool


def held_taps(kernel: int) -> int:
    """How many taps along the first axis have their sums in one lane."""
    return kernel if kernel <= LONGEST_STRIP_KERNEL else 1


@functools.lru_cache(maxsize=256)
def rank_weights(
    target: Target, shape: WeightsShape, triton: str | None = None
) -> tuple[ConvConfig, ...]:
    """Return every legal config, best first."""
    if is_direct(shape.groups, shape.fine, shape.coarse):
        return _strips(target, shape)
    rankings = []
    for merged in merges(target, shape.dtype, shape.groups, shape.fine, shape.coarse) or [1]:
        ranking = _Ranking(target, shape, merged, triton_release(triton))
        roomy_first = sorted(ranking.candidates, key=ranking.may_spill)
        rankings.append([replace(ConvConfig(**vars(x.config)), merged=merged) for x in roomy_first])
    ranked = filter(None, itertools.chain(*itertools.zip_longest(*rankings)))
    # fp32 is summed step by step, which rounds least if a step has the root of all the terms.
    longest = max(math.isqrt(shape.pixels), MATRIX_SIDE) if shape.dtype == "fp32" else math.inf
    return tuple(sorted(ranked, key=lambda config: config.block_k > longest))


class _Ranking(Ranking):
    def __init__(
        self, target: Target, shape: WeightsShape, merged: int, triton: tuple[int, int]
    ) -> None:
        self._chip, item_bytes = target.chip, ITEM_BYTES[shape.dtype]
        taps = math.prod(shape.kernel)

        def loads(channels: int, is_shifted: bool) -> Loads:
            run = channels * merged if shape.channels_last else 1 if is_shifted else WIDEST_LOAD
            return Loads(
                item_bytes, not shape.channels_last, math.gcd(run * item_bytes, WIDEST_LOAD)
            )

        self._fine = loads(shape.fine, taps > 1)
        inputs = Inputs(target.chip.arithmetic(shape.dtype), loads(shape.coarse, False), self._fine)
        rows = max(shape.coarse * merged, MATRIX_SIDE)
        size = Size(shape.groups // merged, rows, shape.fine * merged * taps, shape.pixels)
        super().__init__(target, inputs, size, triton)

    def splits(self, tiles: int, step: Step) -> Sequence[int]:
        """Those that just fill each processor, with one workgroup or with as many as fit."""
        rooms = (self._target.processors * count for count in {1, min(step.resident, 4)})
        found = {min(room // tiles, self.most_splits(step), _MOST_SPLITS) for room in rooms}
        return sorted(split for split in found if split > 1)

    def estimate(self, candidate: RankedConfig) -> Estimate:
        loads = {name: getattr(candidate.step, name) * _LOAD_COST for name in ("load_a", "load_b")}
        return super().estimate(candidate._replace(step=candidate.step._replace(**loads)))

    def may_spill(self, candidate: RankedConfig) -> bool:
        tile, chip = candidate.shape.tile, self._chip
        lane_bytes = tile.n * tile.k * self._fine.item_bytes / (tile.warps * chip.wave_size)
        vgprs = candidate.shape.footprint.vgprs + _VGPRS_PER_LOAD * lane_bytes / self._fine.width
        return vgprs > vgpr_limit(chip, tile.warps) - chip.vgpr_margin


def _strips(target: Target, shape: WeightsShape) -> tuple[ConvConfig, ...]:
    """The pixels are split until the chip is full."""
    channels, held = shape.groups * shape.coarse, held_taps(shape.kernel[0])
    others = shape.fine * math.prod(shape.kernel) // held
    most = min(_MOST_SPLITS, _MOST_PARTIAL_BYTES // (channels * others * held * SUM_BYTES))
    has_strips = held > 1 and (shape.channels_last or len(shape.kernel) > 1)
    found = []
    for config in strip_configs(target, channels, held, shape.channels_last, has_strips):
        tiles = others * -(-channels // config.block_n)
        steps = shape.pixels // (config.block_m * config.strip * _LEAST_STEPS)
        split = max(min(_STRIP_WORKGROUPS * target.cus // tiles, steps, most), 1)
        found.append(replace(config, split_k=split))
    return tuple(found)
