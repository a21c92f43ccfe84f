"""Configs for a generated pointwise or reduction kernel, and an AMD chip's limits on them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from inductor_rocm.heuristics.chips import MAX_WORKGROUP_THREADS

MAX_GRID_THREADS = 2**32 - 1  # a dispatch counts threads along each axis, in 32 bits
_MAX_XBLOCK = 4096  # Inductor drops a mask only where the size is a multiple of this
_VGPRS = 256  # that a wave can address
_ROOMY_WAVES = 4  # one wave for each SIMD, so that it may use all the registers that a wave can

# These come from ResNet-50's training step on an H200.
_LEAST_ELEMENTS, _LEAST_COLUMNS = 2**20, 2**16  # smaller kernels need small blocks to fill the chip
_SCALING_THREADS, _LOADED_AT_ONCE = 256, 8  # 16 bytes of 16-bit elements
_COLUMN_TILES = ((64, 8), (128, 4))


@dataclass(frozen=True)
class Blocking:
    """How a kernel's work is cut up."""

    blocks: Mapping[str, int]  # those that may be changed: XBLOCK, R0_BLOCK and so on
    num_warps: int
    waves_per_eu: int = 0
    loop_stages: int = 1


def for_scaling_columns(elements: int, columns: int, wave_size: int) -> list[Blocking]:
    """For a pointwise kernel that has several numbers for each column, as batch norm has.

    A lane takes the same columns of two rows, and so loads those numbers once for both.
    """
    stride = _SCALING_THREADS * _LOADED_AT_ONCE
    is_worth_timing = elements >= _LEAST_ELEMENTS and stride % columns == 0
    return [Blocking({"XBLOCK": 2 * stride}, _SCALING_THREADS // wave_size)] * is_worth_timing


def for_summing_columns(columns: int, wave_size: int) -> list[Blocking]:
    """For a reduction down the columns. These tiles read whole cache lines of 16-bit rows."""
    tiles = _COLUMN_TILES if columns >= _LEAST_COLUMNS else ()
    return [Blocking({"XBLOCK": x, "R0_BLOCK": r}, x * r // 4 // wave_size) for x, r in tiles]


@dataclass(frozen=True)
class Limits:
    """What a kernel's configs must respect."""

    wave_size: int
    rows: int  # the size of its x axis, or more
    whole: int  # the elements that each block takes along axes that are not cut
    floors: Mapping[str, int]  # the least that the code allows for a block, where above 1

    def threads(self, blocking: Blocking) -> int:
        return blocking.num_warps * self.wave_size

    def most_rows(self, blocking: Blocking) -> int:
        """The longest x axis that one launch can cover."""
        return MAX_GRID_THREADS // self.threads(blocking) * blocking.blocks.get("XBLOCK", 1)

    def allow(self, blocking: Blocking) -> bool:
        few_threads = self.threads(blocking) <= MAX_WORKGROUP_THREADS
        return few_threads and self.rows <= self.most_rows(blocking)

    def launchable(self, blocking: Blocking) -> Blocking:
        """Return the nearest config that can be launched."""
        most_warps = MAX_WORKGROUP_THREADS // self.wave_size
        blocking = replace(blocking, num_warps=min(blocking.num_warps, most_warps))
        while not self.allow(blocking):
            if (xblock := blocking.blocks.get("XBLOCK", _MAX_XBLOCK)) < _MAX_XBLOCK:
                blocking = replace(blocking, blocks={**blocking.blocks, "XBLOCK": 2 * xblock})
            elif blocking.num_warps > 1:
                blocking = replace(blocking, num_warps=blocking.num_warps // 2)
            else:
                break
        return blocking

    def relieved(self, blocking: Blocking, spills: float) -> Blocking | None:
        """Return the config to try after one that spills so much, or cannot be loaded (infinite).

        A kernel that spills heavily takes many seconds to build, so hopeless steps are skipped.
        """
        excess = 1 + spills / _VGPRS if spills < math.inf else 1
        found = None
        for _ in range(max(round(math.log2(excess)), 1)):
            found = self._lighter(found or blocking) or found
        return found

    def _lighter(self, blocking: Blocking) -> Blocking | None:
        """Return a config that leaves each thread less to hold, or more registers to hold it in.

        A smaller block comes before more waves, which would have to share a SIMD's registers.
        """
        if blocking.waves_per_eu > 1:  # an occupancy floor is a cap on registers
            return replace(blocking, waves_per_eu=0)
        if blocking.loop_stages > 1:
            return replace(blocking, loop_stages=1)
        halved = [
            replace(blocking, blocks={**blocking.blocks, name: size // 2})
            for name, size in sorted(blocking.blocks.items(), key=lambda block: -block[1])
            if size > self.floors.get(name, 1)
        ]
        if math.prod(blocking.blocks.values()) * self.whole > self.threads(blocking):
            options = [*halved, replace(blocking, num_warps=2 * blocking.num_warps)]
        elif blocking.num_warps > _ROOMY_WAVES:
            options = [replace(each, num_warps=blocking.num_warps // 2) for each in halved]
        else:
            options = []
        return next(filter(self.allow, options), None)
