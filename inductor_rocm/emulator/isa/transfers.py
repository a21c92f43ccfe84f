"""How the bytes of a load or store map to registers, in any address space."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..errors import UnsupportedInstruction
from ..memory import Array
from ..waves import Waves
from .formats import U16, U32
from .instruction import Kind, Operand
from .operands import Reader, Writer, interleave, words_reader, writer


@dataclass(frozen=True)
class Transfer:
    """The data of one lane's access."""

    size: int  # in bytes
    signed: bool = False
    half: int | None = None  # the half of the register that a `d16` form uses

    def unpacker(self, operand: Operand) -> Writer:
        """Writes loaded bytes, of shape (waves, lanes, size), to registers."""
        self._check(operand)
        if self.size >= 4:
            registers = words_reader(operand)

            def write_words(waves: Waves, data: Array) -> None:
                words = data.view(np.uint32).transpose(2, 0, 1)
                if operand.kind is Kind.SCALAR:
                    waves.write_scalars(operand.index, words)
                else:
                    waves.write_lanes(registers(waves), words)

            return write_words
        dtype = np.dtype(f"{'i' if self.signed else 'u'}{self.size}")
        half = operand.half or self.half
        write = writer(replace(operand, half=half), U32 if half is None else U16)
        return lambda waves, data: write(waves, data.view(dtype)[..., 0])

    def packer(self, operand: Operand) -> Reader:
        """Reads registers as the bytes to store."""
        self._check(operand)
        registers = words_reader(operand)
        if self.size >= 4:
            return lambda waves: interleave(registers(waves)).view(np.uint8)
        shift, dtype = 16 * (operand.half or self.half or 0), np.dtype(f"u{self.size}")
        return lambda waves: (registers(waves)[0] >> shift).astype(dtype)[..., None].view(np.uint8)

    def _check(self, operand: Operand) -> None:
        if operand.count != max(1, self.size // 4):
            raise UnsupportedInstruction(f"{operand.count} registers for {self.size} bytes of data")


def _table(rows: dict[str, Transfer]) -> dict[str, Transfer]:
    return {name: transfer for names, transfer in rows.items() for name in names.split()}


# The ends of opcodes, in the spellings of RDNA3 and later, of earlier chips, and of LDS.
WORDS = _table(
    {
        "b32 dword": Transfer(4),
        **{f"b{32 * n} dwordx{n}": Transfer(4 * n) for n in (2, 3, 4, 8, 16)},
    }
)
LOADS = WORDS | _table(
    {
        "u8 ubyte": Transfer(1),
        "i8 sbyte": Transfer(1, signed=True),
        "u16 ushort": Transfer(2),
        "i16 sshort": Transfer(2, signed=True),
        "d16_u8 ubyte_d16 u8_d16": Transfer(1, half=0),
        "d16_i8 sbyte_d16 i8_d16": Transfer(1, signed=True, half=0),
        "d16_b16 short_d16 u16_d16": Transfer(2, half=0),
        "d16_hi_u8 ubyte_d16_hi u8_d16_hi": Transfer(1, half=1),
        "d16_hi_i8 sbyte_d16_hi i8_d16_hi": Transfer(1, signed=True, half=1),
        "d16_hi_b16 short_d16_hi u16_d16_hi": Transfer(2, half=1),
    }
)
STORES = WORDS | _table(
    {
        "b8 byte": Transfer(1),
        "b16 short": Transfer(2),
        "d16_hi_b8 byte_d16_hi b8_d16_hi": Transfer(1, half=1),
        "d16_hi_b16 short_d16_hi b16_d16_hi": Transfer(2, half=1),
    }
)
