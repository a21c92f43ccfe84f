"""The attention tiles that a chip is offered, and the settings that follow from each."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from inductor_rocm.heuristics.attention_footprint import Footprint, Tile, footprint
from inductor_rocm.heuristics.attention_problem import Kernel
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import AttentionConfig
from inductor_rocm.heuristics.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.space import vgpr_limit
from inductor_rocm.heuristics.stages import pipeline
from inductor_rocm.heuristics.targets import Target

_ROWS = (16, 32, 64, 128, 256)
_STEPS = (16, 32, 64, 128)
_WARPS = (2, 4, 8)
_MAX_REPEATS = 4  # of a row's scores, by waves that are left without rows of their own
_MAX_WAVE_ROWS = 64
_DOUBT = 1.15  # a tile that is estimated at this many times the registers may yet fit


class Shape(NamedTuple):
    """A tile that may fit the chip."""

    tile: Tile
    footprint: Footprint
    direct: bool  # see `Pipeline.direct`
    resident: int  # workgroups on one processor
    excess: float  # the registers that it lacks, as a share of those it may have


@functools.lru_cache(maxsize=128)
def shapes(chip: Chip, kernel: Kernel, triton: tuple[int, int]) -> tuple[Shape, ...]:
    """Where a head is so large that every tile spills, those that spill least are offered."""
    limit = pipeline(chip, "gemm", triton)
    found = []
    for sizes in itertools.product(_ROWS, _STEPS, _WARPS, range(1, limit.max_stages + 1)):
        tile = Tile(*sizes)
        if not MATRIX_SIDE / _MAX_REPEATS <= tile.rows / tile.warps <= _MAX_WAVE_ROWS:
            continue
        needs, most = (
            footprint(chip, kernel, tile, direct=limit.direct),
            vgpr_limit(chip, tile.warps),
        )
        if needs.lds_bytes <= chip.lds_per_workgroup:
            resident = chip.resident_workgroups(
                vgprs=min(needs.vgprs, most), lds_bytes=needs.lds_bytes, num_warps=tile.warps
            )
            found.append(Shape(tile, needs, limit.direct, resident, max(needs.vgprs / most - 1, 0)))
    least = min(shape.excess for shape in found)
    return tuple(shape for shape in found if 1 + shape.excess <= (1 + least) * _DOUBT)


def config_for(target: Target, kernel: Kernel, shape: Shape, splits: int) -> AttentionConfig:
    """Fill in the settings that need no search."""
    rows, step, warps, stages = shape.tile
    block_m, block_n = (step, rows) if kernel.name == "dkdv" else (rows, step)
    return AttentionConfig(
        block_m,
        block_n,
        warps,
        stages,
        splits,
        matrix_instr_nonkdim=target.chip.matrix_tile,
        xcds=target.dies,
    )
