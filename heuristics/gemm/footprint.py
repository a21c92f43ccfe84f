"""Estimate the registers and LDS that the compiler will give a config.

The estimates decide what is offered, and in what order. What is acted on comes from the compiler.
"""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import ITEM_BYTES

WIDEST_LOAD = 16  # bytes for one lane
MATRIX_SIDE = 16

_BASE_VGPRS = 24  # indices, and the epilogue's temporaries
_ROUNDING_VGPRS = 8  # gfx11 rounds to bf16 in software, and stores the values one by one
_FRAGMENT_BYTES = 32  # of K, in one row of a matrix instruction's operand
_VECTOR_OPERAND_SHARE = 0.5  # without a matrix unit: the registers for each value of a step
_TRANSPOSE_COPIES = 2  # of a staged operand that does not run along K
_NARROWEST_DIRECT_LOAD = 4  # bytes; narrower ones go through registers on every chip
DIRECT_PADDING = 33 / 32  # direct loads cannot swizzle, so rows are padded to spread the banks


class Loads(NamedTuple):
    """How an operand is read."""

    item_bytes: float
    along_k: bool  # neighbours in memory are neighbours along K
    width: int  # the bytes of one load; under WIDEST_LOAD if the rows are not aligned


class Inputs(NamedTuple):
    """All about a product, apart from its size, that shapes the kernel."""

    arithmetic: str
    a: Loads
    b: Loads


class Tile(NamedTuple):
    """The settings that are searched. The rest of a config follows from them."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


class Footprint(NamedTuple):
    """What a workgroup occupies, and what it does in one step along K."""

    vgprs: int  # the fewest that it can do with
    sums: float  # the registers, among those, that hold the result
    lds_bytes: int
    lds_traffic: float  # bytes written and read
    products: float  # multiplications, with those that surplus waves repeat


def waves_cooperate(chip: Chip, inputs: Inputs, tile: Tile) -> bool:
    """Whether groups of waves issue one matrix instruction together, straight from LDS."""
    group = chip.waves_per_matrix_op
    fits = tile.warps >= group and tile.m >= MATRIX_SIDE * group
    return group > 1 and fits and inputs.arithmetic in chip.matrix_dtypes


def footprint(chip: Chip, inputs: Inputs, tile: Tile, *, direct: bool) -> Footprint:
    """`direct` says whether a pipelined load goes straight into LDS."""
    threads, a, b = tile.warps * chip.wave_size, inputs.a, inputs.b
    a_bytes, b_bytes = tile.m * tile.k * a.item_bytes, tile.n * tile.k * b.item_bytes
    step_bytes = a_bytes + b_bytes
    loads = (a_bytes / a.width + b_bytes / b.width) / threads  # each needs an address
    staging = max(step_bytes / 4 / threads, loads)
    if tile.m == 1:
        sums = tile.n * tile.k / threads
        return Footprint(int(_BASE_VGPRS + sums + loads + staging), sums, 0, 0, tile.n * tile.k)

    item_bytes = ITEM_BYTES[inputs.arithmetic]
    if inputs.arithmetic not in chip.matrix_dtypes:  # each lane reads its own operands
        readers = threads
        rows, columns = _square(max(tile.m * tile.n // threads, 1))
        operands = (rows + columns) * tile.k * _VECTOR_OPERAND_SHARE
    elif waves_cooperate(chip, inputs, tile):
        rows = MATRIX_SIDE * chip.waves_per_matrix_op
        readers = max(tile.m // rows, tile.warps // chip.waves_per_matrix_op)
        columns, operands = tile.m * tile.n // (readers * rows), 0
    else:  # the patch's short side stays in registers while the long one passes by
        readers = tile.warps
        rows, columns = _wave_patch(chip, tile)
        row_vgprs = _FRAGMENT_BYTES * chip.matrix_operand_copies / 4 / chip.wave_size
        operands = (min(rows, columns) + MATRIX_SIDE) * row_vgprs
        operands += tile.k * item_bytes / _FRAGMENT_BYTES  # swizzled addresses
    read_bytes = readers * (rows + columns) * tile.k * item_bytes
    if inputs.arithmetic in chip.matrix_dtypes:
        read_bytes *= chip.matrix_operand_copies

    sums = readers * rows * columns / threads
    if inputs.arithmetic == "fp32":  # each step is summed apart
        sums *= 2
    vgprs = _BASE_VGPRS + sums + loads + operands
    if b.item_bytes < 1 and chip.backend == "hip":  # each wave decodes the weights that it reads
        vgprs += columns * tile.k * chip.matrix_operand_copies / 2 / chip.wave_size
    if inputs.arithmetic == "bf16" and chip.matrix_operand_copies > 1:
        vgprs += _ROUNDING_VGPRS
    if direct and tile.stages > 1 and min(a.width, b.width) >= _NARROWEST_DIRECT_LOAD:
        buffers = tile.stages * (DIRECT_PADDING if chip.backend == "hip" else 1)
    else:  # the newest stage waits in registers, where it is transposed if need be
        buffers = max(tile.stages - 1, 1)
        transposed = a_bytes * (not a.along_k) + b_bytes * (not b.along_k)
        vgprs += staging + _TRANSPOSE_COPIES * transposed / 4 / threads
    products = readers * rows * columns * tile.k
    decoded_bytes = tile.n * tile.k * item_bytes if b.item_bytes < 1 else 0
    lds_bytes = int(step_bytes * buffers + decoded_bytes)
    return Footprint(int(vgprs), sums, lds_bytes, step_bytes + read_bytes, products)


def _square(area: int) -> tuple[int, int]:
    side = 1 << (area.bit_length() - 1) // 2
    return side, area // side


def _wave_patch(chip: Chip, tile: Tile) -> tuple[int, int]:
    """The rows and columns of the tile that Triton gives one wave."""
    down, across = 1, 1
    while down * across < tile.warps:
        if tile.m // down >= max(2 * tile.n // across, 2 * MATRIX_SIDE):
            down *= 2
        else:
            across *= 2
    if across * MATRIX_SIDE > tile.n and chip.backend == "hip":
        down, across = across, down  # too many waves are stacked instead, and repeat more work
    return max(tile.m // down, MATRIX_SIDE), max(tile.n // across, MATRIX_SIDE)
