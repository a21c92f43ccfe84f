"""Turns the text of one instruction into a closure that executes it for a batch of waves.

Each module holds the table for one group of instructions. All the parsing happens here, once, so
that the closures do nothing but array operations.
"""

from __future__ import annotations

from typing import NamedTuple

from ..assembly import Statement
from ..errors import UnsupportedInstruction
from . import alu, control, indexing, lanes, lds, matrix, packed, scalar, vector, vmem
from .control import ENDED, Jump
from .instruction import Context, Decoder, Instruction, Step

__all__ = ["ENDED", "Context", "Decoded", "Jump", "Step", "decode"]

_DECODERS: dict[str, Decoder] = {
    **{name: op.decode for name, op in (scalar.OPS | vector.OPS).items()},
    **control.DECODERS,
    **indexing.DECODERS,
    **lanes.DECODERS,
    **lds.DECODERS,
    **matrix.DECODERS,
    **packed.DECODERS,
    **vmem.DECODERS,
}


class Decoded(NamedTuple):
    """An instruction's effect. One that only concerns timing has none."""

    opcode: str
    step: Step | None = None
    jump: Jump | None = None
    barrier: bool = False


def decode(statement: Statement, pc: int, context: Context) -> Decoded:
    """Decodes the statement at `pc`, or raises `UnsupportedInstruction`."""
    text = statement.text
    mnemonic = text.split(None, 1)[0]
    if mnemonic in control.NO_EFFECT:
        return Decoded(mnemonic)
    if mnemonic.startswith("v_dual_"):
        return _decode_dual(text, pc, context)
    instruction = Instruction.parse(text, pc, context)
    opcode = instruction.opcode
    if statement.index_mode and opcode.startswith("v_"):
        opcode = indexing.opcode_in_index_mode(opcode, statement.index_mode)
    if opcode in _DECODERS:
        decoded = Decoded(opcode, step=_DECODERS[opcode](instruction))
    elif opcode in control.JUMPS:
        decoded = Decoded(opcode, jump=control.JUMPS[opcode](instruction))
    elif opcode in control.BARRIERS:
        decoded = Decoded(opcode, barrier=True)
    else:
        raise UnsupportedInstruction(f"unknown opcode {opcode}")
    instruction.check_modifiers_used()
    return decoded


def _decode_dual(text: str, pc: int, context: Context) -> Decoded:
    halves = [Instruction.parse(half, pc, context) for half in text.split("::")]
    if len(halves) != 2 or any(half.opcode not in vector.DUAL_OPS for half in halves):
        raise UnsupportedInstruction("unknown pair of dual-issue opcodes")
    x, y = halves
    step = alu.dual(vector.DUAL_OPS[x.opcode], x, vector.DUAL_OPS[y.opcode], y)
    for half in halves:
        half.check_modifiers_used()
    return Decoded(x.opcode, step)
