"""Global memory, LDS and scratch, with every access checked against its allocation.

An access is made by all lanes of all waves at once. `addresses` has a row per wave and a column
per lane, and `mask` says which of them take part (`None` means all).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidLaunch, OutOfBounds

Array = NDArray[Any]

# What was never written: a NaN as fp64, fp32, fp16 and bf16, and far away as an address or offset.
# It is just inside the range of Triton's buffer descriptors, so it cannot pass for a masked lane.
POISON = 0x7FF57FF5

# In word 3 of a buffer descriptor. It gives each lane its own memory, and only scratch has it.
ADD_THREAD_ID = 1 << 23

# The 47-bit address space is cut into slots of 256 GiB with one buffer each, so that the top bits
# of a stray address still name the buffer that it strayed from.
_SLOT_BITS = 38
_SLOTS = 1 << (47 - _SLOT_BITS)
# A buffer starts 64 GiB into its slot and 256 bytes short of a carry into the high address word.
_START = (64 << 30) - 256


class Slot(IntEnum):
    """The slots that the runtime uses. Slot 0 stays empty, to catch null pointers."""

    CODE = 1
    CONSTANTS = 2
    KERNARG = 3
    DISPATCH_PACKET = 4
    HOSTCALL = 5
    LDS = 6
    SCRATCH = 7
    FIRST_ARGUMENT = 8


def base_address(slot: int) -> int:
    """Where the buffer in `slot` starts."""
    return (slot << _SLOT_BITS) + _START


def aperture(slot: Slot) -> int:
    """Where LDS or scratch appears among flat addresses. Hardware aligns these to 4 GiB."""
    return slot << _SLOT_BITS


@dataclass(eq=False)
class Buffer:
    """Memory that the caller owns and a kernel changes in place. Errors call it by `name`."""

    name: str
    data: NDArray[np.uint8]

    def __post_init__(self) -> None:
        if self.data.dtype != np.uint8 or self.data.ndim != 1 or not self.data.flags.c_contiguous:
            raise InvalidLaunch(
                f"buffer {self.name!r} must be a flat, contiguous array of uint8: "
                "pass `array.reshape(-1).view(np.uint8)`"
            )


@dataclass(frozen=True)
class Pointer:
    """A kernel argument that points `offset` bytes into a buffer."""

    buffer: Buffer
    offset: int = 0


class Contended(Exception):
    """Several waves reached the hostcall buffer together. The scheduler retries them singly."""


class Span(NamedTuple):
    """The part of an access that falls into one allocation."""

    cells: Array  # cells[i] is the value that starts at byte i
    offsets: Array  # one for each lane that takes part
    lanes: Array | None  # which lanes those are


def first_lane(lanes: Array) -> tuple[int, int]:
    """The wave and lane of the first true element."""
    wave, lane = np.argwhere(lanes)[0]
    return int(wave), int(lane)


def _cells(data: Array, size: int) -> Array:
    """Overlapping `size`-byte views of `data`, so that one gather serves any alignment."""
    return np.ndarray((data.size - size + 1,), f"V{size}", data, strides=(1,))


def _both(lanes: Array, mask: Array | None) -> Array:
    return lanes if mask is None else lanes & mask


class Memory(ABC):
    """An address space."""

    @abstractmethod
    def resolve(self, addresses: Array, size: int, mask: Array | None) -> Iterator[Span]:
        """Finds the bytes behind an access, or raises `OutOfBounds`."""

    def load(self, addresses: Array, size: int, mask: Array | None) -> Array:
        """Returns bytes of shape (waves, lanes, size), which are zero in masked lanes."""
        values = None
        for cells, offsets, lanes in self.resolve(addresses, size, mask):
            if lanes is None:
                values = cells[offsets]
            else:
                values = np.zeros(addresses.shape, cells.dtype) if values is None else values
                values[lanes] = cells[offsets]
        if values is None:
            return np.zeros((*addresses.shape, size), np.uint8)
        return values.view(np.uint8).reshape(*addresses.shape, size)

    def store(self, addresses: Array, data: Array, mask: Array | None) -> None:
        """Stores contiguous bytes of shape (waves, lanes, size)."""
        size = data.shape[-1]
        values = data.view(f"V{size}")[..., 0]
        for cells, offsets, lanes in self.resolve(addresses, size, mask):
            if not cells.flags.writeable:
                raise OutOfBounds("store to read-only memory")
            cells[offsets] = values.reshape(-1) if lanes is None else values[lanes]


class GlobalMemory(Memory):
    """The buffers of one launch. They are only ever indexed, so they may be huge and sparse."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._argument_slots: dict[Buffer, int] = {}

    def place(self, slot: int, buffer: Buffer) -> int:
        """Maps `buffer` and returns its address."""
        self._buffers[slot] = buffer
        return base_address(slot)

    def address_of(self, pointer: Pointer) -> int:
        """The address of an argument, whose buffer is mapped the first time it is seen."""
        slots = self._argument_slots
        slot = slots.setdefault(pointer.buffer, Slot.FIRST_ARGUMENT + len(slots))
        if slot >= _SLOTS:
            raise InvalidLaunch(f"a launch can use at most {_SLOTS - Slot.FIRST_ARGUMENT} buffers")
        return self.place(slot, pointer.buffer) + pointer.offset

    def bytes_left(self, addresses: Array) -> Array:
        """How far each address is from the end of its buffer."""
        left = np.zeros_like(addresses)
        for slot, buffer in self._buffers.items():
            end = base_address(slot) + buffer.data.size
            np.subtract(end, addresses, out=left, where=addresses >> _SLOT_BITS == slot)
        return left

    def resolve(self, addresses: Array, size: int, mask: Array | None) -> Iterator[Span]:
        used = addresses.reshape(-1) if mask is None else addresses[mask]
        if not used.size:
            return
        low, high = int(used.min()), int(used.max())
        slot = low >> _SLOT_BITS
        if slot != high >> _SLOT_BITS:
            slots = addresses >> _SLOT_BITS
            for each in np.unique(used >> _SLOT_BITS):
                yield from self.resolve(addresses, size, _both(slots == each, mask))
            return
        buffer, base = self._buffers.get(slot), base_address(slot)
        if buffer is None:
            raise OutOfBounds(
                f"{size}-byte access to address {low % 2**64:#x}, which is in no buffer: "
                "the pointer is null, was never written or was computed wrongly",
                first_lane(_both(addresses == low, mask)),
            )
        last = base + buffer.data.size - size
        if low < base or high > last:
            culprit = first_lane(_both((addresses < base) | (addresses > last), mask))
            raise OutOfBounds(
                f"{size}-byte access at offset {int(addresses[culprit]) - base} of buffer "
                f"{buffer.name!r}, which has {buffer.data.size} bytes",
                culprit,
            )
        if slot == Slot.HOSTCALL:
            waves = len(addresses) if mask is None else np.count_nonzero(mask.any(axis=1))
            if waves > 1:
                raise Contended
        yield Span(_cells(buffer.data, size), used - base, mask)


