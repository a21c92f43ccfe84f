"""Rank the configs of the kernel that does a few rows' norm, matmuls and rotation in one launch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from inductor_rocm.heuristics.chips import KIB, MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.gemm import packed, space
from inductor_rocm.heuristics.gemm.packed import Company, StreamConfig, Streamed
from inductor_rocm.heuristics.targets import Target

MOST_ROWS = 16
MOST_LDS_BYTES = 48 * KIB  # what every chip gives a kernel without being asked

_TEAMS = (2, 4, 8, 16)
_OPS_TO_NORMALISE, _OPS_TO_MERGE = 7, 70  # for each element, and for each lane
_WAITS_TO_NORMALISE = 0.5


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


def _lds_bytes(config: ProjectionConfig, staged_bytes: int) -> int:
    return staged_bytes + 4 * config.teams * config.num_warps * config.block_m * config.block_n


def projection_clocks(
    target: Target, problem: Streamed, config: ProjectionConfig, staged_bytes: int
) -> float:
    company = Company(config.teams, _lds_bytes(config, staged_bytes))
    if staged_bytes:
        threads = config.teams * config.num_warps * target.chip.wave_size
        ops = _OPS_TO_MERGE + _OPS_TO_NORMALISE * config.block_m * problem.k / threads
        company = company._replace(ops=ops, waits=_WAITS_TO_NORMALISE)
    return packed.streamed_clocks(target, problem, config, company)
