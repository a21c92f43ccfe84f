"""The ways in which an emulated launch can stop."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_rocm.errors import InductorRocmError


@dataclass(frozen=True)
class Location:
    """An instruction, and the thread that was executing it if it got that far."""

    kernel: str
    line: int
    instruction: str
    workgroup: tuple[int, ...] | None = None
    wave: int | None = None
    lane: int | None = None

    def __str__(self) -> str:
        text = f"in kernel {self.kernel}, assembly line {self.line}: `{self.instruction}`"
        thread = {"workgroup": self.workgroup, "wave": self.wave, "lane": self.lane}
        known = [f"{name} {value}" for name, value in thread.items() if value is not None]
        return f"{text}\n  at {', '.join(known)}" if known else text


class EmulationError(InductorRocmError):
    """Base class of the emulator's errors.

    An instruction knows only which row (wave) and column (lane) of its arrays went wrong. It passes
    them as `culprit`, and the scheduler turns that into `location` on the way out.
    """

    def __init__(self, reason: str, culprit: tuple[int, int | None] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.culprit = culprit
        self.location: Location | None = None

    def __str__(self) -> str:
        return f"{self.reason}\n  {self.location}" if self.location else self.reason


class InvalidProgram(EmulationError):
    """The text is not the assembly of a kernel for a target that we emulate."""


class InvalidLaunch(EmulationError):
    """The grid, block or arguments do not fit the kernel."""


class UnsupportedInstruction(EmulationError):
    """An opcode, operand or modifier that the emulator does not know."""


class OutOfBounds(EmulationError):
    """An access to global memory, LDS or scratch left its allocation."""


class MissingBarrier(EmulationError):
    """Two waves used the same LDS bytes, one of them writing, with no barrier in between."""


class WrongLaneLayout(EmulationError):
    """The operands of a matrix instruction are not in the lanes where the hardware wants them."""


class KernelTrap(EmulationError, RuntimeError):
    """The kernel executed `s_trap`, which is how a failed device assertion ends."""
