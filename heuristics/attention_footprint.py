"""Estimate the registers and LDS that the compiler will give an attention kernel."""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.heuristics.attention_problem import Kernel
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.footprint import MATRIX_SIDE

_BASE_VGPRS = 40


class Tile(NamedTuple):
    """The settings that are searched. The rest of a config follows from them."""

    rows: int
    step: int
    warps: int
    stages: int


class Footprint(NamedTuple):
    """What a workgroup occupies, and what it does in one step."""

    vgprs: int
    lds_bytes: int
    lds_traffic: float  # bytes written and read
    scores: int  # with those that surplus waves repeat


def waves_cooperate(chip: Chip, kernel: Kernel, tile: Tile) -> bool:
    """Whether groups of waves issue one matrix instruction together, straight from LDS."""
    group = chip.waves_per_matrix_op
    fits = tile.warps >= group and tile.rows >= MATRIX_SIDE * group
    return group > 1 and fits and kernel.arithmetic in chip.matrix_dtypes


def footprint(chip: Chip, kernel: Kernel, tile: Tile, *, direct: bool) -> Footprint:
    """`direct` says whether a pipelined load goes straight into LDS."""
    size, lanes = kernel.item_bytes, chip.wave_size
    wave_rows = max(tile.rows // tile.warps, MATRIX_SIDE)
    repeats = wave_rows * tile.warps // tile.rows
    cooperate = waves_cooperate(chip, kernel, tile)
    copies = chip.matrix_operand_copies
    step_bytes = tile.step * kernel.streamed * size
    mask_bytes = tile.step * tile.rows * kernel.mask_bytes
    held = 0 if cooperate else kernel.held * size / 4 * copies
    row = kernel.sums / repeats + held + (1.5 + kernel.is_backward) * tile.step
    vgprs = _BASE_VGPRS + wave_rows * row / lanes
    if direct and tile.stages > 1:
        lds: float = (step_bytes + mask_bytes) * tile.stages
    else:
        lds = step_bytes * (tile.stages - 1 or 0.5)
        vgprs += step_bytes / 4 / lanes / tile.warps
    if chip.backend == "cuda":
        lds += tile.rows * kernel.held * size
    readers = tile.warps / (chip.waves_per_matrix_op if cooperate else 1)
    read = readers * tile.step * (kernel.held + kernel.sums / repeats) * size * copies
    return Footprint(int(vgprs), int(lds), step_bytes + read, repeats * tile.rows * tile.step)
