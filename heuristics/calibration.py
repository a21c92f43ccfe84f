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


@dataclass(frozen=True)
class AttentionCalibration:
    """The first five are as in `Calibration`. Here, most loads are answered by L2."""

    latency: float
    load_rate: float
    interference: float
    exposure: float
    overlap: float
    barriers: float  # the clocks of each step that a workgroup spends at them
    unhidden: float  # the share of a load's time that each further stage leaves in view
    vector_share: float  # of the softmax's time, what the matrix unit's does not hide
    row_ops: float  # vector operations to find one row's peak and total across lanes
    spill_cost: float  # the slowdown, in multiples of the share of registers that is lacking
    crowding: float  # the share of its time for which the longest causal walk has company


_ATTENTION_BY_FAMILY = {
    "CDNA": AttentionCalibration(800, 30, 0.3, 0.5, 3, 200, 0.4, 0.8, 100, 5, 0.5),
    "RDNA": AttentionCalibration(800, 30, 0.3, 0.5, 3, 200, 0.4, 0.8, 100, 5, 0.5),
    "NVIDIA": AttentionCalibration(800, 50, 0.05, 0.4, 3, 200, 0.3, 0.6, 50, 5, 0.5),
}


def calibration(chip: Chip) -> Calibration:
    return _BY_FAMILY[_family(chip)]


def attention_calibration(chip: Chip) -> AttentionCalibration:
    return _ATTENTION_BY_FAMILY[_family(chip)]


def _family(chip: Chip) -> str:
    return chip.family.rstrip("0123456789.")
