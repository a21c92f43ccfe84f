"""One named error per mistake. Each message gives the cause and the way out."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator

_LEAST_LIKENESS = 0.65  # "ful" for "full" has 0.86, and "offline" for "off" has 0.6
_MOST_LISTED = 12
_NEGATION = re.compile(r"(?<![a-z])(no|dis|un|without|min)")


class InductorRocmError(Exception):
    """Base class of every error that this package raises."""


class UnknownArch(InductorRocmError, ValueError):
    """`arch` names neither a target of a known family nor a listed card."""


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


class KernelFault(InductorRocmError, RuntimeError):
    """A candidate crashed the GPU while it was tuned. The next run leaves it out."""


class WrongResult(InductorRocmError, RuntimeError):
    """A kernel that was tuned on a smaller problem gave a wrong result at its real size."""


class CannotEmulate(InductorRocmError):
    """Kernels can be built for this arch, but not run without the chip."""


class CannotCapture(InductorRocmError, RuntimeError):
    """A compiled graph needs a library that cannot start while the stream is being captured."""


class CannotExplain(InductorRocmError):
    """The model cannot be traced without running it."""


class CannotPackage(InductorRocmError):
    """A graph needs Python code of ours, which a package of AOTInductor's cannot call."""


class CannotFetch(InductorRocmError):
    """A model's config is neither in a folder, nor in Hugging Face's cache, nor within reach."""


class OutputFailed(InductorRocmError):
    """A command could not write all of its output, as to a full disk or a closed pipe."""


class InductorRocmWarning(UserWarning):
    """Base class of every warning that this package gives."""


class UnlistedArchWarning(InductorRocmWarning):
    """The chip is not in the target table, so it gets careful defaults."""


class UntestedVersionWarning(InductorRocmWarning):
    """The test suite has not been run on this release of torch or Triton."""


class EmulatedBesideGpuWarning(InductorRocmWarning):
    """A graph of CPU tensors is emulated, though the chip that `arch` names is in use."""


class UnusableLibraryWarning(InductorRocmWarning):
    """The library that was asked for, or that PyTorch would call, cannot serve on this GPU."""


class QuadraticAttentionWarning(InductorRocmWarning):
    """Neither our templates nor a fused kernel can take a call, so it stores its score matrix."""


class HipFallbackWarning(InductorRocmWarning):
    """Fused code that was to be HIP is Triton's, since the compiler is missing or failed."""


class IgnoredOptionWarning(InductorRocmWarning):
    """An option rules a vendor's library out, but some ops of the model may still call it."""


class NotPackagedWarning(InductorRocmWarning):
    """A package of AOTInductor's has stock's code where `torch.compile` would have ours."""


class SlowLaunchWarning(InductorRocmWarning, RuntimeWarning):
    """A launch on the emulator is likely to take minutes."""


class CacheWarning(InductorRocmWarning):
    """Base class of the cache's warnings. Each costs some tuning time, never a result."""


class CorruptEntryWarning(CacheWarning):
    """An entry is damaged, and its problem will be tuned again."""


class NewerEntryWarning(CacheWarning):
    """A later release wrote an entry, which this one leaves alone."""


class CacheUnavailableWarning(CacheWarning):
    """Results cannot be saved, or a saved one cannot be opened."""


def nearest(given: object, valid: Iterable[str]) -> str | None:
    """Return the word that `given` is a slip for, and never one that means something else."""
    if not isinstance(given, str):
        return None
    typed = given.strip().lower()

    def sense(word: str) -> tuple[bool, list[str]]:
        return bool(_NEGATION.search(word)), re.findall(r"\d+", word)

    words = {word.lower(): word for word in valid if sense(word.lower()) == sense(typed)}
    close = difflib.get_close_matches(typed, words, n=1, cutoff=_LEAST_LIKENESS)
    return words[close[0]] if close else None


def hint(given: object, valid: Iterable[str]) -> str:
    """Return a question and a space to go before a list of the choices, or nothing."""
    word = nearest(given, valid)
    return f"did you mean {word!r}? " if word else ""


def suggest(given: object, valid: Iterable[str]) -> str:
    """Return the end of an error message: the word that was meant, or else the choices."""
    words = list(dict.fromkeys(valid))
    if question := hint(given, words):
        return question.strip()
    return f"choose from {', '.join(words)}." if len(words) <= _MOST_LISTED else "none is like it."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that `torch.compile` or Python has wrapped inside it."""
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__context__


def unwrapped(error: BaseException | None) -> InductorRocmError | None:
    """Return our error from inside those that `torch.compile` wraps round it, if there is one."""
    return next((each for each in causes(error) if isinstance(each, InductorRocmError)), None)
