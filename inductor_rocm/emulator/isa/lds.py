"""Loads, stores and atomics on the local data share."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..waves import Waves
from .atomics import ATOMICS, Atomic
from .formats import U32
from .instruction import Decoder, Instruction, Operand, Step
from .operands import Reader, reader, writer
from .transfers import LOADS, STORES, Transfer


def _address(operand: Operand, offset: int) -> Reader:
    read = reader(operand, U32)
    return (lambda waves: read(waves) + offset) if offset else read


def _two_addresses(instruction: Instruction, operand: Operand, stride: int) -> list[Reader]:
    return [_address(operand, stride * instruction.take_int(f"offset{n}")) for n in (0, 1)]


def _load(transfer: Transfer, instruction: Instruction) -> Step:
    result, base = instruction.expect(2)
    address, write = _address(base, instruction.take_int("offset")), transfer.unpacker(result)
    return lambda waves: write(waves, waves.lds.load(address(waves), transfer.size, waves.mask))


def _store(transfer: Transfer, instruction: Instruction) -> Step:
    base, source = instruction.expect(2)
    address, read = _address(base, instruction.take_int("offset")), transfer.packer(source)
    return lambda waves: waves.lds.store(address(waves), read(waves), waves.mask)


def _load_two(size: int, stride: int, instruction: Instruction) -> Step:
    result, base = instruction.expect(2)
    addresses, words = _two_addresses(instruction, base, stride), size // 4
    write_first, write_second = (
        Transfer(size).unpacker(Operand(result.kind, result.index + n * words, words))
        for n in (0, 1)
    )

    def step(waves: Waves) -> None:
        first, second = (waves.lds.load(address(waves), size, waves.mask) for address in addresses)
        write_first(waves, first)
        write_second(waves, second)

    return step


def _store_two(size: int, stride: int, instruction: Instruction) -> Step:
    base, *sources = instruction.expect(3)
    addresses = _two_addresses(instruction, base, stride)
    reads = [Transfer(size).packer(source) for source in sources]

    def step(waves: Waves) -> None:
        for address, read in zip(addresses, reads, strict=True):
            waves.lds.store(address(waves), read(waves), waves.mask)

    return step


def _load_transposed(element_size: int, instruction: Instruction) -> Step:
    """Each 16 lanes load a matrix of 16 columns, 8 bytes apiece. Each lane then gets one column."""
    result, base = instruction.expect(2)
    address, write = _address(base, instruction.take_int("offset")), Transfer(8).unpacker(result)

    def step(waves: Waves) -> None:
        data = waves.lds.load(address(waves), 8, waves.mask)
        matrices = data.view(f"u{element_size}").reshape(-1, 8 // element_size, 16)
        columns = np.ascontiguousarray(matrices.swapaxes(1, 2))
        write(waves, columns.view(np.uint8).reshape(data.shape))

    return step


def _atomic(atomic: Atomic, returns: bool, data_order: int, instruction: Instruction) -> Step:
    operands = instruction.expect(2 + returns + atomic.compares)
    base, *sources = operands[returns:]
    address = _address(base, instruction.take_int("offset"))
    reads = [reader(source, atomic.format) for source in sources[::data_order]]
    write = writer(operands[0], atomic.format) if returns else None

    def step(waves: Waves) -> None:
        found = atomic.apply(
            waves.lds, address(waves), waves.mask, *(read(waves) for read in reads)
        )
        if write:
            write(waves, found)

    return step


# LDS has its own names for exchanges. The older `cmpst` takes the value to compare with first.
_EXCHANGES = {"swap": {"wrxchg": 1, "storexchg": 1}, "cmpswap": {"cmpst": -1, "cmpstore": 1}}


def _decoders() -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {
        "ds_read_b64_tr_b16": partial(_load_transposed, 2),
        "ds_read_b64_tr_b8": partial(_load_transposed, 1),
    }
    for old, new, single, transfers, double in (
        ("read", "load", _load, LOADS, _load_two),
        ("write", "store", _store, STORES, _store_two),
    ):
        for suffix, transfer in transfers.items():
            names = f"ds_{old}_{suffix}", f"ds_{new}_{suffix}"
            decoders |= dict.fromkeys(names, partial(single, transfer))
        for size in 4, 8:
            b = f"b{8 * size}"
            names = f"ds_{old}2_{b}", f"ds_{new}_2addr_{b}"
            decoders |= dict.fromkeys(names, partial(double, size, size))
            names = f"ds_{old}2st64_{b}", f"ds_{new}_2addr_stride64_{b}"
            decoders |= dict.fromkeys(names, partial(double, size, 64 * size))
    for suffix, atomic in ATOMICS.items():
        operation, _, type_ = suffix.rpartition("_")
        for name, order in _EXCHANGES.get(operation, {operation: 1}).items():
            decoders[f"ds_{name}_{type_}"] = partial(_atomic, atomic, False, order)
            decoders[f"ds_{name}_rtn_{type_}"] = partial(_atomic, atomic, True, order)
    return decoders


DECODERS = _decoders()
