"""The cost model's constants that no data sheet gives. docs/heuristics.md has their sources."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_rocm.heuristics.chips import Chip


@dataclass(frozen=True)
class Calibration:
    latency: float  # the clocks of a load that misses the caches, with the memory busy
    load_rate: float  # bytes per clock from L2 into one CU's LDS
    interference: float  # the matrix unit's clocks that are lost to each clock of LDS traffic
    exposure: float  # a lone wave's clocks that are lost to each clock of its own traffic
    burst: float  # the bytes of bandwidth that it costs to begin a contiguous run in memory
    overlap: float  # units' times add as a norm of this order, where a maximum would be ideal
    split_cost: float  # times the bare launch and traffic of split-K's second kernel
    variant_penalty: float  # for each better config of the same tile


_BY_FAMILY = {
    "CDNA": Calibration(
        latency=1040,
        load_rate=14.5,
        interference=0.33,
        exposure=0.55,
        burst=35,
        overlap=4,
        split_cost=4,
        variant_penalty=1.4,
    ),
    "RDNA": Calibration(
        latency=2100,
        load_rate=36,
        interference=0.41,
        exposure=2,
        burst=52,
        overlap=4,
        split_cost=4,
        variant_penalty=1.4,
    ),
    "NVIDIA": Calibration(
        latency=1040,
        load_rate=99,
        interference=0.04,
        exposure=0.41,
        burst=30,
        overlap=2.8,
        split_cost=1.2,
        variant_penalty=1.05,
    ),
}


def calibration(chip: Chip) -> Calibration:
    return _BY_FAMILY[chip.family.rstrip("0123456789.")]
