"""The configs that are offered for a problem, and how many of them are timed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from inductor_rocm.cache.entry import Config

C = TypeVar("C", bound=Config)

BEST = {"quick": 3, "full": 8}
_RIVALS = {"quick": 1, "full": 3}  # from the other language, where both compete


@dataclass(frozen=True)
class Offer(Generic[C]):
    """Each list is in order of rank."""

    first: list[C]  # in the language that was asked for, or else in Triton
    rivals: list[C] = field(default_factory=list)

    @property
    def configs(self) -> list[C]:
        return [*self.first, *self.rivals]

    def shortlists(self, tune: str) -> list[tuple[list[C], int]]:
        """Each list, with how many of it are timed."""
        return [(self.first, BEST[tune]), (self.rivals, _RIVALS[tune])]
