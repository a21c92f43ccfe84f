"""Finds missing barriers.

Waves run in lock-step here, which hides the races that hardware would lose now and then. So this
LDS remembers which waves have read and written each byte since the last barrier, and objects to any
access whose outcome depends on the order of the waves.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .errors import MissingBarrier
from .memory import Array, Segment


class RaceCheckedLds(Segment):
    """LDS that raises `MissingBarrier` at the first hazard between two waves."""

    def __init__(self, size: int, owners: Array) -> None:
        super().__init__("LDS", size, owners)
        self._waves_per_group = len(owners) // self.copies
        # For each byte, a bit for each wave of its workgroup.
        bits = np.min_scalar_type((1 << self._waves_per_group) - 1)
        self._readers = np.zeros(self.data.size, bits)
        self._writers = np.zeros(self.data.size, bits)

    def barrier(self, waves: Array) -> None:
        passed = waves.reshape(self.copies, -1).any(axis=1)
        for history in self._readers, self._writers:
            history.reshape(self.copies, self.data.size // self.copies)[passed] = 0

    def load(self, addresses: Array, size: int, mask: Array | None) -> Array:
        values = super().load(addresses, size, mask)
        for me, lanes, where in self._wave_by_wave(addresses, size, mask):
            # A wave may read a byte that it wrote too, as all who wrote it agreed on the value.
            writers = self._writers[where]
            hazards = (writers != 0) & (writers & me == 0)
            self._check(hazards, writers, "read of {} that wave {} wrote", addresses, lanes)
            self._readers[where] |= me
        return values

    def store(self, addresses: Array, data: Array, mask: Array | None) -> None:
        size = data.shape[-1]
        list(self.resolve(addresses, size, mask))  # checks the bounds
        for me, lanes, where in self._wave_by_wave(addresses, size, mask):
            # Waves that hold copies of a tensor all store the same values, which is harmless. Lanes
            # with one address may differ by a rounding, so only what the wave leaves there counts.
            before = self.data[where]
            self.data[where] = data[lanes]
            changes = self.data[where] != before
            for history, verb in (self._readers, "read"), (self._writers, "wrote"):
                others = history[where] & ~me
                access = "write to {} that wave {} " + verb
                self._check(changes & (others != 0), others, access, addresses, lanes)
            self._writers[where] |= me

    def _wave_by_wave(
        self, addresses: Array, size: int, mask: Array | None
    ) -> Iterator[tuple[Array, Array, Array]]:
        """For the nth wave of all workgroups: its bit, its lanes and the bytes that they touch."""
        offsets = addresses.astype(np.intp) + self.starts
        for wave in range(self._waves_per_group):
            rows = slice(wave, None, self._waves_per_group)
            lanes = np.zeros(addresses.shape, bool)
            lanes[rows] = True if mask is None else mask[rows]
            bit = np.array(1 << wave, self._readers.dtype)
            yield bit, lanes, offsets[lanes][:, None] + np.arange(size)

    @staticmethod
    def _check(hazards: Array, others: Array, access: str, addresses: Array, lanes: Array) -> None:
        if not hazards.any():
            return
        row, byte = np.argwhere(hazards)[0]
        wave, lane = np.argwhere(lanes)[row]
        what = f"LDS byte {addresses[wave, lane] + byte}"
        other = int(others[row, byte]).bit_length() - 1
        raise MissingBarrier(
            access.format(what, other) + ", with no barrier in between", (int(wave), int(lane))
        )
