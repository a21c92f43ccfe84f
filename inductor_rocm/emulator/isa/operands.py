"""Closures that read and write operands, each as direct as the operand allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import UnsupportedInstruction
from ..memory import Array
from ..waves import Waves
from .formats import FORMATS, U32, U64, Format
from .instruction import Kind, Operand

# What a reader returns may be a view of a register, and is only good until the next write.
Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]


def reader(operand: Operand, format_: Format) -> Reader:
    """Reads values that broadcast to (waves, lanes)."""
    index, dtype = operand.index, format_.dtype
    if operand.kind in (Kind.CONSTANT, Kind.NOTHING):
        constant = interpret(_constant_bits(operand, format_), operand, format_)
        return lambda waves: constant
    plain = not (operand.negate or operand.absolute) and operand.half is None
    if plain and format_.bits == 32 and operand.kind is Kind.VECTOR:
        return lambda waves: waves.vgpr[index].view(dtype)
    if plain and format_.bits == 32 and operand.kind is Kind.SCALAR:
        return lambda waves: waves.sgpr[index].view(dtype)
    read = _bits_reader(operand, format_)
    return lambda waves: interpret(read(waves), operand, format_)


def interpret(raw: Array, operand: Operand, format_: Format) -> Array:
    """Decodes bits, after the operand's `|x|` and `-x`. Those act on the sign bit in any format."""
    if operand.absolute:
        raw = raw & ((1 << format_.bits - 1) - 1)
    if operand.negate:
        raw = raw ^ format_.storage.type(1 << format_.bits - 1)
    return format_.decode(raw)


def _constant_bits(operand: Operand, format_: Format) -> Array:
    value = operand.value
    if isinstance(value, float):
        value = int(FORMATS[format_.literal].encode(np.array([value]))[0])
    elif format_.bits == 64 and format_.is_float and 64 < value < 2**32:
        value <<= 32  # a literal has 32 bits, and they are the upper ones of a double
    if operand.half:
        value >>= 16
    return np.full((1, 1), value % 2**format_.bits, format_.storage)


def _bits_reader(operand: Operand, format_: Format) -> Reader:
    words, storage = words_reader(operand), format_.storage
    if format_.bits == 64:
        if operand.count != 2:
            raise UnsupportedInstruction("a 64-bit operand needs a pair of registers")
        return lambda waves: interleave(words(waves)).view(storage)[..., 0]
    if operand.half:
        return lambda waves: (words(waves)[0] >> 16).astype(storage, copy=False)
    if operand.half == 0 and format_.bits == 32:
        return lambda waves: words(waves)[0] & 0xFFFF
    return lambda waves: words(waves)[0].astype(storage, copy=False)


def words_reader(operand: Operand) -> Reader:
    """Reads a run of registers, as a view whose first axis is the register."""
    rows = slice(operand.index, operand.index + operand.count)
    if operand.kind is Kind.VECTOR:
        return lambda waves: waves.vgpr[rows]
    if operand.kind is Kind.SCALAR:
        return lambda waves: waves.sgpr[rows]
    raise UnsupportedInstruction(f"expected a register, not {operand.name or operand.value}")


def interleave(words: Array) -> Array:
    """Turns (registers, waves, lanes) into (waves, lanes, registers): the order of memory."""
    result = np.empty((*words.shape[1:], len(words)), words.dtype)
    for index, word in enumerate(words):
        result[..., index] = word  # much faster than copying a transpose with a short inner axis
    return result


def writer(operand: Operand, format_: Format, zero_high_half: bool = False) -> Writer:
    """Writes values to the enabled lanes, or for a scalar register to the active waves."""
    index = operand.index
    if operand.kind is Kind.NOTHING:
        return lambda waves, values: None
    if operand.kind is Kind.SCALAR:
        if format_.bits == 64:
            return lambda waves, values: waves.write_scalars(index, _words(format_.encode(values)))
        return lambda waves, values: waves.write_scalars(index, format_.encode(values)[None])
    if operand.kind is not Kind.VECTOR:
        raise UnsupportedInstruction(f"cannot write to {operand.name or operand.value}")

    def write_word(waves: Waves, values: Array) -> None:
        waves.write_lanes(waves.vgpr[index].view(format_.dtype), values)

    def write_pair(waves: Waves, values: Array) -> None:
        waves.write_lanes(waves.vgpr[index : index + 2], _words(format_.encode(values)))

    def write_extended(waves: Waves, values: Array) -> None:
        waves.write_lanes(waves.vgpr[index], format_.encode(values))

    def write_half(waves: Waves, values: Array) -> None:
        half = waves.vgpr[index].view(np.uint16)[:, operand.half or 0 :: 2]
        waves.write_lanes(half, format_.encode(values))

    if format_.bits == 16:
        return write_extended if zero_high_half and not operand.half else write_half
    return write_word if format_.bits == 32 else write_pair


def _words(pairs: Array) -> Array:
    """Splits 64-bit values along a new first axis."""
    return np.ascontiguousarray(pairs)[..., None].view(np.uint32).transpose(2, 0, 1)


def lane_mask_reader(operand: Operand, wave_size: int) -> Reader:
    """Reads a scalar operand as a boolean for each lane."""
    if operand.kind is Kind.SCALAR:
        return lambda waves: waves.read_lane_mask(operand.index)
    bits = reader(operand, U32 if wave_size == 32 else U64)
    return lambda waves: (bits(waves) >> waves.lane_ids & 1).astype(bool)


def lane_mask_writer(operand: Operand) -> Writer:
    """Writes a boolean for each lane to a scalar operand. Disabled lanes write zero."""
    if operand.kind is Kind.NOTHING:
        return lambda waves, lanes: None
    if operand.kind is not Kind.SCALAR:
        raise UnsupportedInstruction("a lane mask must go to a scalar register")

    def write(waves: Waves, lanes: Array) -> None:
        waves.write_lane_mask(operand.index, lanes if waves.mask is None else lanes & waves.mask)

    return write
