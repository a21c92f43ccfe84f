"""Rank the configs of the HIP kernel that streams packed weights past a few rows."""

from __future__ import annotations

import enum
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from inductor_rocm.heuristics.calibration import calibration
from inductor_rocm.heuristics.chips import KIB, Chip
from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.gemm import space
from inductor_rocm.heuristics.gemm.cost import LAUNCH_SECONDS
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.targets import Target

MOST_ROWS = 64  # with more, tiles that pass through LDS decode each weight less often

DEPTHS, COLUMNS = (8, 16, 32, 64, 128), (1, 2, 4, 8, 16)  # of what a lane takes in one step

_WAVES, _SPLITS = (1, 2, 4, 8, 16), (1, 2, 4, 8)
_LANES_N = {True: (1, 2, 4), False: (4, 8, 16, 32)}
_MOST_ROWS_IN_A_LANE, _MOST_SUMS = 8, 32
_MOST_WEIGHTS = 256  # that a lane decodes in a step; a longer loop outgrows the instruction cache
_MOST_LDS_BYTES = 40 * KIB
_BASE_VGPRS, _MOST_VGPRS = 32, 128
_GUESSED_VGPRS = 8  # by which the estimate may be too high
_OPS_FOR_A_SUM = 6  # to add it up across the workgroup
_LINE_BYTES = 128
# These are fitted to times on an H200.
_CLOCKS_FOR_A_LINE, _LINES_FOR_A_RUN, _BURST_BYTES = 0.36, 2.2, 20
_A_SHARE = 1.35  # what a line of A costs, against one of the weights
_OPS_FOR_A_LOAD, _ISSUED_SHARE = 3.2, 0.87
_STEPS_TO_START, _OVERLAP = 0.3, 1.35
_VARIANT_PENALTY = 1.02


class Lanes(enum.IntEnum):
    """How a lane multiplies."""

    VECTOR = 0  # one weight at a time, in fp32
    PAIRS = 1  # two 16-bit numbers at a time
    MATRIX = 2  # on the matrix unit


@dataclass(frozen=True, kw_only=True)
class StreamConfig(GemmConfig):
    """`block_k` is the weights of one column that a lane takes at once.

    `num_stages` is 2 if they are loaded a step ahead.
    """

    lanes_n: int = 1  # the lanes that share out a workgroup's columns; the others share out K
    lanes: int = 0  # one of `Lanes`

    def __str__(self) -> str:
        return f"hip {super().__str__()}"


C = TypeVar("C", bound=StreamConfig)


