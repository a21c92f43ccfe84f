"""Estimate the registers and LDS that the compiler will give an attention kernel.

The estimates decide what is offered, and in what order. What is acted on comes from the compiler.
"""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.heuristics.attention.problem import KernelTraits
from inductor_rocm.heuristics.calibration import register_calibration
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.footprint import DIRECT_PADDING, MATRIX_SIDE

_SUM_VGPRS = 1.1  # for each sum of a lane; some are copied as they are rescaled
_BACKWARD_SCORES = 1.5  # a weight's gradient is live beside it
_MOST_HOISTED = 128  # registers of a step's operands; past that, LLVM stops reading ahead
_MASK_VGPRS, _DROPOUT_VGPRS = 0.75, 0.5  # for each score of a lane
# For the slices on their way, and more where operands are held twice, as built for gfx1100.
_SLICED_VGPRS, _DOUBLED_DQ_VGPRS = 8, 60
_VECTOR_BASE_VGPRS = 28
_VECTOR_OPERAND_SHARE = 0.55  # without a matrix unit: the part of a step's operands that is live


class Tile(NamedTuple):
    """The settings that are searched. The rest of a config follows from them."""

    rows: int
    step: int
    warps: int
    stages: int
    slice_width: int = 0  # see `AttentionConfig`


class Footprint(NamedTuple):
    """What a workgroup occupies, and what it does in one step."""

    vgprs: int
    lds_bytes: int
    lds_traffic: float  # bytes written and read
    scores: int  # with those that surplus waves or lanes repeat


def waves_cooperate(chip: Chip, kernel: KernelTraits, tile: Tile) -> bool:
    """Whether groups of waves issue one matrix instruction together, straight from LDS."""
    group = chip.waves_per_matrix_op
    fits = tile.warps >= group and tile.rows >= MATRIX_SIDE * group
    return group > 1 and fits and kernel.arithmetic in chip.matrix_dtypes


def footprint(chip: Chip, kernel: KernelTraits, tile: Tile, *, direct: bool) -> Footprint:
    """`direct` says whether a pipelined load goes straight into LDS."""
    if kernel.arithmetic in chip.matrix_dtypes:
        return _on_matrix_unit(chip, kernel, tile, direct)
    return _on_vector_unit(chip, kernel, tile, direct)


