"""How deep a loop may be pipelined. That depends on the chip, the kernel and the Triton version."""

from __future__ import annotations

import re
from dataclasses import dataclass

from inductor_rocm.errors import InvalidValue
from inductor_rocm.heuristics.chips import Chip

NEWEST_TRITON = (3, 8)


@dataclass(frozen=True)
class Pipeline:
    """What Triton makes of `num_stages`, and the most that is worth asking for."""

    max_stages: int
    reason: str
    direct: bool = False  # loads go straight into LDS, and not through registers


def triton_release(version: str | None) -> tuple[int, int]:
    """Read "3.6.0+rocm7.1" as (3, 6). None stands for the newest release that we know."""
    if version is None:
        return NEWEST_TRITON
    if not (isinstance(version, str) and (match := re.match(r"(\d+)\.(\d+)", version))):
        raise InvalidValue(f"triton must be a version such as '3.6.0', not {version!r}")
    return int(match[1]), int(match[2])


def pipeline(chip: Chip, kernel: str, triton: tuple[int, int]) -> Pipeline:
    """`kernel` is "gemm", or "one_row" for the GEMM that uses no `tl.dot`."""
    if kernel == "one_row":
        return Pipeline(1, "Triton pipelines only the loads that feed a dot")
    if not chip.tuned_stages:
        return Pipeline(1, "we know of no tuning result for this chip")
    if chip.direct_loads_from is None:
        reason = "a further stage costs a copy of the tiles in LDS, and wins no published search"
        return Pipeline(chip.tuned_stages, reason)
    if triton < chip.direct_loads_from:
        return Pipeline(2, "this Triton loads through registers, which hold one step at a time")
    reason = "each stage keeps one more step's loads in flight, and deeper pipelines do not win"
    return Pipeline(chip.tuned_stages, reason, direct=True)


def attention_pipeline(chip: Chip, kernel: str, triton: tuple[int, int]) -> Pipeline:
    """`kernel` is one of `rank_attention`'s."""
    gemm, is_backward = pipeline(chip, "gemm", triton), kernel in ("dq", "dkdv")
    if not chip.tuned_stages:
        return gemm
    if chip.backend != "hip":
        return Pipeline(3, "a fourth stage gained 1% at most in our timings", direct=True)
    if kernel == "decode" and chip.matrix_unit == "wmma":
        return Pipeline(1, "a second stage costs occupancy, and was found to halve the speed")
    if kernel == "dkdv" and chip.matrix_unit == "mfma":
        return Pipeline(1, "with a second stage, builds take about twice the sums' registers")
    if is_backward:
        return Pipeline(2, "the sums leave no registers for a third stage", gemm.direct)
    if kernel == "forward" and chip.direct_loads_from:
        return Pipeline(4, "four stages win published searches on this chip", gemm.direct)
    if kernel == "forward" and chip.matrix_unit == "wmma":
        return Pipeline(3, "three stages win a published search, for a narrow tile")
    return gemm


def chained_schedule_races(chip: Chip, stages: int) -> bool:
    """Whether a loop of exactly two chained products might be built with a race in LDS.

    Triton's AMD back end has a schedule of its own for such a loop at four stages. Its prologue
    loads the third tile of keys over the first, which slower waves may still be reading. If that
    load goes straight into LDS, no barrier is put before it. The version does not say whether it
    does: TRITON_HIP_USE_ASYNC_COPY decides too, and Triton's main branch differs from its releases.
    """
    return chip.backend == "hip" and stages == 4 and chip.direct_loads_from is not None
