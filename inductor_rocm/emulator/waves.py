"""The state of a batch of waves, which execute each instruction together."""

from __future__ import annotations

import numpy as np

from .hostcall import Hostcall
from .memory import POISON, Array, FlatMemory, GlobalMemory, Segment

# Special scalar registers follow the numbered ones. Pairs take two rows.
VCC = 106
TTMP = 108
M0 = 124
EXEC = 126
SCC = 128
FLAT_SCRATCH = 129
MODE = 131
SGPR_ROWS = 132


class Waves:
    """Registers and memories of whole workgroups, with one row of each array for each wave.

    A vector register has the shape (waves, lanes) and a scalar register (waves, 1), so that the
    two broadcast against each other and one table of operations serves both.

    When waves take different branches, only some are at the current instruction. It is still
    computed for all, and `active` and `mask` limit what is written. They are `None` in the common
    case that everything is.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        vector_registers: int,
        memory: GlobalMemory,
        lds: Segment,
        scratch: Segment,
        hostcall: Hostcall,
    ) -> None:
        self.shape = shape
        self.count, self.lanes = shape
        self.vgpr: Array = np.full((vector_registers, *shape), POISON, np.uint32)
        self.sgpr: Array = np.full((SGPR_ROWS, self.count, 1), POISON, np.uint32)
        self.sgpr[[SCC, MODE, EXEC + 1]] = 0
        self.lane_ids = np.arange(self.lanes, dtype=np.uint32)[None]
        self.memory = memory
        self.lds = lds
        self.scratch = scratch
        self.flat = FlatMemory(memory, lds, scratch)
        self.hostcall = hostcall
        self.active: Array | None = None  # (waves, 1): the waves at this instruction
        self.mask: Array | None = None  # (waves, lanes): their lanes that EXEC enables

    def select(self, waves: Array) -> None:
        """Makes `waves` the ones that execute."""
        self.active = None if waves.all() else waves[:, None]
        self.exec_changed()

    def exec_changed(self) -> None:
        """Brings `mask` up to date."""
        mask = self.read_lane_mask(EXEC)
        if self.active is not None:
            mask &= self.active
        self.mask = None if mask.all() else mask

    def read_lane_mask(self, register: int) -> Array:
        """The scalar register, or pair of them in wave64, as a boolean for each lane."""
        if self.lanes == 32:
            words = self.sgpr[register]
        else:
            words = np.concatenate(self.sgpr[register : register + 2], axis=1)
        bits = np.unpackbits(words.view(np.uint8).reshape(-1), bitorder="little")
        return bits.view(bool).reshape(self.shape)

    def write_lane_mask(self, register: int, lanes: Array) -> None:
        """Stores a boolean for each lane as the bits of a scalar register, or of a pair."""
        words = np.packbits(self.spread(lanes), bitorder="little").view(np.uint32)
        self.write_scalars(register, words.reshape(self.count, -1, 1).swapaxes(0, 1))

    def write_scalars(self, first: int, words: Array) -> None:
        """Stores `words[i]` in scalar register `first + i` of the active waves."""
        end = first + len(words)
        where = True if self.active is None else self.active
        np.copyto(self.sgpr[first:end], words, casting="unsafe", where=where)
        if first <= EXEC + 1 and end > EXEC:
            self.exec_changed()

    def write_lanes(self, destination: Array, values: Array) -> None:
        """Stores `values` in the enabled lanes of a view of `vgpr`, converting them to its type."""
        if self.mask is None:
            destination[...] = values
        else:
            np.copyto(destination, values, casting="unsafe", where=self.mask)

    def spread(self, values: Array) -> Array:
        """`values` with an element for each lane, even if they came from a scalar or constant."""
        return values if values.shape == self.shape else np.full(self.shape, values, values.dtype)

    def of_active(self, scalars: Array) -> Array:
        """The elements of a scalar register that belong to active waves."""
        return scalars if self.active is None else scalars[self.active]
