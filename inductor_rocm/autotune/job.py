"""Tune one problem: plan its memory, build candidates, check them, and time those that pass."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_rocm.autotune import budget
from inductor_rocm.autotune.bench import Bench
from inductor_rocm.autotune.builder import Builder, BuildFailure
from inductor_rocm.autotune.candidate import Candidate
from inductor_rocm.autotune.fit import misfit
from inductor_rocm.autotune.offer import BEST
from inductor_rocm.autotune.operands import Operands
from inductor_rocm.autotune.plan import Plan, Problem
from inductor_rocm.autotune.race import race
from inductor_rocm.autotune.subject import Subject
from inductor_rocm.autotune.subjects import subject_of
from inductor_rocm.cache.entry import Config, Entry, Key, Outcome, Status, Trial
from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options
from inductor_rocm.tables import format_bytes

_NEIGHBOURS = 6
_MAX_REPLACEMENTS = 8  # if this many candidates fail, the next is unlikely to do better
_OUT_OF_TIME = "the time budget ran out"

Rival = Config | str | None  # our kernel, a named library, or PyTorch's own choice of library


@dataclass(frozen=True)
class Workshop:
    """What the jobs of one batch share."""

    options: Options
    target: Target
    bench: Bench
    builder: Builder
    deadline: float  # on the monotonic clock

    def subject(self, problem: Problem) -> Subject[Any, Any]:
        return subject_of(problem, self.target, self.options, emulated=self.bench.emulated)

    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def seconds_left(self) -> float | None:
        return None if self.deadline == math.inf else max(self.deadline - time.monotonic(), 0)


class Job:
    """Builds are started by one call and awaited by the next, so that many jobs' builds overlap."""

    def __init__(self, problem: Problem, faults: Iterable[Trial], shop: Workshop) -> None:
        self.problem = problem
        self._shop = shop
        self._subject = shop.subject(problem)
        self._offer = self._subject.offer()
        self._ranked = self._offer.configs
        self._trials: dict[Rival, Trial] = {t.config: t for t in faults if t.config}
        self._candidates: dict[Config, Candidate] = {}
        self._builds: dict[Config, concurrent.futures.Future[Resources | BuildFailure]] = {}
        self._best: Config | None = None
        self._libraries: Sequence[str | None] = ()
        self._plan: Plan[Any] | None = None
        self._timed = problem  # what the times on record were taken on
        self._reason = shop.bench.obstacle() or (_OUT_OF_TIME if shop.out_of_time() else "")
        if not self._reason:
            self._make_plan(shop.options.memory_budget)

    @property
    def waiting(self) -> bool:
        """Whether candidates are building or built, and have yet to be measured."""
        return bool(self._builds)

    def _make_plan(self, limit: int | None) -> None:
        shop, previous = self._shop, self._plan
        available = shop.bench.available_bytes(limit)
        self._plan = self._subject.plan(available - self._subject.workspace_bytes)
        if self._plan is None:
            least = self._subject.least_bytes() + self._subject.workspace_bytes
            self._stop(
                f"it needs {format_bytes(least)} of memory, and had {format_bytes(available)}"
            )
        elif previous is None or previous.problem != self._plan.problem:
            # Times of different problems do not compare, so start afresh.
            self._trials = {key: trial for key, trial in self._trials.items() if trial.is_fault}
            self._builds, self._best, self._timed = {}, None, self.problem
            for configs, count in self._offer.shortlists(shop.options.tune):
                self._submit(configs, count)

    def _submit(self, configs: Iterable[Config], count: int) -> None:
        """Start building the first `count` of `configs` that have not been tried."""
        assert self._plan is not None
        untried = [c for c in configs if c not in self._trials and c not in self._builds]
        for config in [c for c in untried if self._plan.has_room_for(c)][:count]:
            self._candidates[config] = candidate = self._subject.candidate(
                config, self._plan.problem
            )
            self._builds[config] = self._shop.builder.submit(candidate.spec)
            for finishing in candidate.kernels[1:]:  # loading finds these in Triton's cache
                self._shop.builder.submit(finishing.spec)

    def widen(self) -> None:
        """Start on the best-ranked configs that differ from the best so far in one setting."""
        if (best := self._best) and not self._reason:
            neighbours = (c for c in self._ranked if self._subject.are_neighbours(c, best))
            self._submit(neighbours, _NEIGHBOURS)

    def measure(self, libraries: Sequence[str | None]) -> None:
        """Await the builds, then check and time them. Running out of memory leads to a new plan."""
        self._libraries = libraries
        while self._has_rivals() and self._plan:
            self._await_builds()
            if self._shop.out_of_time():
                self._stop(_OUT_OF_TIME)
            if not self._has_rivals():
                return
            with self._shop.bench.session():
                fitted = self._try_contest(self._plan)
            if not fitted:
                self._make_plan(self._plan.arena_bytes // 2 + self._subject.workspace_bytes)
            elif not self._best and not self._reason:
                self._replace(BEST["quick"])

    def _has_rivals(self) -> bool:
        """The libraries race each other even if none of our kernels is left."""
        unraced = len(self._libraries) > 1 and not self._trials.keys() >= {*self._libraries}
        return bool(self._builds) or (unraced and not self._reason)

    def _await_builds(self) -> None:
        """Leave only finished, good builds. Each that fails gives its place to the next in rank."""
        while not self._shop.out_of_time():
            concurrent.futures.wait(self._builds.values(), self._shop.seconds_left())
            failures = {
                config: failure
                for config, build in self._builds.items()
                if build.done() and (failure := self._failure(build.result()))
            }
            if not failures:
                return
            for config, failure in failures.items():
                del self._builds[config]
                self._record(config, failure.outcome, detail=failure.detail)
                if failure.outcome is Outcome.NOT_TIMED:
                    self._reason = failure.detail
            if not self._best and not self._reason:
                self._replace(len(failures))

    def _failure(self, built: Resources | BuildFailure) -> BuildFailure | None:
        if isinstance(built, BuildFailure):
            return built
        why = misfit(built, self._shop.target.chip)
        return BuildFailure(Outcome.TOO_BIG, why) if why else None

    def _replace(self, count: int) -> None:
        if sum(trial.is_fault for trial in self._trials.values()) <= _MAX_REPLACEMENTS:
            self._submit(self._ranked, count)

    def _try_contest(self, plan: Plan[Any]) -> bool:
        try:
            self._contest(self._shop.bench.operands(self._subject, plan))
        except (RuntimeError, MemoryError) as error:
            if budget.is_out_of_memory(error):
                return False
            raise
        self._builds = {}
        return True

    def _contest(self, operands: Operands[Any]) -> None:
        """Race the new candidates that are right against the libraries and the best so far."""
        shop = self._shop
        launches: dict[Rival, Callable[[], None]] = {}

        def enter(rival: Rival) -> None:
            # The first library to pass a check that uses none is the reference for the rest.
            references = [name for name in self._libraries if name in launches]
            if not isinstance(rival, str | None):
                if (launch := self._load(rival, operands)) is None:
                    return
            else:
                launch = functools.partial(operands.library, rival)
                if not operands.checks_library:
                    launch()
                    launches[rival] = launch
                    return
            if fault := operands.wrong_answer(launch, references):
                self._record(rival, Outcome.WRONG, detail=fault)
            else:
                launches[rival] = launch

        for library in self._libraries:
            self._survives(library, functools.partial(enter, library))
        if self._best:
            if (incumbent := self._load(self._best, operands)) is None:
                return
            launches[self._best] = incumbent
        for config in self._builds:
            if shop.out_of_time():
                self._reason = _OUT_OF_TIME
                self._record(config, Outcome.NOT_TIMED, detail=_OUT_OF_TIME)
            else:
                self._survives(config, functools.partial(enter, config))
        if launches:
            self._timed = operands.problem
            stopwatch = shop.bench.stopwatch(operands)
            times = race(
                stopwatch, launches, libraries=self._libraries, out_of_time=shop.out_of_time
            )
            self._judge(times, self._subject.least_seconds(operands.problem))
            if shop.out_of_time():
                self._reason = _OUT_OF_TIME

    def _load(self, config: Config, operands: Operands[Any]) -> Callable[[], None] | None:
        """The kernel is built and fits, so a failure here is the machine's: no C compiler, say."""
        try:
            return self._shop.bench.load(self._candidates[config], operands)
        except Exception as error:
            if budget.is_out_of_memory(error):
                raise
            self._reason = f"a kernel could not be loaded: {type(error).__name__}: {error}"
            if config != self._best:
                self._record(config, Outcome.NOT_TIMED, detail=self._reason)
            return None

    def _survives(self, rival: Rival, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
        except Exception as error:
            if budget.is_out_of_memory(error):
                raise
            self._record(rival, Outcome.FAILED, detail=f"{type(error).__name__}: {error}")
            return False
        return True

    def _judge(self, times: dict[Rival, float], least: float) -> None:
        quickest = min((times[name] for name in self._libraries if name in times), default=least)
        if quickest < least:  # then it is our figures for the card that are off
            least = quickest / 2
        plausible = {}
        for rival, seconds in times.items():
            if seconds < least:
                detail = f"the hardware needs at least {least * 1e6:.1f} us"
                self._record(rival, Outcome.TOO_FAST, seconds, detail)
                continue
            self._record(rival, Outcome.TIMED, seconds)
            if not isinstance(rival, str | None):
                plausible[rival] = seconds
        self._best = min(plausible, key=plausible.__getitem__, default=None)

    def _record(
        self, rival: Rival, outcome: Outcome, seconds: float | None = None, detail: str = ""
    ) -> None:
        config, library = (None, rival) if isinstance(rival, str | None) else (rival, None)
        self._trials[rival] = Trial(
            config=config, library=library, outcome=outcome, seconds=seconds, detail=detail
        )

    def _stop(self, reason: str) -> None:
        self._reason = reason
        for config in self._builds:
            self._record(config, Outcome.NOT_TIMED, detail=reason)
        self._builds = {}

    def entry(self, key: Key, run: str) -> Entry:
        if self._best:
            self._record(self._best, Outcome.BEST, self._trials[self._best].seconds)
        timed = self._timed
        status, reason = Status.COMPLETE, self._reason
        if reason:
            status = Status.CUT_SHORT if self._best else Status.UNTIMED
        elif timed != self.problem:
            status, reason = Status.REDUCED, "the whole problem did not fit in memory"
        return Entry(
            key=key,
            effort=self._shop.options.tune,
            status=status,
            trials=tuple(self._trials.values()),
            created=time.time(),
            reason=reason,
            timed_problem="" if timed == self.problem else str(timed),
            work_fraction=timed.flops / self.problem.flops,
            run=run,
        )
