"""Executes AMD GPU assembly on the CPU, checking what hardware would let pass in silence.

    program = Program.parse(assembly_text)
    launch(program, grid=(4, 1, 1), block=(256, 1, 1), args=[Pointer(Buffer("x", data)), 1000])

It knows nothing of torch or Triton. `docs/internals/emulator.md` says what is and is not modelled.
"""

from .dispatch import Stats, launch
from .errors import (
    EmulationError,
    InvalidLaunch,
    InvalidProgram,
    KernelTrap,
    MissingBarrier,
    OutOfBounds,
    UnsupportedInstruction,
    WrongLaneLayout,
)
from .memory import Buffer, Pointer
from .program import Program
from .targets import supports

__all__ = [
    "Buffer",
    "EmulationError",
    "InvalidLaunch",
    "InvalidProgram",
    "KernelTrap",
    "MissingBarrier",
    "OutOfBounds",
    "Pointer",
    "Program",
    "Stats",
    "UnsupportedInstruction",
    "WrongLaneLayout",
    "launch",
    "supports",
]
