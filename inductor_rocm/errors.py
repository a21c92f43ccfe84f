"""One named error per mistake. Each message gives the cause and the way out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InductorRocmError(Exception):
    """Base class of every error that this package raises."""


class UnknownArch(InductorRocmError, ValueError):
    """`arch` names neither a target of a known family nor a listed product."""


class ArchMismatch(InductorRocmError, ValueError):
    """`arch` contradicts the device that the tensors are on."""


class UnknownOption(InductorRocmError, ValueError):
    """An option is neither ours nor Inductor's."""


class InvalidValue(InductorRocmError, ValueError):
    """An option or argument has a value that it does not accept."""


class MissingDependency(InductorRocmError, ImportError):
    """A package that this feature needs is absent or too old."""


class MissingSeam(InductorRocmError):
    """This torch or Triton lacks something private that we import, call or replace."""


class KernelDoesNotFit(InductorRocmError):
    """A kernel needs more LDS or threads than the chip allows."""


class BuildFailed(InductorRocmError):
    """A compiler rejected a HIP kernel. The message has the source's path and the log."""


class LaunchFailed(InductorRocmError, RuntimeError):
    """The driver would not load or launch a HIP kernel."""


class NoGpu(InductorRocmError):
    """The task needs a supported GPU, and there is none."""


class NoWorkingKernel(InductorRocmError):
    """Every candidate failed on this GPU, and the options rule out the library."""


class CannotEmulate(InductorRocmError):
    """Kernels can be built for this arch, but not run without the chip."""


class CannotExplain(InductorRocmError):
    """The model cannot be traced without running it."""


class UnlistedArchWarning(UserWarning):
    """The chip is not in the target table, so it gets careful defaults."""


class UntestedVersionWarning(UserWarning):
    """The test suite has not been run on this release of torch or Triton."""


class EmulatedBesideGpuWarning(UserWarning):
    """A graph of CPU tensors is emulated, though the chip that `arch` names is in use."""


class UnusableLibraryWarning(UserWarning):
    """The BLAS library that was asked for, or that PyTorch would call, cannot serve on this GPU."""


class QuadraticAttentionWarning(UserWarning):
    """Neither our templates nor a fused kernel can take a call, so it stores its score matrix."""


class HipFallbackWarning(UserWarning):
    """Fused code that was to be HIP is Triton's, since the compiler is missing or failed."""


class IgnoredOptionWarning(UserWarning):
    """A valid option value changes nothing in this release."""


def suggest(given: object, valid: Iterable[str]) -> str:
    """Return the end of an error message that names the valid word nearest to `given`."""
    by_lower_case = {word.lower(): word for word in valid}
    nearest = max(
        by_lower_case,
        key=lambda word: difflib.SequenceMatcher(None, str(given).lower(), word).ratio(),
    )
    return f"did you mean {by_lower_case[nearest]!r}?"


def unwrapped(error: BaseException | None) -> InductorRocmError | None:
    """Return our error from inside those that `torch.compile` wraps round it, if there is one."""
    while error is not None and not isinstance(error, InductorRocmError):
        error = getattr(error, "inner_exception", None) or error.__context__
    return error
