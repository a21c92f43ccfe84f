"""Rank the configs of the two HIP GEMM kernels: the tiled one, and the one for few rows."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from inductor_rocm.heuristics.calibration import calibration
from inductor_rocm.heuristics.chips import KIB, Chip
from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.gemm import space
from inductor_rocm.heuristics.gemm.cost import Model, Size, Step, step_for
from inductor_rocm.heuristics.gemm.footprint import (
    MATRIX_SIDE,
    WIDEST_LOAD,
    Footprint,
    Inputs,
    Tile,
)
from inductor_rocm.heuristics.gemm.ranking import describe_inputs
from inductor_rocm.heuristics.targets import Target

FEW_ROWS = 8
CHUNK = 8  # the elements along K that a lane handles at once

_ITEM_BYTES = 2
_SIDES, _DEPTHS, _WAVES = (256, 128, 64, 32, 16), (32, 64, 128), (1, 2, 4, 8)
_BASE_VGPRS = 20
_MAX_SUMS = 128  # per lane
_LDS_REACH, _FAR_BUFFER_VGPRS = 64 * KIB, 32  # beyond an instruction's offset, addresses cost more

_FEW_ROW_WIDTHS = {True: (1, 2, 4, 8), False: (16, 32, 64, 128)}  # by whether B runs along K
_FEW_ROW_SUMS = 32  # the most for one lane
_CHUNK_VGPRS = 6  # to load a chunk and to widen it, roughly fitted to builds for RDNA and CDNA
_CLOSING_OPS = 6  # for each sum, to add it up across the workgroup
_CACHED_BYTES_PER_CLOCK = 64  # of A, which every workgroup reads again; per CU


@dataclass(frozen=True, kw_only=True)
class HipGemmConfig(GemmConfig):
    """`num_stages` counts LDS buffers. For few rows it is 2 if B is loaded a step ahead."""

    @property
    def uses_matrix_unit(self) -> bool:
        return self.block_m >= MATRIX_SIDE

    @property
    def waves_m(self) -> int:
        return _waves_down(self.block_m, self.block_n, self.num_warps)

    def __str__(self) -> str:
        return f"hip {super().__str__()}"


def rank_hip_gemm(
    target: Target, *, m: int, n: int, k: int, dtype: str, batch: int, layout: str, fixed_m: bool
) -> list[HipGemmConfig]:
    """Return the configs for a 16-bit product, best first. There may be none.

    The kernel for few rows holds all of M, so it is offered only if that is `fixed_m`.
    """
    size = Size(batch, m, n, max(k, 1))
    inputs = describe_inputs(target, size, dtype, layout, None)
    tiled = _rank_tiled(target, inputs, size) if target.chip.matrix_unit else []
    if m > FEW_ROWS or not fixed_m:
        return tiled
    # Both run at about the memory's speed, so a short list gets some of each.
    turns = itertools.zip_longest(_rank_few_rows(target, size, layout[1] == "c"), tiled)
    return [config for pair in turns for config in pair if config]


def rank_tiled_hip_gemm(
    target: Target, *, m: int, n: int, k: int, dtype: str, layout: str
) -> list[HipGemmConfig]:
    """The configs of the tiled kernel alone."""
    size = Size(1, m, n, k)
    return _rank_tiled(target, describe_inputs(target, size, dtype, layout, None), size)


def _rank_tiled(target: Target, inputs: Inputs, size: Size) -> list[HipGemmConfig]:
    model = Model(target, inputs, size)
    tallest, widest = size.largest_tile
    clocks = {
        config: model.estimate(step, 1).clocks
        for config, step in _tiled(target, inputs)
        if step.m <= tallest and step.n <= widest
    }
    return spread(target.chip, clocks)


def spread(chip: Chip, clocks: dict[HipGemmConfig, float]) -> list[HipGemmConfig]:
    """Sort by time, marking each config down for the better ones with its tile."""
    earlier: Counter[tuple[int, int]] = Counter()
    marks = {}
    for config in sorted(clocks, key=clocks.__getitem__):
        tile = config.block_m, config.block_n
        marks[config] = clocks[config] * calibration(chip).variant_penalty ** earlier[tile]
        earlier[tile] += 1
    return sorted(marks, key=marks.__getitem__)


@functools.lru_cache(maxsize=64)
def _tiled(target: Target, inputs: Inputs) -> list[tuple[HipGemmConfig, Step]]:
    found = []
    for shape, buffers in _tiled_shapes(target.chip, inputs):
        order = space.config_for(target, inputs, shape)
        config = HipGemmConfig(
            block_m=shape.tile.m,
            block_n=shape.tile.n,
            block_k=shape.tile.k,
            num_warps=shape.tile.warps,
            num_stages=buffers,
            group_m=order.group_m,
            xcds=order.xcds,
        )
        found.append((config, step_for(target, inputs, shape, config.group_m)))
    return found


def _tiled_shapes(chip: Chip, inputs: Inputs) -> Iterator[tuple[space.Shape, int]]:
    """Yield each tile that fits, with its LDS buffers: two, unless that costs occupancy."""
    for m, n, k, waves in itertools.product(_SIDES, _SIDES[::-1], _DEPTHS, _WAVES):
        tile = Tile(m, n, k, waves, stages=2)  # the next step's loads always wait in registers
        if m * n < waves * MATRIX_SIDE**2:
            continue
        needs = _footprint(chip, inputs, tile)
        spare = space.vgpr_limit(chip, waves) - needs.vgprs
        if spare <= 0 or needs.sums > _MAX_SUMS or needs.lds_bytes > chip.lds_per_workgroup:
            continue
        single, double = (
            chip.resident_workgroups(vgprs=needs.vgprs, lds_bytes=size, num_warps=waves)
            for size in (needs.lds_bytes, 2 * needs.lds_bytes)
        )
        has_room = double == single and 2 * needs.lds_bytes <= chip.lds_per_workgroup
        if 2 * needs.lds_bytes > _LDS_REACH and spare < _FAR_BUFFER_VGPRS:
            has_room = False
        yield space.Shape(tile, needs, False, single), 1 + has_room


def _footprint(chip: Chip, inputs: Inputs, tile: Tile) -> Footprint:
    threads, down = tile.warps * chip.wave_size, _waves_down(tile.m, tile.n, tile.warps)
    patch = tile.m // down, tile.n * down // tile.warps
    sums = tile.m * tile.n / threads
    # A wave holds the operands of its whole patch, or where those are doubled, of one side of it.
    held = sum(patch) if chip.matrix_operand_copies == 1 else patch[0] + MATRIX_SIDE
    fragments = held / MATRIX_SIDE * WIDEST_LOAD / 4 * chip.matrix_operand_copies
    planes, staging, addresses, padding = tile.k // CHUNK, 0.0, 0.0, 0
    for rows, loads in ((tile.m, inputs.a), (tile.n, inputs.b)):
        chunks = max(rows * planes / threads, 1 if loads.along_k else 2)
        # Each narrow load has a register of its own, and a transposed chunk needs room to turn.
        staging += chunks * (WIDEST_LOAD / min(loads.width, 4) + (1 if loads.along_k else 3))
        if loads.along_k and chip.matrix_operand_copies > 1:
            padding += max(planes, CHUNK) * WIDEST_LOAD
        else:
            addresses += planes * chip.matrix_operand_copies * MATRIX_SIDE / chip.wave_size
    step_bytes = (tile.m + tile.n) * tile.k * _ITEM_BYTES
    read_bytes = tile.warps * sum(patch) * tile.k * _ITEM_BYTES * chip.matrix_operand_copies
    vgprs = int(_BASE_VGPRS + sums + fragments + addresses + staging)
    products = tile.m * tile.n * tile.k
    return Footprint(vgprs, sums, step_bytes + padding, step_bytes + read_bytes, products)


def _waves_down(rows: int, columns: int, waves: int) -> int:
    """Share a tile out so that each wave's patch is as square as it can be."""
    down = 1
    while waves > 1:
        if rows > columns:
            rows, down = rows // 2, down * 2
        else:
            columns //= 2
        waves //= 2
    return down


