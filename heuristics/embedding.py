"""How the lanes of a workgroup share out one table's bags."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.support.quantities import power_of_two

THREADS = 256
LOAD_BYTES = 16  # the widest load of one lane
_MAX_CHUNKS = 4
_ROWS_IN_FLIGHT = 4  # for each team


@dataclass(frozen=True, kw_only=True)
class BagConfig:
    """templates/hip/embedding_bag.h says what each of these means."""

    vector: int
    chunks: int
    lanes: int
    bags: int
    depth: int
    shared_depth: int
    long: int

    @property
    def tile(self) -> int:
        """The columns that a workgroup takes."""
        return self.lanes * self.vector * self.chunks

    @property
    def group_bags(self) -> int:
        """The bags that a workgroup takes."""
        return THREADS // self.lanes * self.bags or 1


def bag_config(chip: Chip, *, width: int, itemsize: int, vector: int, length: float) -> BagConfig:
    """`vector` elements can be loaded at once, and `length` is that of an average bag.

    Any config is right for any width and any bags. These only decide how fast it is.
    """
    vectors = max(-(-width // vector), 1)
    most_chunks = min(LOAD_BYTES // (vector * itemsize), _MAX_CHUNKS)
    lanes = min(power_of_two(-(-vectors // most_chunks)), chip.wave_size)
    # Joining the teams' parts takes about as long as a step, so each should have two steps' work.
    long = 2 * _ROWS_IN_FLIGHT * max(THREADS // lanes, 8)
    depth = min(power_of_two(round(length)), _ROWS_IN_FLIGHT)
    return BagConfig(
        vector=vector,
        chunks=min(-(-vectors // lanes), most_chunks),
        lanes=lanes,
        bags=0 if length > 2 * long else _ROWS_IN_FLIGHT // depth,
        depth=depth,
        shared_depth=_ROWS_IN_FLIGHT,
        long=long,
    )
