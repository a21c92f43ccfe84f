"""The cost model for the GEMM template's tiles.

The model only orders candidates. Registers, spills and LDS that are reported or acted on come from
the compiler, and on a GPU the clock picks the winner.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import ITEM_BYTES, GemmConfig
from inductor_rocm.heuristics.targets import Target

_BLOCKS = (16, 32, 64, 128, 256)
_WARPS = (1, 2, 4, 8)

_BASE_VGPRS = 32  # indices and the epilogue's temporaries
_MAX_ACCUMULATORS = 128  # per lane; with more, the epilogue spills even where the loop does not
_MAX_STAGING_SHARE = 0.25  # of the registers; the compiler unrolls a deeper step, and spills
_ACCUMULATOR_BYTES = 4
_FRAGMENT_DEPTH = 32  # the compiler keeps about this much of K in registers at a time

_L2_BYTES_PER_CLOCK = 64  # per CU
_LDS_BYTES_PER_CLOCK = 128  # per CU
LINE_BYTES = 128  # a cache line moves whole, however little of it is wanted
LATENCY_CLOCKS = 1600  # of a load that misses the caches, with the memory busy
_STEP_CLOCKS = 25  # barriers and waits in one trip round the main loop
_OVERLAP = 6  # units overlap imperfectly: their times add as a p-norm, where a maximum is ideal
_VARIANT_PENALTY = 1.05


@dataclass(frozen=True)
class _Candidate:
    """A legal config, with what the model needs to know of it whatever the shape."""

    config: GemmConfig
    resident: float  # workgroups per CU
    steps_ahead: int  # how many steps along K its loads run ahead of its arithmetic
    step_bytes: int  # read from global memory in one step along K
    lds_bytes: float  # written to and read from LDS in one step
    matrix_clocks: float  # of one step, with every SIMD busy


def rank_tiles(
    target: Target, dtype: str, layout: str, batch: int, m: int, n: int, k: int
) -> list[GemmConfig]:
    candidates = _candidates(target.chip, dtype, layout)
    clocks = functools.partial(_clocks, target, dtype, batch, m, n, k)
    costed = sorted(((clocks(c), c.config) for c in candidates), key=_first)

    # The model is surer of a tile's best variant than of the best tile. So each further variant of
    # a tile is marked down, and a short list covers several tiles.
    variants: Counter[tuple[int, int]] = Counter()
    spread = []
    for cost, config in costed:
        tile = min(config.block_m, config.block_n), max(config.block_m, config.block_n)
        spread.append((cost * _VARIANT_PENALTY ** variants[tile], config))
        variants[tile] += 1
    return [config for _, config in sorted(spread, key=_first)]


def least_clocks(
    target: Target, dtype: str, layout: str, batch: int, m: int, n: int, k: int
) -> float:
    candidates = _candidates(target.chip, dtype, layout)
    return min(_clocks(target, dtype, batch, m, n, k, c) for c in candidates)


_first = operator.itemgetter(0)


@functools.cache
def _candidates(chip: Chip, dtype: str, layout: str) -> tuple[_Candidate, ...]:
    stages = range(1, chip.max_stages + 1)
    configs = (
        GemmConfig(
            block_m=block_m,
            block_n=block_n,
            block_k=block_k,
            num_warps=num_warps,
            num_stages=num_stages,
            matrix_instr_nonkdim=chip.matrix_tile,
        )
        for block_m, block_n, block_k, num_warps, num_stages in itertools.product(
            _BLOCKS, _BLOCKS, _BLOCKS, _WARPS, stages
        )
    )
    return tuple(filter(None, (_assess(chip, dtype, layout, config) for config in configs)))


def _bytes_moved(dtype: str, width: int, block_k: int, *, along_k: bool) -> int:
    """What an operand's tile takes from L2. Each contiguous run costs at least a cache line."""
    run, runs = (block_k, width) if along_k else (width, block_k)
    return runs * max(run * ITEM_BYTES[dtype], LINE_BYTES)


