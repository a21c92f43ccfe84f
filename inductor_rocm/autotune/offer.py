"""The configs that are offered for a problem, and how many of them are timed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from inductor_rocm.cache.entry import Config
from inductor_rocm.compat import ir
from inductor_rocm.heuristics import AttentionConfig, GemmConfig

C = TypeVar("C", bound=Config)
G = TypeVar("G", bound=GemmConfig | AttentionConfig)

MAX_GRID_THREADS = 2**32 - 1  # HIP counts each axis of a grid in threads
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


def as_inductor_builds(ranked: Iterable[G]) -> list[G]:
    """Drop a setting that would not reach the compiler, so that what is timed is what runs."""
    if ir.passes_kpack():
        return list(ranked)
    return list(dict.fromkeys(replace(c, kpack=1) if c.kpack > 1 else c for c in ranked))
