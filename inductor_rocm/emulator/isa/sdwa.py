"""Sub-dword addressing: operands that are one byte or one half of a register."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..memory import Array
from ..waves import Waves
from .formats import FORMATS, U32, Format
from .instruction import Instruction, Operand
from .operands import Reader, Writer, interpret, reader, writer

# The first bit and the width of each field.
_FIELDS = {
    **{f"BYTE_{n}": (8 * n, 8) for n in range(4)},
    **{f"WORD_{n}": (16 * n, 16) for n in range(2)},
    "DWORD": (0, 32),
}
# Whether the rest of the destination is filled with the field's sign, and whether it is kept.
_UNUSED_BITS = {
    "UNUSED_PAD": (False, False),
    "UNUSED_SEXT": (True, False),
    "UNUSED_PRESERVE": (False, True),
}


def _extend(words: Array, start: int, width: int, signed: bool) -> Array:
    at_top = (words << 32 - start - width).view(np.int32 if signed else np.uint32)
    return (at_top >> 32 - width).view(np.uint32)


def field_reader(
    instruction: Instruction, position: int, source: Operand, format_: Format
) -> Reader:
    start, width = _FIELDS[instruction.take_choice(f"src{position}_sel", _FIELDS, "DWORD")]
    whole = FORMATS["f16x2"] if format_.literal == "f16" else U32
    read = reader(replace(source, negate=False, absolute=False), whole)

    def read_field(waves: Waves) -> Array:
        field = _extend(read(waves), start, width, source.sign_extend)
        return interpret(field.astype(format_.storage, copy=False), source, format_)

    return read_field


def field_writer(instruction: Instruction, result: Operand, format_: Format) -> Writer:
    start, width = _FIELDS[instruction.take_choice("dst_sel", _FIELDS, "DWORD")]
    unused = instruction.take_choice("dst_unused", _UNUSED_BITS, "UNUSED_PRESERVE")
    signed, preserve = _UNUSED_BITS[unused]
    others = ~(((1 << width) - 1) << start) & 0xFFFFFFFF
    read, write = reader(result, U32), writer(result, U32)

    def write_field(waves: Waves, values: Array) -> None:
        field = _extend(format_.encode(values).astype(np.uint32), 0, width, signed) << start
        write(waves, field | read(waves) & others if preserve else field)

    return write_field
