"""Rank the configs of the HIP kernel that streams packed weights past a few rows."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.targets import Target

MOST_ROWS = 64  # with more, tiles that pass through LDS decode each weight less often
_MATRIX_ROWS, _VECTOR_ROWS = 16, 8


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


def matrix_columns(chip: Chip) -> int:
    return 8 if chip.backend == "cuda" else 16


def rank_streamed(target: Target, *, m: int, n: int, k: int, dtype: str, bits: float, along_k: bool, fixed_m: bool) -> list[StreamConfig]:
    rows = min(1 << (m - 1).bit_length(), 4)
    return [StreamConfig(block_m=rows, block_n=4 if along_k else 32, block_k=32 if along_k else 8, num_warps=4, num_stages=1, lanes_n=1 if along_k else 8)]
