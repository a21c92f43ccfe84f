"""Rank the convolution template's configs. To the cost model, it is a GEMM whose rows overlap."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from inductor_rocm.heuristics.config import ITEM_BYTES, GemmConfig
from inductor_rocm.heuristics.gemm.cost import Estimate, Size
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE, WIDEST_LOAD, Inputs, Loads
from inductor_rocm.heuristics.gemm.space import vgpr_limit
from inductor_rocm.heuristics.gemm.tiles import RankedConfig, Ranking
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target

_MAX_DIRECT_PRODUCTS = 8  # of a group, for one pixel and tap; a matrix instruction does 256
_DIRECT_SUMS = (16, 8, 4)  # per lane: on an H200, best first where loads are vectors, else last
_DIRECT_WARPS = (4, 8)
_DIRECT_RUN_BYTES = (128, 64, 256, 32, 16)  # of channels, best first: a cache line
LONGEST_STRIP_KERNEL = 15  # a strip's kernel has code for each of these taps
# A lane's pixels in a strip and its channels, by whether the kernel is long. Best first on an H200.
_STRIPS = {
    False: ((8, 2), (4, 8), (8, 4), (4, 4), (2, 8)),
    True: ((8, 2), (16, 2), (8, 4), (4, 8), (4, 4)),
}
_STRIP_WIDTHS = (64, 32, 16, 8)  # in channels, best first
_MERGED_WIDTHS = (32, 64, 16)  # likewise. A wider one reads longer runs, and multiplies more zeros.
_MERGED_TILES = ((128, 2), (64, 2), (128, 1))  # pixels and stages
_UNPIPELINED_ROWS = 128  # few enough for other workgroups to hide the latency
_VGPRS_PER_LOAD = 3  # beyond a GEMM's: the pixel's place on two axes, and its masked offset
_IRREGULAR_SHARE = 0.6  # more for each sum, in builds whose indices are not simple
_UNEVEN_PENALTY = 1.15  # a step that straddles taps finds each lane's tap with vector arithmetic


@dataclass(frozen=True, kw_only=True)
class ConvConfig(GemmConfig):
    """A tile is pixels by output channels. With `block_k` 1, each lane sums its own products."""

    strip: int = 0  # if not 0, the pixels along the first axis that share their loads
    merged: int = 1  # the small groups that share a tile


class ConvShape(NamedTuple):
    """A convolution as one product for each group and phase."""

    dtype: str
    rows: int  # output pixels, over the whole batch
    in_channels: int  # of a group
    out_channels: int
    taps: int  # of the kernel, that reach one output pixel
    groups: int = 1
    phases: int = 1  # a transposed convolution has one for each remainder of its strides
    overlap: int = 1  # how many rows read each input pixel
    channels_last: bool = True  # of the input, as the template sees it
    transposed: bool = False
    dynamic: bool = False  # whether some size is known only at run time
    first_kernel: int = 0  # the taps along the first axis, if strips can run along it


def is_direct(groups: int, in_channels: int, out_channels: int) -> bool:
    """Whether groups of so few channels are better off without the matrix unit."""
    return groups > 1 and (in_channels == 1 or in_channels * out_channels <= _MAX_DIRECT_PRODUCTS)


def merges(target: Target, dtype: str, groups: int, one: int, other: int) -> list[int]:
    """How many groups with so many channels may share a tile, so that together they fill it."""
    if not can_merge(groups, one, other):
        return []
    has_unit = target.chip.arithmetic(dtype) in target.chip.matrix_dtypes
    counts = (width // min(one, other) for width in (_MERGED_WIDTHS if has_unit else [MATRIX_SIDE]))
    widest = max(_MERGED_WIDTHS) // max(one, other)
    return [count for count in counts if groups % count == 0 and count <= widest]


def can_merge(groups: int, one: int, other: int) -> bool:
    return {one, other} <= {2, 4, 8} and groups % (MATRIX_SIDE // min(one, other)) == 0


def strip_configs(
    target: Target, channels: int, kernel: int, channels_last: bool, has_strips: bool = True
) -> list[ConvConfig]:
    """Lanes lie along the channels where those are neighbours in memory, and else along a row."""
    width = min(_STRIP_WIDTHS, key=lambda each: round(-channels % each / channels, 1))
    found = (
        ConvConfig(
            block_m=warps
            * target.chip.wave_size
            * (run if channels_last else max(run // 4, 1))
            // columns,
            block_n=columns,
            block_k=1,
            num_warps=warps,
            num_stages=1,
            strip=strip if has_strips else 1,
        )
        for warps in (4, 2)
        for strip, run in _STRIPS[kernel > 3]
        for columns in [width if channels_last else 1]
    )
    return [*dict.fromkeys(found)]


@functools.lru_cache(maxsize=256)
def rank_conv(
    target: Target, shape: ConvShape, triton: str | None = None
) -> tuple[ConvConfig, ...]:
    """Return every legal config, best first."""
    if is_direct(shape.groups, shape.in_channels, shape.out_channels):
        if not 1 < shape.first_kernel <= LONGEST_STRIP_KERNEL:
            return _direct_configs(target, shape)
        channels = shape.groups * shape.out_channels
        strips = strip_configs(target, channels, shape.first_kernel, shape.channels_last)
        half = len(strips) // 2
        return *strips[:half], *_direct_configs(target, shape), *strips[half:]
    ranking = _Ranking(target, shape, triton_release(triton))
    roomy_first = sorted(ranking.candidates, key=ranking.may_spill)
    configs = [ConvConfig(**vars(each.config)) for each in roomy_first]
    if shape.groups > 1 and shape.out_channels < MATRIX_SIDE and roomy_first[0].shape.direct:
        # A small group's loop is too short to repay a pipeline, as measured on an H200.
        rows = min(configs[0].block_m, _UNPIPELINED_ROWS)
        configs.insert(1, replace(configs[0], block_m=rows, num_stages=1))
    return *_merged_configs(target, shape), *configs


def _merged_configs(target: Target, shape: ConvShape) -> list[ConvConfig]:
    counts = merges(target, shape.dtype, shape.groups, shape.in_channels, shape.out_channels)
    return [
        ConvConfig(
            block_m=rows,
            block_n=count * shape.out_channels,
            block_k=count * shape.in_channels,
            num_warps=4,
            num_stages=stages,
            group_m=1,
            xcds=target.dies,
            merged=count,
        )
        for (rows, stages), count in itertools.product(_MERGED_TILES, counts)
    ]


class _Ranking(Ranking):
    def __init__(self, target: Target, shape: ConvShape, triton: tuple[int, int]) -> None:
        self._shape, self._chip = shape, target.chip
        item_bytes = ITEM_BYTES[shape.dtype]

        def loads(run: int, along_k: bool) -> Loads:
            return Loads(item_bytes, along_k, math.gcd(run * item_bytes, WIDEST_LOAD))

        by_channel = loads(shape.in_channels, True)
        by_pixel = loads(WIDEST_LOAD if shape.taps == 1 else 1, False)  # a tap shifts the run
        self._x = by_channel if shape.channels_last else by_pixel
        weights = loads(shape.out_channels, False) if shape.transposed else by_channel
        size = Size(
            batch=shape.groups * shape.phases,
            m=max(shape.rows, MATRIX_SIDE),
            n=shape.out_channels,
            k=shape.in_channels * shape.taps,
        )
        inputs = Inputs(target.chip.arithmetic(shape.dtype), self._x, weights)
        super().__init__(target, inputs, size, triton)

    def estimate(self, candidate: RankedConfig) -> Estimate:
        """Memory supplies each input pixel once, and the caches repeat it."""
        step = candidate.step._replace(waste_a=candidate.step.waste_a / self._shape.overlap)
        estimate = super().estimate(candidate._replace(step=step))
        penalty = _UNEVEN_PENALTY if self._shape.in_channels % step.k else 1
        return estimate._replace(clocks=estimate.clocks * penalty)

    def may_spill(self, candidate: RankedConfig) -> bool:
        tile, chip = candidate.shape.tile, self._chip
        lane_bytes = tile.m * tile.k * self._x.item_bytes / (tile.warps * chip.wave_size)
        vgprs = candidate.shape.footprint.vgprs + _VGPRS_PER_LOAD * lane_bytes / self._x.width
        if self._shape.dynamic or self._shape.in_channels % tile.k:
            vgprs += _IRREGULAR_SHARE * candidate.shape.footprint.sums
        return vgprs > vgpr_limit(chip, tile.warps) - chip.vgpr_margin


def _direct_configs(target: Target, shape: ConvShape) -> tuple[ConvConfig, ...]:
    """Such a kernel runs at the memory's speed, so the tile is long where the memory is."""
    channels = shape.groups * shape.out_channels
    widths, lane_sums = [1, 2], _DIRECT_SUMS[::-1]
    if shape.channels_last:
        lane_sums = _DIRECT_SUMS
        widths = [run // ITEM_BYTES[shape.dtype] for run in _DIRECT_RUN_BYTES]
        widths.sort(key=lambda width: round(-channels % width / channels, 1))  # the idle lanes
    configs = (
        ConvConfig(
            block_m=max(sums * warps * target.chip.wave_size // width, 1),
            block_n=width,
            block_k=1,
            num_warps=warps,
            num_stages=1,
            group_m=1 if shape.channels_last else 8,
            xcds=target.dies,
        )
        for width, warps, sums in itertools.product(widths, _DIRECT_WARPS, lane_sums)
    )
    return tuple(sorted(configs, key=lambda config: max(config.block_m // shape.rows, 1)))