def _rank_few_rows(target: Target, size: Size, along_k: bool) -> list[HipGemmConfig]:
    rows = 1 << (size.m - 1).bit_length()
    clocks = {}
    # A row-major B gives few workgroups, which cannot hide each other's waits. So it is loaded
    # ahead. For a column-major one, the registers that this takes cost more than it gains.
    stages = 1 if along_k else 2
    for width, waves in itertools.product(_FEW_ROW_WIDTHS[along_k], _WAVES):
        columns = width if along_k else min(CHUNK, _FEW_ROW_SUMS // rows)
        if rows * columns <= _FEW_ROW_SUMS:
            depth = waves * target.chip.wave_size * CHUNK * columns // width
            config = HipGemmConfig(
                block_m=rows, block_n=width, block_k=depth, num_warps=waves, num_stages=stages
            )
            clocks[config] = _few_row_clocks(target, size, config, columns)
    return spread(target.chip, clocks)


def _few_row_clocks(target: Target, size: Size, config: HipGemmConfig, columns: int) -> float:
    """The memory, the vector unit, the caches and the waits for each step all overlap."""
    chip, fitted = target.chip, calibration(target.chip)
    rows, threads = config.block_m, config.num_warps * chip.wave_size
    share = -(-size.batch * -(-size.n // config.block_n) // target.processors)
    ahead = (config.num_stages - 1) * columns * WIDEST_LOAD // 4
    vgprs = _BASE_VGPRS + rows * columns + _CHUNK_VGPRS * (rows + columns) + ahead
    vgprs = min(vgprs, space.vgpr_limit(chip, config.num_warps))  # as the compiler must
    resident = chip.resident_workgroups(vgprs=vgprs, lds_bytes=0, num_warps=config.num_warps)
    steps = -(-size.k // config.block_k)
    ops = steps * CHUNK * (rows * columns + rows + columns) + _CLOSING_OPS * rows * columns
    loaded = steps * (rows + columns) * WIDEST_LOAD
    lanes = share * threads / chip.cus_per_processor  # the busiest CU's, in all
    run_bytes = (config.block_k if columns == config.block_n else config.block_n) * _ITEM_BYTES
    weights = size.batch * size.n * size.k * _ITEM_BYTES * (1 + fitted.burst / run_bytes)
    parts = (
        weights * target.clock_ghz / target.bandwidth_gbs,
        lanes * ops / (chip.flops_per_clock["fp32"] / 2),
        lanes * loaded / _CACHED_BYTES_PER_CLOCK,
        -(-share // resident) * (steps + 1) * fitted.latency,
    )
    draining = steps * fitted.latency / 2  # the last workgroups, which no others overlap
    return draining + sum(part**fitted.overlap for part in parts) ** (1 / fitted.overlap)
