"""The cache's named errors. An error that is also a ValueError is misuse."""

from __future__ import annotations

from inductor_rocm.errors import InductorRocmError


class FormatError(InductorRocmError):
    """Stored or imported data cannot be read by this release."""


class InvalidData(FormatError):
    """The data breaks the format's rules."""


class NewerFormat(FormatError):
    """A later release wrote the data. It is neither used nor changed."""


class CacheIOError(InductorRocmError):
    """A command could not read or write a file that it needs."""


class NoSuchEntry(InductorRocmError):
    """No entry has the given id."""


class AmbiguousId(InductorRocmError, ValueError):
    """The ids of several entries start with the given prefix."""


class WouldOverwrite(InductorRocmError):
    """Writing a command's output would lose what its destination holds."""
