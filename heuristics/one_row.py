"""Rank the configs for a product with one row, which streams B through the vector unit."""

from __future__ import annotations

import itertools

from inductor_rocm.heuristics.config import ITEM_BYTES, GemmConfig
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.heuristics.tiles import LATENCY_CLOCKS, LINE_BYTES

_BLOCKS_N = (1, 2, 4, 8, 16, 32, 64, 128)
_BLOCKS_K = (16, 32, 64, 128, 256, 512, 1024, 2048)
_WARPS = (2, 4, 8)
_SUMS_PER_LANE = (8, 16, 32, 64)
_CLOSING_STEPS = 0.2  # what the final sum across lanes costs, in steps of the loop
_COST_PER_SUM = 1 / 512  # fewer sums leave room for more waves, which even out the memory's delays


def rank_one_row(
    target: Target, dtype: str, layout: str, batch: int, n: int, k: int
) -> list[GemmConfig]:
    chip, item_bytes = target.chip, ITEM_BYTES[dtype]
    saturating_bytes = LATENCY_CLOCKS * target.bandwidth_gbs / target.clock_ghz  # Little's law
    costs = {}
    for block_n, block_k, num_warps in itertools.product(_BLOCKS_N, _BLOCKS_K, _WARPS):
        sums = block_n * block_k // (num_warps * chip.wave_size)
        if sums not in _SUMS_PER_LANE:
            continue
        workgroups, steps = batch * -(-n // block_n), -(-k // block_k)
        useful_step_bytes = min(block_n, n) * min(block_k, k) * item_bytes
        run_bytes = (block_k if layout[1] == "c" else block_n) * item_bytes
        config = GemmConfig(
            block_m=1, block_n=block_n, block_k=block_k, num_warps=num_warps, num_stages=1
        )
        # Each factor is 1 for a kernel that runs at the memory's speed.
        costs[config] = (
            max(saturating_bytes / (workgroups * useful_step_bytes), 1)
            * (1 + LINE_BYTES / 2 / run_bytes)
            * (workgroups * block_n * (steps + _CLOSING_STEPS) * block_k / (batch * n * k))
            * (1 + sums * _COST_PER_SUM)
        )
    return sorted(costs, key=costs.__getitem__)
