"""Loads, stores and atomics on global memory and scratch, by the vector and the scalar unit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..errors import OutOfBounds
from ..memory import POISON, Array
from ..waves import M0, Waves
from . import addressing
from .addressing import Access, Locator
from .atomics import ATOMICS, Atomic
from .formats import I64, U32
from .instruction import Decoder, Instruction, Operand, Step
from .operands import reader, writer
from .transfers import LOADS, STORES, Transfer

# Hints to the caches, which we do not have.
_CACHE_POLICIES = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope")


@dataclass(frozen=True)
class Space:
    """A family of vector memory instructions."""

    addressing: Callable[[Instruction, list[Operand], int], Locator]
    address_operands: int
    data_position: int  # where the data of a store comes among them

    def locator(self, instruction: Instruction, operands: list[Operand]) -> Locator:
        for policy in _CACHE_POLICIES:
            instruction.take_flag(policy)
        return self.addressing(instruction, operands, instruction.take_int("offset"))

    def split(self, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
        """The data of a store, and its address."""
        position = self.data_position
        return operands[position], operands[:position] + operands[position + 1 :]


_BUFFER = Space(addressing.buffer, 3, 0)
_GLOBAL = Space(addressing.global_, 2, 1)
_SPACES = {
    "buffer": _BUFFER,
    "global": _GLOBAL,
    "flat": Space(addressing.flat, 1, 1),
    "scratch": Space(addressing.scratch, 2, 1),
}


def _read(access: Access, size: int) -> Array:
    memory, addresses, mask, room = access
    if room is None:
        return memory.load(addresses, size, mask)
    # Hardware checks the range of a buffer for each word on its own.
    words = [memory.load(addresses + at, 4, room >= at + 4) for at in range(0, size, 4)]
    return np.concatenate(words, axis=-1)


def _write(access: Access, data: Array) -> None:
    memory, addresses, mask, room = access
    if room is None:
        memory.store(addresses, data, mask)
        return
    for at in range(0, data.shape[-1], 4):
        memory.store(addresses + at, data[..., at : at + 4].copy(), room >= at + 4)


def _load(space: Space, transfer: Transfer, instruction: Instruction) -> Step:
    if instruction.take_flag("lds"):
        return _load_to_lds(space, transfer, instruction)
    result, *address = instruction.expect(1 + space.address_operands)
    locate, write, size = (
        space.locator(instruction, address),
        transfer.unpacker(result),
        transfer.size,
    )
    return lambda waves: write(waves, _read(locate(waves, size), size))


def _load_to_lds(space: Space, transfer: Transfer, instruction: Instruction) -> Step:
    """Bypasses the registers. The lanes' data lands side by side, from the LDS address in M0."""
    offset = int(instruction.modifiers.get("offset", "0"), 0) % 2**32  # it counts on both sides
    locate = space.locator(instruction, instruction.expect(space.address_operands))
    size = transfer.size
    stride = 16 if size > 4 else 4

    def step(waves: Waves) -> None:
        data = _read(locate(waves, size), size)
        if size < 4:
            data = data.view(f"{'i' if transfer.signed else 'u'}{size}").astype(np.uint32)
        addresses = waves.sgpr[M0] + offset + stride * waves.lane_ids
        waves.lds.store(addresses, data.view(np.uint8), waves.mask)

    return step


def _store(space: Space, transfer: Transfer, instruction: Instruction) -> Step:
    source, address = space.split(instruction.expect(1 + space.address_operands))
    locate, read = space.locator(instruction, address), transfer.packer(source)
    return lambda waves: _write(locate(waves, transfer.size), read(waves))


def _atomic(space: Space, atomic: Atomic, instruction: Instruction) -> Step:
    modifiers, format_ = instruction.modifiers, atomic.format
    returns = "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", "")
    # A buffer atomic returns the old value in its data registers. The others name a destination.
    has_destination = returns and space is not _BUFFER
    operands = instruction.expect(has_destination + 1 + space.address_operands)
    source, address = space.split(operands[has_destination:])
    locate, words = space.locator(instruction, address), format_.bits // 32
    reads = [
        reader(replace(source.word(n * words), count=words), format_)
        for n in range(1 + atomic.compares)
    ]
    write = writer(operands[0], format_) if returns else None

    def step(waves: Waves) -> None:
        memory, addresses, mask, _ = locate(waves, 4 * words)
        found = atomic.apply(memory, addresses, mask, *(read(waves) for read in reads))
        if write:
            write(waves, found)

    return step


def _scalar_load(transfer: Transfer, instruction: Instruction) -> Step:
    result, base, offset = instruction.expect(3)
    for policy in _CACHE_POLICIES:
        instruction.take_flag(policy)
    start, extra = reader(base, I64), instruction.take_int("offset")
    displacement = reader(offset, I64 if offset.value < 0 else U32)
    size, write = transfer.size, transfer.unpacker(result)
    alignment = -min(size, 4)  # the low bits of the address are ignored

    def step(waves: Waves) -> None:
        addresses = start(waves) + displacement(waves) + extra & alignment
        try:
            data = waves.memory.load(addresses, size, waves.active)
        except OutOfBounds:
            widened = _load_widened(waves, addresses, size)
            if widened is None:
                raise
            data = widened
        write(waves, data)

    return step


def _load_widened(waves: Waves, addresses: Array, size: int) -> Array | None:
    """A scalar load that runs over the end of its buffer, if the compiler may have made it do so.

    It rounds a load up to a word, or three words up to four, where alignment shows that this cannot
    fault. The bytes that it added are read as poison.
    """
    left = waves.memory.bytes_left(addresses)
    needed = {4: 1, 16: 12}.get(size, size)
    if waves.of_active((left < size) & ((left < needed) | (addresses % size != 0))).any():
        return None
    data = np.full((waves.count, 1, max(size // 4, 1)), POISON, np.uint32).view(np.uint8)[
        ..., :size
    ]
    for at in range(size):
        present = left > at if waves.active is None else (left > at) & waves.active
        data[present, at] = waves.memory.load(addresses + at, 1, present)[present, 0]
    return data


def _decoders() -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {}
    for suffix, transfer in LOADS.items():
        decoders[f"s_load_{suffix}"] = partial(_scalar_load, transfer)
        decoders[f"global_load_lds_{suffix}"] = partial(_load_to_lds, _GLOBAL, transfer)
    for prefix, space in _SPACES.items():
        for suffix, transfer in LOADS.items():
            decoders[f"{prefix}_load_{suffix}"] = partial(_load, space, transfer)
        for suffix, transfer in STORES.items():
            decoders[f"{prefix}_store_{suffix}"] = partial(_store, space, transfer)
        for suffix, atomic in ATOMICS.items():
            decoders[f"{prefix}_atomic_{suffix}"] = partial(_atomic, space, atomic)
    return decoders


DECODERS = _decoders()