def _assess(chip: Chip, dtype: str, layout: str, config: GemmConfig) -> _Candidate | None:
    """Estimate a config's resources. Return None if it is not expected to fit the chip."""
    threads = config.num_warps * chip.wave_size
    area = config.block_m * config.block_n
    if area < 16 * 16 * config.num_warps:  # a wave would have no part of the tile
        return None
    if ITEM_BYTES[dtype] == 1 and config.block_k < 32:
        return None
    accumulators = area / threads * (2 if dtype == "fp32" else 1)  # fp32 sums each step apart
    if accumulators > _MAX_ACCUMULATORS / chip.matrix_operand_copies:
        return None
    row_bytes = config.block_k * ITEM_BYTES[dtype]
    step_bytes = (config.block_m + config.block_n) * row_bytes
    read_bytes = _rows_read_from_lds(chip, dtype, config) * row_bytes

    vgprs = _BASE_VGPRS + accumulators
    vgprs += step_bytes / 16 / threads  # an address for each 16-byte load
    cooperate = _waves_cooperate(chip, dtype, config)
    if not cooperate:
        live = min(_FRAGMENT_DEPTH / config.block_k, 1) if dtype in chip.matrix_dtypes else 1
        vgprs += live * read_bytes / 4 / threads
    buffers = config.num_stages
    if not chip.loads_bypass_registers:  # the newest stage waits in registers
        staging = step_bytes / 4 / threads
        if staging > chip.max_vgprs * _MAX_STAGING_SHARE:
            return None
        vgprs += staging
        buffers = max(buffers - 1, 1)
    lds_bytes = step_bytes * buffers
    if vgprs > chip.max_vgprs or lds_bytes > chip.lds_per_workgroup:
        return None
    resident = chip.resident_workgroups(
        vgprs=int(vgprs), lds_bytes=lds_bytes, num_warps=config.num_warps
    )
    if not resident:
        return None
    return _Candidate(
        config,
        resident=resident / chip.cus_per_processor,
        # A shared instruction runs on after its step, and holds one more buffer meanwhile.
        steps_ahead=max(config.num_stages - 1 - cooperate, 0),
        step_bytes=_bytes_moved(dtype, config.block_m, config.block_k, along_k=layout[0] == "r")
        + _bytes_moved(dtype, config.block_n, config.block_k, along_k=layout[1] == "c"),
        lds_bytes=step_bytes + read_bytes,
        matrix_clocks=2 * area * config.block_k / chip.flops_per_clock[dtype],
    )


def _waves_cooperate(chip: Chip, dtype: str, config: GemmConfig) -> bool:
    """Whether groups of waves issue one matrix instruction together, straight from LDS."""
    group = chip.waves_per_matrix_op
    fits = config.num_warps >= group and config.block_m >= 16 * group
    return group > 1 and fits and dtype in chip.matrix_dtypes


def _rows_read_from_lds(chip: Chip, dtype: str, config: GemmConfig) -> float:
    """The rows of A and columns of B that a workgroup reads in one step, with repeats.

    Each reader takes those of its own, roughly square, patch of the tile. A reader is a wave, or a
    lane where there is no matrix unit.
    """
    readers, copies = config.num_warps, chip.matrix_operand_copies
    if _waves_cooperate(chip, dtype, config):
        readers //= chip.waves_per_matrix_op
    elif dtype not in chip.matrix_dtypes:
        readers, copies = readers * chip.wave_size, 1
    patch = config.block_m * config.block_n / readers
    short_side = min(config.block_m, config.block_n, 2 ** (math.log2(patch) // 2))
    return readers * (short_side + patch / short_side) * copies


def _clocks(
    target: Target, dtype: str, batch: int, m: int, n: int, k: int, candidate: _Candidate
) -> float:
    """Estimate a launch's duration: the busiest CU's work, overlapped with the memory's."""
    config = candidate.config
    tiles = batch * -(-m // config.block_m) * -(-n // config.block_n)
    steps = -(-k // config.block_k)
    full_rounds, rest = divmod(-(-tiles // target.cus), candidate.resident)
    compute = sum(
        rounds * _round_clocks(target.chip, candidate, together, steps)
        for rounds, together in ((full_rounds, candidate.resident), (1, rest))
        if rounds and together
    )
    traffic = batch * (m * k + k * n + m * n) * ITEM_BYTES[dtype]
    return _overlapped(compute, traffic * target.clock_ghz / target.bandwidth_gbs)


def _round_clocks(chip: Chip, candidate: _Candidate, together: float, steps: int) -> float:
    """Estimate how long a CU takes over `together` workgroups that run side by side."""
    config = candidate.config
    busy_simds = min(together * config.num_warps / chip.simds_per_cu, 1)
    parts = (
        together * candidate.matrix_clocks / busy_simds,
        together * candidate.lds_bytes / _LDS_BYTES_PER_CLOCK,
        together * candidate.step_bytes / _L2_BYTES_PER_CLOCK / math.sqrt(busy_simds),
        LATENCY_CLOCKS / max(candidate.steps_ahead, 0.5),
    )
    # A lone workgroup that loads nothing ahead does one thing at a time.
    step = _overlapped(*parts) if together > 1 or candidate.steps_ahead else sum(parts)
    store = config.block_m * config.block_n * _ACCUMULATOR_BYTES / _L2_BYTES_PER_CLOCK
    return LATENCY_CLOCKS + steps * step + together * (steps * _STEP_CLOCKS + store)


def _overlapped(*clocks: float) -> float:
    return sum(part**_OVERLAP for part in clocks) ** (1 / _OVERLAP)
