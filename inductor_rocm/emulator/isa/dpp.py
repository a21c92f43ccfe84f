"""Data-parallel primitives: modifiers that take an instruction's first source from another lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..memory import Array
from ..waves import Waves
from .instruction import Instruction, Step
from .operands import Reader, Writer

_NO_LANE = -1


def _in_row(lane: Array, position: Array | int) -> Array:
    """The lane at `position` in the same row of 16, if there is one."""
    return np.where((position >= 0) & (position < 16), (lane & ~15) + position, _NO_LANE)


def _row_broadcast(lane: Array, last: int) -> Array:
    """Lane 15 of each row feeds the next row, or lane 31 feeds the upper half of the wave."""
    return (lane & ~15) - 1 if last == 15 else np.where(lane >= 32, 31, _NO_LANE)


# For each control, the lane that each lane reads, given the control's argument.
_CONTROLS: dict[str, Callable[[Array, int], Array]] = {
    "row_shl": lambda lane, n: _in_row(lane, lane % 16 + n),
    "row_shr": lambda lane, n: _in_row(lane, lane % 16 - n),
    "row_ror": lambda lane, n: _in_row(lane, (lane - n) % 16),
    "row_share": _in_row,
    "row_newbcast": _in_row,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_bcast": _row_broadcast,
    "wave_shl": lambda lane, n: np.where(lane + n < lane.size, lane + n, _NO_LANE),
    "wave_shr": lambda lane, n: lane - n,
    "wave_rol": lambda lane, n: (lane + n) % lane.size,
    "wave_ror": lambda lane, n: (lane - n) % lane.size,
}
# Controls that list the source of each lane in a group of this size.
_LISTS = {"quad_perm": 4, "dpp8": 8}


@dataclass(frozen=True)
class Permutation:
    """Where each lane reads, and what it does if there is nothing there."""

    source: Array  # negative where there is no such lane
    enabled: Array  # the lanes that `row_mask` and `bank_mask` let write
    zero_fill: bool  # a lane without a source reads zero, rather than leaving its result unwritten
    fetch_inactive: bool  # lanes that EXEC disables count as sources


def take_permutation(instruction: Instruction) -> Permutation | None:
    """Takes the DPP modifiers, if there are any."""
    control = next((name for name in instruction.modifiers if name in _CONTROLS | _LISTS), None)
    if control is None:
        return None
    lane = np.arange(instruction.context.wave_size)
    if size := _LISTS.get(control):
        source = (lane & -size) + np.array(instruction.take_list(control, size))[lane % size]
    else:
        source = _CONTROLS[control](lane, int(instruction.modifiers.pop(control) or "0", 0))
    rows = instruction.take_int("row_mask", 15) >> lane // 16
    banks = instruction.take_int("bank_mask", 15) >> lane // 4 % 4
    return Permutation(
        source,
        enabled=(rows & banks & 1).astype(bool),
        # For historical reasons `bound_ctrl:0` and `bound_ctrl:1` both set the bit.
        zero_fill=instruction.take_flag("bound_ctrl") or control == "dpp8",
        fetch_inactive=bool(instruction.take_int("fi")),
    )


def step(
    permutation: Permutation, function: Callable[..., Any], reads: list[Reader], write: Writer
) -> Step:
    """Executes an operation whose first source is permuted."""
    exists, source = permutation.source >= 0, np.maximum(permutation.source, 0)
    first, *others = reads

    def run(waves: Waves) -> None:
        mask = waves.mask
        values, valid = waves.spread(first(waves)).take(source, axis=1), exists
        if mask is not None and not permutation.fetch_inactive:
            valid = valid & mask.take(source, axis=1)
        enabled = permutation.enabled
        if not permutation.zero_fill:
            enabled = enabled & valid
        elif not valid.all():
            np.copyto(values, 0, where=~valid)
        result = function(values, *[read(waves) for read in others])
        if enabled.all():
            write(waves, result)
        else:
            waves.mask = waves.spread(enabled) if mask is None else enabled & mask
            write(waves, result)
            waves.exec_changed()

    return run
