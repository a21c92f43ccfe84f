"""The configs that a chip is offered: the tiles that fit it, and the settings that follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import ITEM_BYTES, GemmConfig
from inductor_rocm.heuristics.gemm.footprint import (
    MATRIX_SIDE,
    WIDEST_LOAD,
    Footprint,
    Inputs,
    Tile,
    footprint,
)
from inductor_rocm.heuristics.stages import Pipeline, pipeline
from inductor_rocm.heuristics.targets import Target

_SIDES = (16, 32, 64, 128, 256)
_DEPTHS = (16, 32, 64, 128, 256, 512)
_WARPS = (1, 2, 4, 8)
_ONE_ROW_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128)
_ONE_ROW_DEPTHS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_ONE_ROW_SUMS = (8, 16, 32, 64)  # per lane

_LEAST_STEP_BYTES = 32  # of one row along K: the depth of a matrix instruction
_MAX_SUMS = 128  # per lane; with more, the epilogue spills even where the loop does not
_MAX_STAGED_BYTES, _MAX_DIRECT_BYTES = 288, 384  # that a lane loads in one step
_MAX_SURPLUS_WAVES = 4  # for each matrix instruction of a tile; they help only to load
_SPARE_VGPRS = 16  # what the compiler takes beyond the fewest, to schedule with
_FULL_WORKGROUP = 4  # waves, one for each SIMD; fewer suit only small tiles
_UNROLLED_DEPTH = 32  # counting each copy of the operands
_ADDRESSABLE_VGPRS = 256  # CDNA has as many again, for sums only
_MAX_GROUP_M = 8


class Shape(NamedTuple):
    """A tile that is expected to fit the chip."""

    tile: Tile
    footprint: Footprint
    direct: bool  # see `Pipeline.direct`
    resident: int  # workgroups on one processor


def shapes(chip: Chip, inputs: Inputs, kernel: str, triton: tuple[int, int]) -> Iterator[Shape]:
    stages = pipeline(chip, kernel, triton)
    tiles = _one_row_tiles(chip) if kernel == "one_row" else _tiles(chip, inputs, stages)
    for tile in tiles:
        needs = footprint(chip, inputs, tile, direct=stages.direct)
        limit = vgpr_limit(chip, tile.warps)
        fits = needs.vgprs <= limit - chip.vgpr_margin and needs.lds_bytes <= chip.lds_per_workgroup
        if fits and not _spills_anyway(chip, inputs, tile, needs):
            vgprs = min(needs.vgprs + _SPARE_VGPRS, limit)
            resident = chip.resident_workgroups(
                vgprs=vgprs, lds_bytes=needs.lds_bytes, num_warps=tile.warps
            )
            yield Shape(tile, needs, stages.direct, resident)


def _spills_anyway(chip: Chip, inputs: Inputs, tile: Tile, needs: Footprint) -> bool:
    """Whether builds of such a tile are found to spill, though its registers add up."""
    if needs.sums > _MAX_SUMS:
        return True
    is_scaled = inputs.b.item_bytes <= 1 and inputs.arithmetic != "int8"
    is_full = needs.sums == _MAX_SUMS and vgpr_limit(chip, tile.warps) <= _ADDRESSABLE_VGPRS
    if is_scaled and is_full and chip.backend == "hip":
        return True  # fp8 and int8 weights come with scales, for which there is no room
    if chip.matrix_unit != "wmma" or tile.m == 1:
        return False
    if needs.sums == _MAX_SUMS and tile.k * chip.matrix_operand_copies <= _UNROLLED_DEPTH:
        return True  # LLVM unrolls so short a loop, and copies the sums
    if chip.matrix_operand_copies == 1 or inputs.arithmetic not in chip.matrix_dtypes:
        return False
    # On gfx11 it hoists a step's LDS reads as far as it can, and overshoots if there are more.
    written = (tile.m * inputs.a.item_bytes + tile.n * inputs.b.item_bytes) * tile.k
    return (needs.lds_traffic - written) / (4 * tile.warps * chip.wave_size) > chip.max_vgprs


def _tiles(chip: Chip, inputs: Inputs, limit: Pipeline) -> Iterator[Tile]:
    most_bytes = _MAX_DIRECT_BYTES if limit.direct else _MAX_STAGED_BYTES
    item_bytes = ITEM_BYTES[inputs.arithmetic]
    depths = [k for k in _DEPTHS if _LEAST_STEP_BYTES <= k * item_bytes <= chip.max_step_bytes]
    for m, n, warps in itertools.product(_SIDES[::-1], _SIDES, _WARPS):  # the taller wins a tie
        threads = warps * chip.wave_size
        largest = threads * _MAX_SUMS if warps >= _FULL_WORKGROUP else warps * 2 * MATRIX_SIDE**2
        if not warps * MATRIX_SIDE**2 / _MAX_SURPLUS_WAVES <= m * n <= largest:
            continue
        for k in depths:
            lane_bytes = (m * inputs.a.item_bytes + n * inputs.b.item_bytes) * k / threads
            if WIDEST_LOAD <= lane_bytes <= most_bytes:
                for stages in range((limit.max_stages + 1) // 2, limit.max_stages + 1):
                    yield Tile(m, n, k, warps, stages)


def _one_row_tiles(chip: Chip) -> Iterator[Tile]:
    for n, k, warps in itertools.product(_ONE_ROW_WIDTHS, _ONE_ROW_DEPTHS, _WARPS[1:]):
        if n * k // (warps * chip.wave_size) in _ONE_ROW_SUMS:
            yield Tile(1, n, k, warps, 1)


def vgpr_limit(chip: Chip, warps: int) -> int:
    """A workgroup's waves must all be resident, so those that share a SIMD share its registers."""
    sharing = -(-warps // (chip.simds_per_cu * chip.cus_per_processor))
    return min(chip.max_vgprs, chip.vgprs_per_simd // sharing)


def config_for(target: Target, inputs: Inputs, shape: Shape) -> GemmConfig:
    """Fill in the settings that need no search."""
    chip, tile = target.chip, shape.tile
    on_matrix_unit = tile.m > 1 and inputs.arithmetic in chip.matrix_dtypes
    return GemmConfig(
        block_m=tile.m,
        block_n=tile.n,
        block_k=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        group_m=_group_m(target, shape),
        matrix_instr_nonkdim=chip.matrix_tile if on_matrix_unit else 0,
        waves_per_eu=_waves_per_eu(chip, shape),
        kpack=_kpack(chip, inputs, shape) if on_matrix_unit else 1,
        xcds=target.dies if tile.m > 1 else 1,
    )


def _group_m(target: Target, shape: Shape) -> int:
    """The tiles that share an L2 at one time read least if they cover a square."""
    if shape.tile.m == 1:
        return _MAX_GROUP_M
    together = shape.resident * target.processors / target.dies
    square = math.sqrt(together * shape.tile.n / shape.tile.m)
    return min(2 ** max(round(math.log2(square)), 0), _MAX_GROUP_M)


def _waves_per_eu(chip: Chip, shape: Shape) -> int:
    """Keep room for a second wave, where the compiler would let one take all of a SIMD's registers.

    The setting is a ceiling too, so it is left out wherever a third wave might fit.
    """
    needs, warps = shape.footprint, shape.tile.warps
    may_take_all = vgpr_limit(chip, warps) > _ADDRESSABLE_VGPRS
    by_lds = chip.waves_per_simd(vgprs=1, lds_bytes=needs.lds_bytes, num_warps=warps)
    only_two = by_lds == 2 or (by_lds > 2 and needs.sums == _MAX_SUMS)
    has_room = _ADDRESSABLE_VGPRS / 2 < needs.vgprs <= _ADDRESSABLE_VGPRS - 2 * _SPARE_VGPRS
    return 2 if may_take_all and only_two and has_room else 0


def _kpack(chip: Chip, inputs: Inputs, shape: Shape) -> int:
    """2 fills a 16-byte LDS read, but doubles the operands that wait in registers."""
    is_deep = shape.tile.k * ITEM_BYTES[inputs.arithmetic] >= 4 * WIDEST_LOAD
    has_room = shape.footprint.sums < _MAX_SUMS
    return chip.max_kpack if is_deep and has_room and inputs.arithmetic != "fp32" else 1
