"""Rank the configs of the kernel that does a few rows' norm, matmuls and rotation in one launch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from inductor_rocm.heuristics.chips import KIB, MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.gemm import packed, space
from inductor_rocm.heuristics.gemm.hip import CHUNK
from inductor_rocm.heuristics.gemm.packed import Company, StreamConfig, Streamed
from inductor_rocm.heuristics.targets import Target

MOST_ROWS = 16
MOST_LDS_BYTES = 48 * KIB  # what every chip gives a kernel without being asked

_TEAMS = (2, 4, 8, 16)
_OPS_TO_NORMALISE, _OPS_TO_MERGE = 7, 70  # for each element, and for each lane
_WAITS_TO_NORMALISE = 0.5
_WAITS_FOR_A_CHUNK = 0.6  # if the rows are read twice; inferred from a whole step on an H200
_MOST_VECTORS = 8  # that a thread loads at once, and keeps in registers
_USUAL_LOADS = 3  # of a model's norm: the input, the residual and the weight


@dataclass(frozen=True, kw_only=True)
class ProjectionConfig(StreamConfig):
    """A workgroup has `teams` tiles, with `num_warps` waves for each."""

    teams: int = 2


@functools.lru_cache(maxsize=256)
def rank_projection(target: Target, problem: Streamed, staged_bytes: int) -> list[ProjectionConfig]:
    """`staged_bytes` is the LDS that the normalised rows take, or 0 if there is no norm."""
    chip, clocks = target.chip, {}
    for tile in packed.configs(target, problem):
        for teams in _TEAMS if tile.split_k == 1 and tile.block_m >= problem.m else ():
            config, waves = ProjectionConfig(**vars(tile), teams=teams), teams * tile.num_warps
            if (
                waves * chip.wave_size <= MAX_WORKGROUP_THREADS
                and packed.vgprs(problem, tile) <= space.vgpr_limit(chip, waves)
                and _lds_bytes(config, staged_bytes) <= MOST_LDS_BYTES
            ):
                clocks[config] = projection_clocks(target, problem, config, staged_bytes)
    return packed.varied(clocks)


def norm_chunks(rows: int, length: int, threads: int) -> int:
    """How many vectors of its row each thread of a workgroup normalises."""
    return -(-length // (threads // (1 << (rows - 1).bit_length()) * CHUNK))


def holds_rows(chunks: int, loads: int = 0) -> bool:
    """Whether a norm that loads so many tensors keeps them in registers between its two passes.

    One that loads fewer than usual is built like the usual one, which is what the tuner timed.
    """
    return chunks * max(loads, _USUAL_LOADS) <= _MOST_VECTORS


def _lds_bytes(config: ProjectionConfig, staged_bytes: int) -> int:
    return staged_bytes + 4 * config.teams * config.num_warps * config.block_m * config.block_n


def projection_clocks(
    target: Target, problem: Streamed, config: ProjectionConfig, staged_bytes: int
) -> float:
    company = Company(config.teams, _lds_bytes(config, staged_bytes))
    if staged_bytes:
        threads = config.teams * config.num_warps * target.chip.wave_size
        ops = _OPS_TO_MERGE + _OPS_TO_NORMALISE * config.block_m * problem.k / threads
        chunks = norm_chunks(problem.m, problem.k, threads)
        waits = _WAITS_TO_NORMALISE + (0 if holds_rows(chunks) else chunks * _WAITS_FOR_A_CHUNK)
        company = company._replace(ops=ops, waits=waits)
    return packed.streamed_clocks(target, problem, config, company)
