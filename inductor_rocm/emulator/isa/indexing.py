"""Moves that add M0 to a register's number, which is how small private arrays avoid scratch."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..errors import OutOfBounds, UnsupportedInstruction
from ..waves import M0, Waves
from .formats import U32
from .instruction import Decoder, Instruction, Kind, Step
from .operands import reader, writer


def _move(to_indexed: bool, instruction: Instruction) -> Step:
    result, source = instruction.expect(2)
    base = result if to_indexed else source
    read, write = reader(source, U32), writer(result, U32)

    def step(waves: Waves) -> None:
        is_vector = base.kind is Kind.VECTOR
        file, mask = (waves.vgpr, waves.mask) if is_vector else (waves.sgpr, waves.active)
        numbers = base.index + waves.sgpr[M0].astype(np.int64)
        if (waves.of_active(numbers) >= len(file)).any():
            raise OutOfBounds("the index in M0 leads past the kernel's last register")
        indexed = numbers[:, 0] % len(file), np.arange(waves.count)
        if not to_indexed:
            write(waves, file[indexed])
        else:
            file[indexed] = np.where(True if mask is None else mask, read(waves), file[indexed])

    return step


def _start_indexing(instruction: Instruction) -> Step:
    read = reader(instruction.expect(2)[0], U32)
    return lambda waves: waves.write_scalars(M0, read(waves)[None] & 0xFF)


def opcode_in_index_mode(opcode: str, mode: str) -> str:
    """CDNA has no indexed moves, but a mode in which plain ones act like them."""
    if opcode != "v_mov_b32" or mode not in ("SRC0", "DST"):
        raise UnsupportedInstruction(f"{opcode} is not emulated in the mode gpr_idx({mode})")
    return "v_movreld_b32" if mode == "DST" else "v_movrels_b32"


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("v_movrels_b32", "s_movrels_b32"), partial(_move, False)),
    **dict.fromkeys(("v_movreld_b32", "s_movreld_b32"), partial(_move, True)),
    "s_set_gpr_idx_on": _start_indexing,
    "s_set_gpr_idx_off": lambda instruction: lambda waves: None,
}
