"""Whether to compute a head in chunks of rows, and in how many."""

from __future__ import annotations

from typing import Any, NamedTuple

from inductor_rocm.compat import joint_graph
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.heuristics.targets import MIB

# Each chunk reads all the weights. If they learn, it also reads and writes their fp32 gradient,
# which adds about 10% to the time of 2,048 rows' matmuls.
ROWS = {False: 1024, True: 2048}
ROW_MULTIPLE = 16
LEAST_SAVING = 256 * MIB
_FEW_CHUNKS = 4
_MOST_CHUNKS = 16  # the graph has a copy of the kernels for each


class Chunks(NamedTuple):
    number: int
    rows: Any  # of each. The last may reach past the end.


def plan(rows: Any, row_bytes: int, sum_bytes: int, circumstances: Circumstances) -> Chunks | None:
    """`row_bytes` are saved for each row outside a chunk, and `sum_bytes` go to the gradient.

    Dynamic lengths get guards, so that a much longer or a short input compiles again.
    """
    usual, traced = ROWS[sum_bytes > 0], joint_graph.example(rows)
    least = max(2 * usual, usual + (LEAST_SAVING + sum_bytes) // row_bytes)
    may_guard = joint_graph.is_symbol(rows) and joint_graph.may_fix([rows], circumstances)
    if (rows if may_guard else traced) < least:
        return None
    number = min(-(-traced // usual), _MOST_CHUNKS)
    if sum_bytes and number > _FEW_CHUNKS:  # a small share of the rows, even if twice as long
        number = min(max(-(-traced // (2 * usual)), _FEW_CHUNKS), _MOST_CHUNKS)
    if may_guard and number < _MOST_CHUNKS:
        bool(rows <= 2 * number * usual)
    together = number * ROW_MULTIPLE
    return Chunks(number, (rows + together - 1) // together * ROW_MULTIPLE)
