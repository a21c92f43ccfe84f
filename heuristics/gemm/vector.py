"""Rank the configs of the HIP kernel for fp32, which multiplies in the vector unit."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from inductor_rocm.heuristics.calibration import calibration
from inductor_rocm.heuristics.gemm.cost import Size
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig, spread
from inductor_rocm.heuristics.targets import Target

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32))
_DEPTHS = (16, 8)
# For a lane's number of sums: the elements that it reads from LDS for each K, and its registers.
_PATCHES = {64: (16, 208), 32: (12, 128), 16: (8, 80)}
_MOST_THREADS = 256
_QUAD = 4  # the elements of one load
_MOST_LOADS = 4  # of a lane in each step, with 64 sums. More would spill.
_LDS_ELEMENT_OPS = 1.5  # the multiplications that a lane could do while LDS gives it an element
_STAGING_OPS = 12  # to load a quad and store it in LDS
_BARRIER_OPS = 40
_LONE_WAIT = 0.6  # of its work, that a workgroup waits if no other fills in; from an H200


@dataclass(frozen=True, kw_only=True)
class VectorConfig(HipGemmConfig):
    @property
    def uses_matrix_unit(self) -> bool:
        return False


def rank_vector(target: Target, size: Size, fixed_m: bool) -> list[HipGemmConfig]:
    """There are none where the matrix unit takes fp32, or for a few rows or columns."""
    chip = target.chip
    is_narrow = size.n < MATRIX_SIDE or (fixed_m and size.m < MATRIX_SIDE)
    if is_narrow or "fp32" in chip.matrix_dtypes:
        return []
    clocks: dict[HipGemmConfig, float] = {}
    for (m, n), k, sums in itertools.product(_TILES, _DEPTHS, _PATCHES):
        threads = m * n // sums
        loads = (m + n) * k / _QUAD / threads
        is_shared = min(m, n) * k >= _QUAD * threads and loads <= _MOST_LOADS * 64 / sums
        if chip.wave_size <= threads <= _MOST_THREADS and is_shared:
            warps = threads // chip.wave_size
            config = VectorConfig(block_m=m, block_n=n, block_k=k, num_warps=warps, num_stages=2)
            clocks[config] = _clocks(target, size, config, sums, loads)
    return spread(chip, clocks)


def _clocks(target: Target, size: Size, config: VectorConfig, sums: int, loads: float) -> float:
    """The busiest processor's instructions, or the waits for memory if too few waves hide them."""
    chip, (reads, vgprs) = target.chip, _PATCHES[sums]
    tiles = size.batch * -(-size.m // config.block_m) * -(-size.n // config.block_n)
    share, steps = -(-tiles // target.processors), -(-size.k // config.block_k)
    ops = config.block_k * (sums + _LDS_ELEMENT_OPS * reads) + _STAGING_OPS * loads + _BARRIER_OPS
    lds_bytes = 2 * 4 * config.block_k * (config.block_m + config.block_n + 2 * _QUAD)
    resident = chip.resident_workgroups(
        vgprs=vgprs, lds_bytes=lds_bytes, num_warps=config.num_warps
    )
    rate = chip.flops_per_clock["fp32"] / 2 * chip.cus_per_processor
    busy = (
        share * config.num_warps * chip.wave_size * ops / rate * (1 + _LONE_WAIT / min(resident, 4))
    )
    return steps * max(busy, -(-share // resident) * max(ops, calibration(chip).latency))
