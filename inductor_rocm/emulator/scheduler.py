"""Runs a batch of waves to completion.

The waves at the lowest program counter go first. Those that branched ahead wait for them, so waves
come together again after an `if` or a loop, and most instructions run for the whole batch at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .abi import Dispatch
from .errors import EmulationError
from .isa import ENDED
from .memory import Array, Contended
from .program import Block

# After this many instructions the waves that have been kept waiting get a turn, since the ones in
# front may be spinning on a flag that they have yet to set.
_TIME_SLICE = 2000


class Scheduler:
    """Decides which waves of a batch execute next, and holds them at barriers."""

    def __init__(
        self,
        dispatch: Dispatch,
        workgroups: range,
        check_barriers: bool,
        executed: Counter[Block],
        on_time_slice: Callable[[], None],
    ) -> None:
        """`executed` counts the waves that pass through each block."""
        self._dispatch = dispatch
        self._workgroups = workgroups
        self._executed = executed
        self._on_time_slice = on_time_slice
        self._waves = dispatch.start(workgroups, check_barriers)
        count = self._waves.count
        self._pcs = np.full(count, dispatch.program.entry)
        self._at_barrier = np.zeros(count, bool)
        self._had_turn = np.zeros(count, bool)
        self._slice_left = _TIME_SLICE
        # Sets of waves that go before the others, the most urgent first.
        self._in_hostcall: list[Array] = []
        self._starved: list[Array] = []

    def run(self) -> None:
        while (ready := (self._pcs != ENDED) & ~self._at_barrier).any():
            if self._slice_left <= 0:
                self._next_time_slice(ready)
            for favoured in self._in_hostcall + self._starved:
                if (ready & favoured).any():
                    ready &= favoured
                    break
            pc = int(self._pcs[ready].min())
            chosen = ready & (self._pcs == pc)
            self._had_turn |= chosen
            self._advance(chosen, pc, int(self._pcs.min(where=ready & ~chosen, initial=ENDED)))
            if self._at_barrier.any():
                self._release_barriers()

    def _advance(self, chosen: Array, pc: int, rendezvous: int) -> None:
        """Runs `chosen` until they part, must wait, or catch up with others at `rendezvous`."""
        program, waves = self._dispatch.program, self._waves
        waves.select(chosen)
        count = int(np.count_nonzero(chosen))
        # If no wave of their workgroups is elsewhere, they pass every barrier at once.
        complete = not (chosen & ~self._whole_workgroups(chosen)).any()
        while pc < rendezvous and self._slice_left > 0:
            block = program.block_at(pc)
            self._slice_left -= block.end - pc
            try:
                for pc, step in block.steps:  # noqa: B007 - the handlers below need `pc`
                    step(waves)
                pc = block.end - 1
                target = block.jump(waves) if block.jump else block.end
            except Contended:
                self._serialize(chosen)
                break
            except EmulationError as error:
                self._locate(error, pc, chosen)
                raise
            self._executed[block] += count
            if not isinstance(target, int):
                np.copyto(self._pcs, target, where=chosen)
                return
            pc = target
            if block.barrier:
                if not complete:
                    self._at_barrier |= chosen
                    break
                waves.lds.barrier(chosen)
        self._pcs[chosen] = pc

    def _whole_workgroups(self, waves: Array) -> Array:
        """The waves of those workgroups that have no running wave outside `waves`."""
        size = self._dispatch.waves_per_group
        return (waves | (self._pcs == ENDED)).reshape(-1, size).all(axis=1).repeat(size)

    def _release_barriers(self) -> None:
        released = self._at_barrier & self._whole_workgroups(self._at_barrier)
        self._at_barrier &= ~released
        self._waves.lds.barrier(released)

    def _next_time_slice(self, ready: Array) -> None:
        self._slice_left = _TIME_SLICE
        if not (ready & ~self._had_turn).any():
            self._had_turn[:] = False
        self._starved = [~self._had_turn]
        self._on_time_slice()

    def _serialize(self, chosen: Array) -> None:
        """Lets one wave make its hostcall alone, then the rest of its workgroup.

        A failed assertion thereby reaches its trap without thousands of other waves printing first.
        """
        first, size = int(chosen.argmax()), self._dispatch.waves_per_group
        numbers = np.arange(len(chosen))
        self._in_hostcall = [numbers == first, numbers // size == first // size]

    def _locate(self, error: EmulationError, pc: int, chosen: Array) -> None:
        row, lane = error.culprit or (int(chosen.argmax()), None)
        group, wave = divmod(row, self._dispatch.waves_per_group)
        ids = self._dispatch.workgroup_ids(np.array(self._workgroups[group]))
        error.location = replace(
            self._dispatch.program.location(pc),
            workgroup=tuple(map(int, ids)),
            wave=wave,
            lane=lane,
        )
