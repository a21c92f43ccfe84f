"""Rank the GEMM template's configs for a target and a shape.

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

from inductor_rocm.errors import InvalidValue, suggest
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target, find_target

ITEM_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4}

_BLOCKS = (16, 32, 64, 128, 256)
_WARPS = (1, 2, 4, 8)

_BASE_VGPRS = 32  # indices and the epilogue's temporaries
_MAX_ACCUMULATORS = 128  # per lane; with more, the epilogue spills even where the loop does not
_MAX_STAGING_SHARE = 0.25  # of the registers; the compiler unrolls a deeper step, and spills
_ACCUMULATOR_BYTES = 4
_FRAGMENT_DEPTH = 32  # the compiler keeps about this much of K in registers at a time

_L2_BYTES_PER_CLOCK = 64  # per CU
_LDS_BYTES_PER_CLOCK = 128  # per CU
_LATENCY_CLOCKS = 1600  # of a load that misses the caches, with the memory busy
_STEP_CLOCKS = 25  # barriers and waits in one trip round the main loop
_OVERLAP = 6  # units overlap imperfectly: their times add as a p-norm, where a maximum is ideal
_VARIANT_PENALTY = 1.05


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How the GEMM template is tiled and compiled."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1
    group_m: int = 8
    matrix_instr_nonkdim: int = 0  # 0 leaves the choice to Triton

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{tile} w{self.num_warps} s{self.num_stages}"

    def compiler_options(self) -> dict[str, int]:
        """The options for Triton's AMD back end that this config sets."""
        tile = self.matrix_instr_nonkdim
        return {"matrix_instr_nonkdim": tile} if tile else {}


@dataclass(frozen=True)
class _Candidate:
    """A legal config, with what the model needs to know of it whatever the shape."""

    config: GemmConfig
    resident: float  # workgroups per CU
    steps_ahead: int  # how many steps along K its loads run ahead of its arithmetic
    step_bytes: int  # read from global memory in one step along K
    lds_bytes: float  # written to and read from LDS in one step
    matrix_clocks: float  # of one step, with every SIMD busy


def rank_gemm(
    arch: str | Target, *, m: int, n: int, k: int, dtype: str = "fp16", batch: int = 1
) -> list[GemmConfig]:
    """Return every legal config for `batch` products of an m x k and a k x n matrix, best first.

    `arch` is a target or a product name. `dtype` is "fp16", "bf16", "fp32", or "tf32" for fp32 that
    may be rounded where the chip has instructions for that.
    """
    target = arch if isinstance(arch, Target) else find_target(arch)
    if dtype not in ITEM_BYTES:
        raise InvalidValue(f"unknown dtype {dtype!r}: {suggest(dtype, ITEM_BYTES)}")
    if dtype == "tf32" and dtype not in target.chip.matrix_dtypes:
        dtype = "fp32"
    m, n, k, batch = _size("m", m), _size("n", n), _size("k", k), _size("batch", batch)

    clocks = functools.partial(_clocks, target, dtype, batch, m, n, k)
    costed = sorted(((clocks(c), c.config) for c in _candidates(target.chip, dtype)), key=_first)

    # The model is surer of a tile's best variant than of the best tile. So each further variant of
    # a tile is marked down, and a short list covers several tiles.
    variants: Counter[tuple[int, int]] = Counter()
    spread = []
    for cost, config in costed:
        tile = min(config.block_m, config.block_n), max(config.block_m, config.block_n)
        spread.append((cost * _VARIANT_PENALTY ** variants[tile], config))
        variants[tile] += 1
    return [config for _, config in sorted(spread, key=_first)]


_first = operator.itemgetter(0)


def _size(name: str, value: int) -> int:
    """Validate a size. An empty problem launches nothing, so it ranks like the smallest."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise InvalidValue(f"{name} must be a whole number, 0 or more, not {value!r}")
    return max(operator.index(value), 1)


@functools.cache
def _candidates(chip: Chip, dtype: str) -> tuple[_Candidate, ...]:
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
    return tuple(filter(None, (_assess(chip, dtype, config) for config in configs)))


def _assess(chip: Chip, dtype: str, config: GemmConfig) -> _Candidate | None:
    """Estimate a config's resources. Return None if it is not expected to fit the chip."""
    threads = config.num_warps * chip.wave_size
    area = config.block_m * config.block_n
    if area < 16 * 16 * config.num_warps:  # a wave would have no part of the tile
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
        step_bytes=step_bytes,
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
        _LATENCY_CLOCKS / max(candidate.steps_ahead, 0.5),
    )
    # A lone workgroup that loads nothing ahead does one thing at a time.
    step = _overlapped(*parts) if together > 1 or candidate.steps_ahead else sum(parts)
    store = config.block_m * config.block_n * _ACCUMULATOR_BYTES / _L2_BYTES_PER_CLOCK
    return _LATENCY_CLOCKS + steps * step + together * (steps * _STEP_CLOCKS + store)


def _overlapped(*clocks: float) -> float:
    return sum(part**_OVERLAP for part in clocks) ** (1 / _OVERLAP)