class Segment(Memory):
    """Memory of which each workgroup (LDS) or each thread (scratch) has its own copy."""

    def __init__(self, name: str, size: int, owners: Array) -> None:
        """`owners` numbers the copy that each wave or lane sees, in ascending order."""
        self.name = name
        self.size = size
        self.copies = int(owners.flat[-1]) + 1
        words = -(-size // 16) * 4
        self.data = np.full(self.copies * words, POISON, np.uint32).view(np.uint8)
        self.starts = owners.astype(np.intp) * (words * 4)

    def resolve(self, addresses: Array, size: int, mask: Array | None) -> Iterator[Span]:
        """`addresses` are unsigned, so one comparison checks both ends."""
        used = addresses if mask is None else addresses[mask]
        if not used.size:
            return
        if int(used.max()) + size > self.size:
            culprit = first_lane(_both(addresses.astype(np.int64) + size > self.size, mask))
            raise OutOfBounds(
                f"{size}-byte access at offset {addresses[culprit]} of {self.name}, "
                f"which has {self.size} bytes",
                culprit,
            )
        offsets = addresses.astype(np.intp)
        offsets += self.starts
        chosen = offsets.reshape(-1) if mask is None else offsets[mask]
        yield Span(_cells(self.data, size), chosen, mask)

    def load(self, addresses: Array, size: int, mask: Array | None) -> Array:
        """Aligned loads by all lanes, which are most of a matmul, have a faster way."""
        if mask is not None or 16 % size or np.bitwise_or.reduce(addresses, axis=None) % size:
            return super().load(addresses, size, mask)
        (span,) = self.resolve(addresses, size, mask)
        rows = np.right_shift(span.offsets, size.bit_length() - 1, out=span.offsets)
        return self.data.reshape(-1, size).take(rows, axis=0).reshape(*addresses.shape, size)

    def barrier(self, waves: Array) -> None:
        """Notes that `waves`, which make up whole workgroups, have passed a barrier."""


class FlatMemory(Memory):
    """The generic address space, in which LDS and scratch appear beside global memory."""

    def __init__(self, memory: GlobalMemory, lds: Segment, scratch: Segment) -> None:
        self._memory = memory
        self._segments = {aperture(Slot.LDS): lds, aperture(Slot.SCRATCH): scratch}

    def resolve(self, addresses: Array, size: int, mask: Array | None) -> Iterator[Span]:
        rest = np.ones(addresses.shape, bool) if mask is None else mask.copy()
        for start, segment in self._segments.items():
            inside = rest & (addresses >> 32 == start >> 32)
            rest &= ~inside
            yield from segment.resolve(addresses.astype(np.uint32), size, inside)
        yield from self._memory.resolve(addresses, size, rest)
