"""The attention tiles that a chip is offered, and the settings that follow from each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from inductor_rocm.heuristics.attention.footprint import Footprint, Tile, footprint
from inductor_rocm.heuristics.attention.problem import KernelTraits
from inductor_rocm.heuristics.chips import MAX_WORKGROUP_THREADS, Chip
from inductor_rocm.heuristics.config import AttentionConfig
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.space import vgpr_limit
from inductor_rocm.heuristics.stages import attention_pipeline, chained_schedule_races
from inductor_rocm.heuristics.targets import Target

_ROWS = (16, 32, 64, 128, 256)
_STEPS = (16, 32, 64, 128)
_WARPS = (2, 4, 8)
_VECTOR_WARPS = (4, 8, 16)  # more lanes mean smaller patches, and so fewer registers
_MAX_REPEATS = 4  # of a row's scores, by waves that are left without rows of their own
_MAX_VECTOR_REPEATS = 2
_MAX_WAVE_ROWS = 32  # next to no published winner has more
_DOUBT, _VECTOR_DOUBT = 0.25, 0.08  # the estimate of the registers may be too high by this share
_LIKELY_FIT = 0.1
_LEAST_EXCESS = 0.03  # a config that spills at all is replaced, after a wasted build
_LAST_RESORTS = 4
_SLICE_WIDTH, _LONG_ROW_BYTES = 32, 320
_TWO_WAVE_VGPRS = range(176, 257)


class Shape(NamedTuple):
    """A tile that may fit the chip."""

    tile: Tile
    footprint: Footprint
    direct: bool  # see `Pipeline.direct`
    resident: int  # workgroups on one processor
    excess: float  # the registers that it lacks, as a share of those it may have
    key_parts: int  # see `AttentionConfig`


@functools.lru_cache(maxsize=128)
def shapes(chip: Chip, kernel: KernelTraits, triton: tuple[int, int]) -> tuple[Shape, ...]:
    """Where a head is so large that every tile spills, a few that spill least are offered."""
    limit = attention_pipeline(chip, kernel.name, triton)
    found = []
    for tile in _tiles(chip, kernel, limit.max_stages):
        is_chained = len(kernel.key_parts + kernel.value_parts) == 2
        key_parts = 2 if is_chained and chained_schedule_races(chip, tile.stages) else 1
        needs = footprint(chip, kernel, tile, direct=limit.direct)
        if (
            needs.lds_bytes > chip.lds_per_workgroup
            or kernel.key_parts[0] < key_parts * MATRIX_SIDE
        ):
            continue
        most = vgpr_limit(chip, tile.warps)
        resident = chip.resident_workgroups(
            vgprs=min(needs.vgprs, most), lds_bytes=needs.lds_bytes, num_warps=tile.warps
        )
        if chip.matrix_unit != "mfma":  # the margins there are for the GEMM's deeper steps
            most -= chip.vgpr_margin // 2
        excess = max(needs.vgprs / most - 1, _LEAST_EXCESS) if needs.vgprs > most else 0
        found.append(Shape(tile, needs, limit.direct, max(resident, 1), excess, key_parts))
    found.sort(key=lambda shape: shape.excess)
    doubt = _DOUBT if kernel.arithmetic in chip.matrix_dtypes else _VECTOR_DOUBT
    if kernel.name == "dkdv" and chip.matrix_operand_copies > 1 and _may_slice(chip, kernel):
        doubt = 0  # as built for gfx1100, these do spill, and slices are there to take their place
    if found and found[0].excess > (0 if found[0].tile.slice_width else min(doubt, _LIKELY_FIT)):
        return tuple(found[:_LAST_RESORTS])
    return tuple(x for x in found if x.excess <= (0 if x.tile.slice_width else doubt))


def _tiles(chip: Chip, kernel: KernelTraits, max_stages: int) -> Iterator[Tile]:
    on_matrix_unit = kernel.arithmetic in chip.matrix_dtypes
    counts = _WARPS if on_matrix_unit else _VECTOR_WARPS
    for rows, step, warps in itertools.product(_ROWS, _STEPS, counts):
        if step == _STEPS[-1] and not _suits_longest_step(chip, kernel, rows):
            continue
        if on_matrix_unit:
            is_sensible = MATRIX_SIDE / _MAX_REPEATS <= rows / warps <= _MAX_WAVE_ROWS
        else:
            threads = warps * chip.wave_size
            is_sensible = threads <= min(_MAX_VECTOR_REPEATS * rows * step, MAX_WORKGROUP_THREADS)
        if is_sensible:
            yield from (Tile(rows, step, warps, stages) for stages in range(1, max_stages + 1))
            yield from [Tile(rows, step, warps, 1, _SLICE_WIDTH)] * _may_slice(chip, kernel)


def _may_slice(chip: Chip, kernel: KernelTraits) -> bool:
    """RDNA has 256 registers for each lane, of which a long row would take a quarter or more."""
    is_rdna = chip.backend == "hip" and chip.matrix_unit != "mfma"
    return is_rdna and kernel.takes_slices and kernel.held * kernel.item_bytes >= _LONG_ROW_BYTES


def _suits_longest_step(chip: Chip, kernel: KernelTraits, rows: int) -> bool:
    """It is slow to build, and among published AMD winners only tall CDNA tiles have it."""
    if chip.backend != "hip" or kernel.name == "decode":
        return True
    return chip.matrix_unit == "mfma" and kernel.name == "forward" and rows >= _STEPS[-1]


def config_for(target: Target, kernel: KernelTraits, shape: Shape, splits: int) -> AttentionConfig:
    """Fill in the settings that need no search."""
    rows, step, warps, stages, slice_width = shape.tile
    block_m, block_n = (step, rows) if kernel.name == "dkdv" else (rows, step)
    return AttentionConfig(
        block_m,
        block_n,
        warps,
        stages,
        splits,
        waves_per_eu=_waves_per_eu(target.chip, shape),
        matrix_instr_nonkdim=_matrix_tile(target.chip, shape.tile),
        xcds=target.dies,
        key_parts=shape.key_parts,
        slice_width=slice_width,
    )


def _matrix_tile(chip: Chip, tile: Tile) -> int:
    """Published winners leave Triton its 32x32 instruction. It needs 32 rows for each wave."""
    return 0 if min(tile.rows // tile.warps, tile.step) > MATRIX_SIDE else chip.matrix_tile


def _waves_per_eu(chip: Chip, shape: Shape) -> int:
    """Keep room for a second wave, where the compiler would let one take all of a SIMD's registers.

    The setting is a ceiling too, so it is left out wherever a third wave might fit.
    """
    needs, warps = shape.footprint, shape.tile.warps
    may_take_all = vgpr_limit(chip, warps) == chip.vgprs_per_simd > 256
    by_lds = chip.waves_per_simd(vgprs=1, lds_bytes=needs.lds_bytes, num_warps=warps)
    return 2 if may_take_all and by_lds >= 2 and needs.vgprs in _TWO_WAVE_VGPRS else 0