def _on_matrix_unit(chip: Chip, kernel: KernelTraits, tile: Tile, direct: bool) -> Footprint:
    """Triton gives each wave whole rows of the scores, so that a softmax needs no other wave.

    Where there are too few rows, several waves repeat the same scores and divide the sums.
    """
    fitted, size, lanes = register_calibration(chip), kernel.item_bytes, chip.wave_size
    wave_rows = max(tile.rows // tile.warps, MATRIX_SIDE)
    repeats = wave_rows * tile.warps // tile.rows
    operand_bytes = size * chip.matrix_operand_copies
    cooperate = waves_cooperate(chip, kernel, tile)
    step_bytes = tile.step * kernel.streamed * size

    is_summed_apart = kernel.arithmetic == "fp32"  # each step by itself, which ends Triton's chain
    sums = wave_rows * kernel.sums / repeats / lanes * (2 if is_summed_apart else _SUM_VGPRS)
    scores = wave_rows * tile.step / lanes
    per_score = fitted.scores * (_BACKWARD_SCORES if kernel.is_backward else 1)
    per_score += fitted.parts * (len(kernel.key_parts) > 1) * chip.matrix_operand_copies
    per_score += _MASK_VGPRS * bool(kernel.mask_bytes) + _DROPOUT_VGPRS * kernel.dropout
    vgprs = fitted.base + sums + per_score * scores
    if kernel.name == "dkdv":  # a lane holds the softmax's statistics for each of its columns
        vgprs += fitted.statistics * tile.step * MATRIX_SIDE / lanes
    if tile.slice_width:
        vgprs += _SLICED_VGPRS * chip.matrix_operand_copies
        ahead = _DOUBLED_DQ_VGPRS * (kernel.name == "dq") + max(kernel.streamed - 256, 0) / 10
        ahead += max(tile.rows - 64, 0) / 4
        vgprs += ahead * (chip.matrix_operand_copies - 1)
    elif not cooperate:
        operands = kernel.held * operand_bytes / 4 / lanes
        hoisted = min(tile.step * operands, _MOST_HOISTED * (1 + kernel.is_backward))
        vgprs += wave_rows * operands + fitted.operands * hoisted
    if not (direct and tile.stages > 1):
        vgprs += fitted.staging * min(tile.stages, 3) * step_bytes / 4 / lanes / tile.warps

    readers = tile.warps / (chip.waves_per_matrix_op if cooperate else 1)
    read_bytes = readers * tile.step * (kernel.held + kernel.sums / repeats) * operand_bytes
    read_bytes += cooperate * tile.rows * kernel.held * size
    if tile.slice_width:  # the rows pass through LDS too
        read_bytes += kernel.held * (tile.rows * size + tile.warps * wave_rows * operand_bytes)
    exchanged = tile.rows * tile.step * size * (repeats > 1 or is_summed_apart)
    lds_bytes = _lds_bytes(chip, kernel, tile, size, direct) + exchanged
    return Footprint(
        int(vgprs), lds_bytes, step_bytes + read_bytes, repeats * tile.rows * tile.step
    )


def _on_vector_unit(chip: Chip, kernel: KernelTraits, tile: Tile, direct: bool) -> Footprint:
    """Each lane has a patch of the scores and one of the sums, and reads its own operands."""
    threads = tile.warps * chip.wave_size
    size = 2 if kernel.arithmetic == "fp16" else 4  # only fp16 has a packed dot product
    scores, sums = max(tile.rows * tile.step // threads, 1), tile.rows * kernel.sums / threads
    rows, columns = _patch(scores)
    products = 2 if kernel.name == "dkdv" else 1
    operands = sum(_patch(max(int(sums / products), 1))) * tile.step
    step_bytes = tile.step * kernel.streamed * size

    vgprs = _VECTOR_BASE_VGPRS + 2 * (sums + scores) + _VECTOR_OPERAND_SHARE * operands * size / 4
    vgprs += min(tile.stages, 2) * step_bytes / 4 / threads
    if chip.backend == "hip":  # its whole rows, however long
        vgprs += rows * (tile.slice_width or kernel.held) * size / 4
    read_bytes = threads * (columns * kernel.held + products * operands) * size
    lds_bytes = _lds_bytes(chip, kernel, tile, size, direct) + tile.rows * tile.step * size
    return Footprint(int(vgprs), lds_bytes, step_bytes + read_bytes, scores * threads)


def _patch(area: int) -> tuple[int, int]:
    """The rows and columns of a lane's share of a product."""
    columns = 4 if area >= 16 else 2 if area >= 4 else 1
    return -(-area // columns), columns


def _lds_bytes(chip: Chip, kernel: KernelTraits, tile: Tile, size: int, direct: bool) -> int:
    widest = max(kernel.key_parts + kernel.value_parts) * size
    mask_bytes = tile.rows * kernel.mask_bytes
    if tile.stages == 1:  # one tile passes through at a time
        loop: float = tile.step * max(widest, mask_bytes)
    else:
        is_buffered = direct and (chip.backend == "hip" or waves_cooperate(chip, kernel, tile))
        buffers = tile.stages if is_buffered else tile.stages - 1
        loop = buffers * tile.step * (kernel.streamed * size + mask_bytes)
    if tile.slice_width:
        return int(max(loop, tile.rows * tile.slice_width * size))
    if chip.backend != "hip":  # the rows stay in LDS
        return int(loop + tile.rows * kernel.held * size)
    return int(max(loop * (DIRECT_PADDING if direct else 1), tile.rows * widest))
