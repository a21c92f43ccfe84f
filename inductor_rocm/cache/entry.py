"""What the tuner learnt about one problem on one kind of machine."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

LIBRARIES = ("hipblaslt", "rocblas")  # on NVIDIA, cuBLASLt and cuBLAS
TIE = 0.02  # a smaller lead is within the noise, and the library keeps its place
SWITCH_SECONDS = 3e-6  # of the host's time, to call a library by name; its lead must repay that


class Config(Hashable, Protocol):
    """A kernel's settings: a frozen dataclass of integers, with a row in `configs.py`."""

    @property
    def num_warps(self) -> int: ...

    @property
    def num_stages(self) -> int: ...

    def compiler_options(self) -> dict[str, int]: ...


class Outcome(str, Enum):
    """How one candidate fared."""

    BEST = "best"  # the fastest of our verified kernels; an entry has at most one
    TIMED = "timed"  # the library, or one of our kernels that was right but slower
    NOT_TIMED = "not-timed"  # memory or time ran out first
    WRONG = "wrong"
    TOO_FAST = "too-fast"  # its time beats the hardware's limits
    TOO_BIG = "too-big"  # it spills registers or overflows LDS
    FAILED = "failed"  # the build or the launch raised an error
    CRASHED = "crashed"  # the compiler's process died, or the kernel crashed the GPU
    HUNG = "hung"


class Status(str, Enum):
    """How far tuning got, best first. docs/internals/tuning.md says when each is tuned again."""

    COMPLETE = "complete"
    REDUCED = "reduced"  # timed on a smaller problem, for want of memory
    CUT_SHORT = "cut-short"  # the time budget ended before every candidate was timed
    UNTIMED = "untimed"

    @property
    def merit(self) -> int:
        """Greater is better."""
        return -list(Status).index(self)


@dataclass(frozen=True, kw_only=True)
class Key:
    """Everything that a timing depends on."""

    problem: str  # op, dtype and precision, shape and strides: "mm fp16 8x64x32 a=32,1 b=1,32"
    arch: str
    cus: int
    runtime: str  # "rocm 7.2.0" or "cuda 13.0"
    torch: str
    triton: str
    template: str  # a digest of the template's source
    settings: tuple[tuple[str, str], ...]  # sorted variables and switches that change the code run


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One candidate's result."""

    config: Config | None  # None is the vendor library
    outcome: Outcome
    seconds: float | None = None  # of one launch on the problem that was timed
    detail: str = ""  # why it failed
    library: str | None = None  # with no config: the library that was named, or PyTorch's choice

    @property
    def candidate(self) -> Config | str | None:
        """What was tried. No two trials of an entry have the same."""
        return self.config or self.library

    @property
    def is_fault(self) -> bool:
        """Whether the candidate itself is at fault, so that trying it again is pointless."""
        return self.outcome not in (Outcome.BEST, Outcome.TIMED, Outcome.NOT_TIMED)


@dataclass(frozen=True, kw_only=True)
class Entry:
    key: Key
    effort: str  # "quick" or "full"
    status: Status
    trials: tuple[Trial, ...]
    created: float  # seconds since the epoch
    reason: str = ""  # why the status is not COMPLETE
    timed_problem: str = ""  # the smaller problem, if one stood in
    work_fraction: float = 1.0  # its share of the real problem's arithmetic
    run: str = ""  # names the distributed launch that wrote this, if any

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.outcome is Outcome.BEST), None)

    @property
    def libraries(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.config is None]

    @property
    def library(self) -> Trial | None:
        """The fastest library that was right, if any was. PyTorch's own choice wins a tie."""

        def standing(trial: Trial) -> tuple[bool, float, bool]:
            seconds = math.inf if trial.seconds is None else trial.seconds
            if trial.library:
                return trial.is_fault, seconds + SWITCH_SECONDS * self.work_fraction, True
            return trial.is_fault, seconds * (1 - TIE), False

        return min(self.libraries, key=standing, default=None)

    def winner(self, library_surcharge: float = 0.0) -> Trial | None:
        """Return our best kernel if it beats the library, and otherwise None.

        `library_surcharge` is the seconds of work that our kernel fuses and the library cannot.
        """
        best, library = self.best, self.library
        if best is None or best.seconds is None:
            return None
        if library is None or library.seconds is None or library.is_fault:
            return best
        rival = library.seconds + library_surcharge * self.work_fraction
        return best if best.seconds < rival * (1 - TIE) else None
