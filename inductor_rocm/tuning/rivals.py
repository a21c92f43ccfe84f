"""The library calls that compete with our kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rivals:
    """The library calls that may compute one problem."""

    names: tuple[str | None, ...] = ()  # None is PyTorch's own choice; untimed, the first serves
    titles: Mapping[str | None, str] = field(default_factory=dict)
    note: str = ""  # why PyTorch's own choice is left out, or has no rival
    is_provisional: bool = False  # a later run may learn what this one could not
    own_works: bool = True  # whether PyTorch's own choice could stand in for a named library

    @classmethod
    def own(cls, title: str) -> Rivals:
        """PyTorch's own kernel, and no other."""
        return cls((None,), {None: title})

    @classmethod
    def unprobed(cls, why: str) -> Rivals:
        """No library, since one that has not been probed may abort the process."""
        return cls(note=f"the libraries were not probed, as {why}", is_provisional=True)