class Streamed(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    bits: float  # for each weight
    along_k: bool  # whether a load brings in weights of one column
    loads: tuple[tuple[int, ...], ...]  # for each of DEPTHS and COLUMNS: those of a lane's step
    has_pairs: bool  # whether they can be made two at a time
    fixed_m: bool = True


@functools.lru_cache(maxsize=256)
def rank_streamed(target: Target, problem: Streamed) -> list[StreamConfig]:
    clocks = {
        config: streamed_clocks(target, problem, config) for config in configs(target, problem)
    }
    return varied(clocks)


def varied(clocks: dict[C, float]) -> list[C]:
    """Sort by time, marking each config down for the better ones that are like it."""
    earlier: Counter[object] = Counter()
    for config in sorted(clocks, key=clocks.__getitem__):
        kinds = config.lanes, config.num_warps, (config.lanes, config.block_n, config.block_k)
        clocks[config] *= _VARIANT_PENALTY ** sum(earlier[kind] for kind in enumerate(kinds))
        earlier.update(enumerate(kinds))
    return sorted(clocks, key=clocks.__getitem__)


def _ways(chip: Chip, problem: Streamed) -> Iterator[tuple[Lanes, int, int]]:
    """Each way to multiply, with its rows and the lanes along N that it allows."""
    rows, is_nvidia = 1 << (problem.m - 1).bit_length(), chip.backend == "cuda"
    has_matrix_unit = problem.dtype in ("fp16", "bf16") and "bf16" in chip.matrix_dtypes
    matrix_lanes = MATRIX_SIDE // 2 if is_nvidia else MATRIX_SIDE
    if has_matrix_unit:
        yield Lanes.MATRIX, min(rows, MATRIX_SIDE) if problem.fixed_m else MATRIX_SIDE, matrix_lanes
        if not problem.fixed_m:  # it may grow, and the other ways would then be far slower
            return
    for own_rows in {min(rows, most) for most in (_MOST_ROWS_IN_A_LANE // 2, _MOST_ROWS_IN_A_LANE)}:
        for lanes_n in _LANES_N[problem.along_k]:
            yield Lanes.VECTOR, own_rows, lanes_n
        if problem.has_pairs and problem.dtype in chip.pair_dtypes:
            for lanes_n in [matrix_lanes] if is_nvidia else _LANES_N[problem.along_k]:
                yield Lanes.PAIRS, own_rows, lanes_n


def configs(target: Target, problem: Streamed) -> Iterator[StreamConfig]:
    chip, depths = target.chip, DEPTHS[1:] if problem.along_k and problem.bits < 16 else DEPTHS[:3]
    settings = itertools.product(_ways(chip, problem), COLUMNS, depths, _WAVES)
    for (lanes, rows, lanes_n), columns, depth, waves in settings:
        sums = columns * (
            rows if lanes != Lanes.MATRIX else MATRIX_SIDE * lanes_n // chip.wave_size
        )
        fits = sums <= _MOST_SUMS and columns * depth <= _MOST_WEIGHTS
        fits &= 4 * waves * rows * columns * lanes_n <= _MOST_LDS_BYTES
        if not fits or (lanes == Lanes.PAIRS and columns == 1):
            continue
        tiles, step = (
            -(-problem.n // (columns * lanes_n)),
            depth * waves * chip.wave_size // lanes_n,
        )
        for split, stages in itertools.product(_SPLITS, (1, 2)):
            config = StreamConfig(
                block_m=rows,
                block_n=columns * lanes_n,
                block_k=depth,
                num_warps=waves,
                num_stages=stages,
                split_k=split,
                lanes_n=lanes_n,
                lanes=int(lanes),
            )
            fills_the_chip = split > 1 and tiles * split > 4 * target.cus
            is_idle = step * split * stages > 2 * problem.k and (waves * split * stages > 1)
            has_room = (
                vgprs(problem, config)
                <= min(space.vgpr_limit(chip, waves), _MOST_VGPRS) + _GUESSED_VGPRS
            )
            if has_room and not fills_the_chip and not is_idle:
                yield config


def vgprs(problem: Streamed, config: StreamConfig) -> int:
    columns = config.block_n // config.lanes_n
    words = (
        columns * config.block_k * problem.bits / 32 + _loads(problem, config)
    ) * config.num_stages
    rows = 4 if config.lanes == Lanes.MATRIX else config.block_m
    return int(_BASE_VGPRS + words + 2 * rows * columns + 4 * rows)


def _loads(problem: Streamed, config: StreamConfig) -> int:
    return problem.loads[DEPTHS.index(config.block_k)][
        COLUMNS.index(config.block_n // config.lanes_n)
    ]


def _ops(chip: Chip, config: StreamConfig) -> tuple[float, float]:
    """A lane's instructions for each weight, and for each element of A's rows at one depth."""
    rows = config.block_m
    if config.lanes == Lanes.VECTOR:
        return 1.4 + rows, 2.1 * rows
    if config.lanes == Lanes.PAIRS:
        return (
            (0.9 + 0.3 * rows, 0.6 * max(rows, 2))
            if chip.backend == "cuda"
            else (0.9 + 0.5 * rows, 1.1 * rows)
        )
    # RDNA's matrix instructions take turns with the vector unit's.
    shared = (
        32 * MATRIX_SIDE / chip.flops_per_clock["fp16"] * 4 if chip.matrix_unit == "wmma" else 0.3
    )
    return 4.5 + shared + 1.5 * (chip.matrix_operand_copies - 1), 1.0


class Company(NamedTuple):
    """The tiles that share a workgroup, and what that workgroup does before them."""

    teams: int = 1
    lds_bytes: int = 0
    ops: float = 0  # in each lane
    waits: float = 0  # for memory


def streamed_clocks(
    target: Target,
    problem: Streamed,
    config: StreamConfig,
    company: Company = Company(),  # noqa: B008
) -> float:
    """The memory, the vector unit and the waits for each step all overlap."""
    chip, fitted = target.chip, calibration(target.chip)
    columns, threads = config.block_n // config.lanes_n, config.num_warps * chip.wave_size
    tiles_m, split = -(-problem.m // config.block_m), config.split_k
    tiles, teams = tiles_m * -(-problem.n // config.block_n) * split, company.teams
    share = -(-tiles // (teams * target.processors)) * teams
    resident = teams * chip.resident_workgroups(
        vgprs=vgprs(problem, config),
        lds_bytes=company.lds_bytes,
        num_warps=teams * config.num_warps,
    )
    steps = -(-problem.k * config.lanes_n // (config.block_k * threads * split))

    for_weight, for_depth = _ops(chip, config)
    step_ops = config.block_k * (columns * for_weight + for_depth) + _OPS_FOR_A_LOAD * _loads(
        problem, config
    )
    ops = company.ops + steps * step_ops + _OPS_FOR_A_SUM * min(config.block_m, 8) * columns
    issuing = share * threads * ops / (chip.vector_lanes * chip.cus_per_processor * _ISSUED_SHARE)

    # A load takes the cache a turn for each line that its lanes touch.
    lane_bytes = (config.block_k if problem.along_k else max(columns, 8)) * problem.bits / 8
    lanes, runs = (chip.wave_size // config.lanes_n, config.lanes_n)[
        :: 1 if problem.along_k else -1
    ]
    lines = runs * (_LINES_FOR_A_RUN + lanes * lane_bytes / _LINE_BYTES)
    a_lines = max(
        config.block_m * chip.wave_size / config.lanes_n * config.block_k * 2 / _LINE_BYTES, 1
    )
    turns = (
        steps
        * config.num_warps
        * (_loads(problem, config) * lines + config.block_k / 8 * a_lines * _A_SHARE)
    )
    loading = share * turns * _CLOCKS_FOR_A_LINE / chip.cus_per_processor

    together = lanes * lane_bytes * (config.num_warps if problem.along_k else 1)
    waste = 1 + _BURST_BYTES / together
    again = 1 + (tiles_m - 1) / 3  # from a cache
    memory = (
        problem.n
        * problem.k
        * problem.bits
        / 8
        * waste
        * again
        * target.clock_ghz
        / target.bandwidth_gbs
    )
    waits = steps + _STEPS_TO_START + company.waits
    waiting = -(-share // max(resident, 1)) * waits * fitted.latency
    overlapped = sum(part**_OVERLAP for part in (memory, issuing, loading, waiting)) ** (
        1 / _OVERLAP
    )
    return overlapped + (1 + (split > 1)) * LAUNCH_SECONDS * target.clock_ghz * 1e9
