"""The cost model's constants that no data sheet gives.

docs/internals/heuristics.md has their sources.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from inductor_rocm.heuristics.chips import Chip

T = TypeVar("T")


def _by_family(kind: type[T], families: Sequence[str], **rows: Sequence[float]) -> dict[str, T]:
    """Read a table that has a column for each family, and a row for each field of `kind`."""
    columns = (dict(zip(rows, column, strict=True)) for column in zip(*rows.values(), strict=True))
    return {family: kind(**column) for family, column in zip(families, columns, strict=True)}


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


_BY_FAMILY = _by_family(
    Calibration,
    ("CDNA", "RDNA", "NVIDIA"),
    latency=(1040, 2100, 1040),
    load_rate=(14.5, 36, 99),
    interference=(0.33, 0.41, 0.04),
    exposure=(0.55, 2, 0.41),
    burst=(35, 52, 30),
    overlap=(4, 4, 2.8),
    split_cost=(4, 4, 1.2),
    variant_penalty=(1.4, 1.4, 1.05),
)


@dataclass(frozen=True)
class AttentionCalibration:
    """The first four are as in `Calibration`."""

    latency: float
    load_rate: float
    interference: float
    exposure: float
    barriers: float  # the clocks of each step that a workgroup spends waiting for its own waves
    second_stage: float  # the share of the wait for a load that is left with two stages
    further_stage: float  # and of that, with each further one that loads straight into LDS
    vector_share: float  # of the softmax's time, what other waves' products do not hide
    row_ops: float  # vector operations for each row in each step, however short
    spill_cost: float  # the slowdown, in multiples of the share of registers that is lacking
    lone_wave: float  # the factor on a step if a SIMD has no second wave to turn to
    paired_waves: float  # and if a pipelined workgroup has two on each, which take turns


_ATTENTION_BY_FAMILY = _by_family(
    AttentionCalibration,
    ("CDNA", "CDNA2", "RDNA", "NVIDIA"),
    latency=(1200, 800, 720, 1400),
    load_rate=(12, 10, 10, 88),
    interference=(0.75, 0.28, 0.37, 0.13),
    exposure=(0.37, 0.27, 0.27, 0.29),
    barriers=(940, 480, 500, 73),
    second_stage=(0.53, 0.89, 0.95, 0.35),
    further_stage=(0.71, 1, 1, 0.16),
    vector_share=(1, 0.27, 0.46, 0.82),
    row_ops=(490, 82, 390, 44),
    spill_cost=(12, 20, 3.5, 3),
    lone_wave=(1.6, 1.6, 1.6, 1),
    paired_waves=(0.6, 1, 1, 1),
)


@dataclass(frozen=True)
class RegisterCalibration:
    """The registers that a lane of an attention kernel takes, besides its rows and their sums."""

    base: float
    scores: float  # for each of its scores
    parts: float  # more for each, if they are the sum of two products
    statistics: float  # in "dkdv", for each query that it has scores of
    operands: float  # the share of a step's operands that is read from LDS ahead of its use
    staging: float  # for each stage, the share of a step's loads that waits in registers


# On CDNA3 each lane transposes its share of the values. On CDNA4 LDS does that as they are read.
_REGISTERS_BY_FAMILY = _by_family(
    RegisterCalibration,
    ("CDNA", "CDNA3", "CDNA4", "RDNA", "NVIDIA"),
    base=(30, 30, 30, 40, 42),
    scores=(1.8, 1.8, 2.2, 1.3, 1.7),
    parts=(0.3, 0.3, 0.3, 0.95, 0.3),
    statistics=(3.5, 3.5, 3.5, 3.4, 2),
    operands=(0.65, 0.9, 0.25, 0.32, 0.3),
    staging=(0.7, 0.7, 0.7, 0.4, 0.5),
)


def calibration(chip: Chip) -> Calibration:
    return _BY_FAMILY[_family(chip)]


def attention_calibration(chip: Chip) -> AttentionCalibration:
    return _ATTENTION_BY_FAMILY.get(chip.family, _ATTENTION_BY_FAMILY[_family(chip)])


def register_calibration(chip: Chip) -> RegisterCalibration:
    return _REGISTERS_BY_FAMILY.get(chip.family, _REGISTERS_BY_FAMILY[_family(chip)])


def _family(chip: Chip) -> str:
    return chip.family.rstrip("0123456789.")
