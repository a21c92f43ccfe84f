"""How each family of memory instructions forms its addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import UnsupportedInstruction
from ..memory import ADD_THREAD_ID, Array, Memory
from ..waves import Waves
from .formats import I64, U32
from .instruction import Instruction, Kind, Operand
from .operands import reader, words_reader


class Access(NamedTuple):
    """Where the lanes go, and which of them do."""

    memory: Memory
    addresses: Array
    mask: Array | None
    # If the end of a buffer descriptor cuts through some lane's data: the bytes that each may use.
    room: Array | None = None


# Given the size of each lane's access.
Locator = Callable[[Waves, int], Access]


def global_(instruction: Instruction, operands: list[Operand], offset: int) -> Locator:
    """A 64-bit address in each lane, or a scalar base and a 32-bit offset in each lane."""
    vector, scalar = operands
    base = reader(scalar, I64)
    lanes = reader(vector, I64 if scalar.kind is Kind.NOTHING else U32)
    return lambda waves, size: Access(
        waves.memory, lanes(waves) + (base(waves) + offset), waves.mask
    )


def flat(instruction: Instruction, operands: list[Operand], offset: int) -> Locator:
    (vector,) = operands
    address = reader(vector, I64)
    return lambda waves, size: Access(waves.flat, address(waves) + offset, waves.mask)


def scratch(instruction: Instruction, operands: list[Operand], offset: int) -> Locator:
    vector, scalar = (reader(operand, U32) for operand in operands)

    def locate(waves: Waves, size: int) -> Access:
        addresses = vector(waves) + (scalar(waves) + offset % 2**32)
        return Access(waves.scratch, waves.spread(addresses), waves.mask)

    return locate


def buffer(instruction: Instruction, operands: list[Operand], offset: int) -> Locator:
    """An offset into the range that a descriptor gives.

    Lanes beyond that range load zero and store nothing, which is how Triton masks them. The range
    says nothing of the allocation, and that is checked as for any other access.
    """
    vector, resource, scalar = operands
    if instruction.take_flag("offen") != (vector.kind is Kind.VECTOR):
        raise UnsupportedInstruction("a buffer address must be `off` or have `offen`")
    lane_offset, wave_offset = reader(vector, U32), reader(scalar, U32)
    descriptor = words_reader(resource)

    def locate(waves: Waves, size: int) -> Access:
        low, high, records, flags = descriptor(waves)
        offsets = waves.spread(lane_offset(waves) + offset if offset else lane_offset(waves))
        if waves.of_active(flags).flat[0] & ADD_THREAD_ID:
            # Scratch before CDNA3 and RDNA3. Scalar offsets count the bytes of a whole wave.
            start = (low + wave_offset(waves)) // waves.lanes
            return Access(waves.scratch, offsets + start, waves.mask)
        if waves.of_active(high >> 16).any():
            raise UnsupportedInstruction("buffer descriptors with a stride are not emulated")
        addresses = offsets + ((high.astype(np.int64) << 32 | low) + wave_offset(waves))
        if int(offsets.max()) + size <= int(records.min()):
            return Access(waves.memory, addresses, waves.mask)
        room = records - np.minimum(offsets, records)
        if waves.mask is not None:
            room *= waves.mask
        fits = room >= size
        cut = size > 4 and (~fits & (room >= 4)).any()
        return Access(waves.memory, addresses, fits, room if cut else None)

    return locate
