"""All that the tuner asks of an op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch

from inductor_rocm.autotune import budget
from inductor_rocm.autotune.bench import Bench
from inductor_rocm.autotune.candidate import Candidate
from inductor_rocm.autotune.offer import C, Offer
from inductor_rocm.autotune.operands import Operands
from inductor_rocm.autotune.plan import MIN_SLICE_BYTES, SLACK_BYTES, P, Plan, share_out
from inductor_rocm.autotune.routes import Routes
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options


@dataclass(frozen=True)
class Subject(ABC, Generic[P, C]):
    """One problem on one target. Each op has a subclass, and a row in `subjects.py`."""

    problem: P
    target: Target
    options: Options
    emulated: bool = False

    free_settings: ClassVar[tuple[str, ...]]  # a config's other settings follow from these
    plan_type: ClassVar[type[Plan[Any]]] = Plan

    @abstractmethod
    def offer(self) -> Offer[C]:
        """The configs that can serve, best first."""

    @abstractmethod
    def candidate(self, config: C, timed: P | None = None) -> Candidate:
        """Render `config` for the problem, or for the one that is `timed` in its place."""

    @abstractmethod
    def operands(self, plan: Plan[P], device: torch.device) -> Operands[P]: ...

    @abstractmethod
    def least_seconds(self, timed: P) -> float:
        """A time that no right kernel can beat."""

    @abstractmethod
    def routes(self, bench: Bench, store: Store, deadline: float) -> Routes:
        """The library calls that compete. Finding out may take until `deadline`."""

    @abstractmethod
    def sources(self) -> list[str]:
        """The text of its templates, for the cache key."""

    def switches(self) -> dict[str, str]:
        """The settings that change what competes, or how fast it is, for the cache key."""
        return {}

    @property
    def library_allowed(self) -> bool:
        """Whether a library that competes may also be chosen."""
        return self.options.kernels != "triton"

    @property
    def forces_hip(self) -> bool:
        """Whether the user asked for a HIP kernel, and there is one."""
        return False

    def are_neighbours(self, one: C, other: C) -> bool:
        """Whether they differ in one setting, and there by a factor of two at most."""
        pairs = [(getattr(one, name), getattr(other, name)) for name in self.free_settings]
        changes = [sorted(pair) for pair in pairs if pair[0] != pair[1]]
        return type(one) is type(other) and len(changes) == 1 and changes[0][1] <= 2 * changes[0][0]

    def nearby(self) -> Iterator[tuple[str, float]]:
        """The name and relative size of each problem whose result will do, nearest first."""
        yield from ()

    def stand_ins(self) -> Iterator[P]:
        """The problem, and then ever smaller ones that may be timed in its place."""
        yield self.problem

    def scratch_bytes(self, timed: P) -> int:
        """How much of `Operands.scratch` it could use."""
        return 0

    def temporary_bytes(self, timed: P) -> int:
        """The most that the library or the check allocates outside the arena."""
        return 0

    @property
    def workspace_bytes(self) -> int:
        """What the libraries keep, whatever the problem's size. The budget is cut by it."""
        return 0

    def plan(self, room: int) -> Plan[P] | None:
        """The truest timing that fits in `room` bytes, or None if none does."""
        flush_bytes = budget.flush_bytes(self.target)
        for timed in self.stand_ins():
            spare = room - self._needed_bytes(timed)
            if shares := share_out(spare, MIN_SLICE_BYTES, self.scratch_bytes(timed), flush_bytes):
                return self.plan_type(timed, *shares)
        return None

    def least_bytes(self) -> int:
        """About the least room that `plan` can do something with."""
        return min(map(self._needed_bytes, self.stand_ins())) + SLACK_BYTES + MIN_SLICE_BYTES

    def _needed_bytes(self, timed: P) -> int:
        return Plan(timed, 0, 0).arena_bytes + self.temporary_bytes(timed)
