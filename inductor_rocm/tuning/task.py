"""All that the tuner asks of an op."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from inductor_rocm.cache.entry import Config
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.support.fingerprint import digest
from inductor_rocm.tuning import standalone
from inductor_rocm.tuning.launch import Launch, TritonLaunch
from inductor_rocm.tuning.operands import Operands
from inductor_rocm.tuning.plan import SLACK_BYTES, Plan, share_out, total_bytes
from inductor_rocm.tuning.problem import P
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.tensors import Tensor
from inductor_rocm.tuning.vendor.prober import Prober

C = TypeVar("C", bound=Config)
T = TypeVar("T", bound="type[Task[Any, Any]]")

_PLANNED_CONFIGS = 32  # tuning seldom gets further down the ranking

_BY_PROBLEM: dict[type, type[Task[Any, Any]]] = {}


def serves(problem_type: type) -> Callable[[T], T]:
    """For an op with several kinds of problem, which are tuned together: name a task's kind."""

    def register(task_type: T) -> T:
        _BY_PROBLEM[problem_type] = task_type
        return task_type

    return register


def task_for(problem: Any, runtime: Runtime, options: Options) -> Any:
    return _BY_PROBLEM[type(problem)](problem, runtime, options)


class Shortlist(NamedTuple):
    """The configs that can serve, each list in order of rank."""

    preferred: Sequence[Any]  # in the language that was asked for, or else in Triton
    others: Sequence[Any]  # in HIP, where both languages compete


@dataclass(frozen=True)
class Task(ABC, Generic[P, C]):
    """One problem on one device. An op's subclass needs only `triton_configs` and `launches`."""

    problem: P
    runtime: Runtime
    options: Options = field(default_factory=Options)

    operands_type: ClassVar[type[Operands[Any]]] = Operands
    free_settings: ClassVar[tuple[str, ...]] = ()  # a config's other settings follow from these

    @property
    def target(self) -> Target:
        return self.runtime.target

    def about(self, problem: Any) -> Any:
        """The task for another problem of the same op."""
        if problem == self.problem:
            return self
        return _BY_PROBLEM.get(type(problem), type(self))(problem, self.runtime, self.options)

    # Our kernels

    @abstractmethod
    def triton_configs(self) -> Sequence[C]:
        """Best first."""

    def hip_configs(self) -> Sequence[C]:
        return ()

    @abstractmethod
    def launches(self, config: C) -> Sequence[Launch]:
        """What computes the problem, in order. The first must fit the chip."""

    def sources(self) -> list[str]:
        """The text of its templates. When that changes, the problem is tuned again."""
        launches = self.launches(self.triton_configs()[0])
        return [each.template.source for each in launches if isinstance(each, TritonLaunch)]

    @functools.cached_property
    def template_digest(self) -> str:
        return digest(*self.sources())

    @functools.cached_property
    def shortlist(self) -> Shortlist:
        hip = () if self.options.kernels == "triton" else self.hip_configs()
        hip = hip if hip and self.runtime.hip_compiler_identity() else ()
        if self.options.kernels == "hip" and (hip or not self.runtime.has_triton):
            return Shortlist(hip, ())
        return Shortlist(self.triton_configs(), hip)

    @property
    def configs(self) -> list[C]:
        return [*self.shortlist.preferred, *self.shortlist.others]

    @property
    def has_kernel(self) -> bool:
        """It has none if it has only Triton's, and the installed Triton has dropped the chip."""
        return self.runtime.has_triton or bool(self.configs)

    @property
    def forces_hip(self) -> bool:
        """Whether the user asked for a HIP kernel, and there is one."""
        is_asked = self.options.kernels == "hip" and self.runtime.has_triton
        return is_asked and bool(self.hip_configs() and self.runtime.hip_compiler_identity())

    def candidate(self, config: C, timed: P | None = None) -> standalone.Candidate:
        """Render a config outside any graph, perhaps for a smaller problem that stands in."""
        task = self if timed is None else self.about(timed)
        launches, tensors = task.launches(config), task.problem.tensors()
        return standalone.render(launches, tensors, self.problem.tensors(), self.runtime)

    def breadth(self, configs: Sequence[C]) -> int:
        """How many times the usual number of these configs are timed."""
        return 1

    def are_neighbours(self, one: C, other: C) -> bool:
        """Whether they differ in one setting, and there by a factor of two at most."""
        pairs = [(getattr(one, name), getattr(other, name)) for name in self.free_settings]
        changes = [sorted(pair) for pair in pairs if pair[0] != pair[1]]
        return type(one) is type(other) and len(changes) == 1 and changes[0][1] <= 2 * changes[0][0]

    def arithmetic(self) -> str:
        """The dtype whose peak rate bounds how fast a right kernel can be."""
        return "fp16"

    # The vendor's libraries

    def rivals(self, prober: Prober) -> Rivals:
        """The library calls that compete. `operands_type` runs them."""
        return Rivals()

    @property
    def library_allowed(self) -> bool:
        """Whether a library that competes may also be chosen."""
        return self.options.kernels != "triton"

    def switches(self) -> dict[str, str]:
        """The settings that change what competes, or how fast it is, for the cache's key."""
        return {}

    # Memory

    def stand_ins(self) -> Iterator[P]:
        """The problem, and then ever smaller ones that may be timed in its place."""
        yield self.problem

    def nearby(self) -> Iterator[tuple[str, float]]:
        """The name and relative size of each problem whose result will do, nearest first."""
        yield from ()

    def family(self) -> str | None:
        """A name that it shares with the problems that differ only a little in their lengths."""
        return None

    def arena_tensors(self) -> dict[str, Tensor]:
        """The problem's tensors, and any that only a library needs."""
        return self.problem.tensors()

    def check_bytes(self) -> tuple[int, int]:
        """The least scratch that the comparison with a library needs, and the most it can use."""
        return 0, 0

    def temporary_bytes(self) -> int:
        """The most that a library or the check allocates outside the arena."""
        return 0

    @property
    def workspace_bytes(self) -> int:
        """What the libraries keep, whatever the problem's size. The budget is cut by it."""
        return 0

    def scratch_bytes(self, config: C) -> int:
        return total_bytes(
            standalone.scratch(self.launches(config), self.problem.tensors()).values()
        )

    def plan(self, room: int) -> Plan[P] | None:
        """The truest timing that fits in `room` bytes, or None if none does."""
        for task in map(self.about, self.stand_ins()):
            least, useful = task._scratch_range(self._extremes)
            spare = room - task._fixed_bytes()
            if shares := share_out(spare, least, useful, memory.flush_bytes(self.target)):
                return Plan(task.problem, task.arena_tensors(), *shares, spare - sum(shares))
        return None

    def least_bytes(self) -> int:
        """The least room that `plan` can do something with."""
        tasks = map(self.about, self.stand_ins())
        needs = (task._fixed_bytes() + task._scratch_range(self._extremes)[0] for task in tasks)
        return min(needs) + SLACK_BYTES

    @functools.cached_property
    def _extremes(self) -> list[C]:
        """The configs that need the least scratch and the most."""
        by_need = sorted(self.configs[:_PLANNED_CONFIGS], key=self.scratch_bytes)
        return by_need[:1] + by_need[-1:]

    def _scratch_range(self, extremes: Sequence[C]) -> tuple[int, int]:
        ours, (least, most) = [*map(self.scratch_bytes, extremes)] or [0], self.check_bytes()
        return max(least, min(ours)), max(most, *ours)

    def _fixed_bytes(self) -> int:
        return total_bytes(self.arena_tensors().values()) + self.temporary_bytes()


AnyTask = Task[Any, Any]
