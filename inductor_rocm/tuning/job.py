"""Tune one problem: plan its memory, build candidates, check them, and time those that pass."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from inductor_rocm.cache.entry import Config, Entry, Key, Outcome, Status, Trial
from inductor_rocm.cache.suspects import Suspects
from inductor_rocm.compat import settings
from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.errors import KernelFault
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.build_pool import BuildFailure
from inductor_rocm.support.tables import format_bytes
from inductor_rocm.tuning.builder import Build, Submit, await_any
from inductor_rocm.tuning.operands import Operands
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.race import contenders, race
from inductor_rocm.tuning.standalone import Candidate
from inductor_rocm.tuning.task import Task
from inductor_rocm.tuning.untimed import misfit

# How many configs are timed: of the preferred language, and of the other where both compete.
_COUNTS = {"quick": (3, 1), "full": (8, 3)}
_CLOCK_HEADROOM = 1.5  # cards run above their boost clock, though never by this much
_NEIGHBOURS = 6
_MAX_REPLACEMENTS = 8  # if this many candidates fail, the next is unlikely to do better
_OUT_OF_TIME = "the time budget ran out"

Entrant = Config | str | None  # our kernel, a named library, or PyTorch's own choice of library


class Job:
    """Builds are started by one call and awaited by the next, so that many jobs' builds overlap."""

    def __init__(
        self,
        task: Task[Any, Any],
        faults: Iterable[Trial],
        suspects: Suspects,
        build: Submit,
        deadline: float,
        relative: Entry | None,
        rendered: dict[tuple[Config, Problem], Candidate],
    ) -> None:
        """`deadline` is on the monotonic clock. A `relative` is of the problem's family.

        `rendered` keeps the candidates for the next job of this task.
        """
        self.problem, self._task, self._runtime = task.problem, task, task.runtime
        self._build, self._deadline, self._relative = build, deadline, relative
        self._trials: dict[Entrant, Trial] = {t.config: t for t in faults if t.config}
        self._rendered, self.suspects = rendered, suspects
        for config in filter(suspects.__contains__, task.configs):
            self._record(config, Outcome.CRASHED, detail="an earlier run ended while it ran")
        self._builds: dict[Config, list[Build]] = {}  # of each of its kernels
        self._built: dict[Config, Candidate] = {}
        self._best: Config | None = None
        self._replacements_left = _MAX_REPLACEMENTS
        self._libraries: Sequence[str | None] = ()
        self._plan: Plan[Any] | None = None
        self._timed = task.problem  # what the times on record were taken on
        self._reason = self._runtime.obstacle() or (_OUT_OF_TIME if self._out_of_time() else "")
        if not self._reason:
            self._make_plan(task.options.memory_budget)

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def waiting(self) -> bool:
        """Whether candidates are building or built, and have yet to be measured."""
        return bool(self._builds)

    def _make_plan(self, limit: int | None) -> None:
        previous, available = self._plan, self._runtime.available_bytes(limit)
        self._plan = self._task.plan(available - self._task.workspace_bytes)
        if self._plan is None:
            least = self._task.least_bytes() + self._task.workspace_bytes
            self._stop(
                f"it needs {format_bytes(least)} of memory, and had {format_bytes(available)}"
            )
        elif previous is None or previous.problem != self._plan.problem:
            # Times of different problems do not compare, so start afresh.
            self._trials = {key: trial for key, trial in self._trials.items() if trial.is_fault}
            self._builds, self._built, self._best, self._timed = {}, {}, None, self.problem
            self._submit_first()

    def _submit_first(self) -> None:
        """What clearly lost at a nearby length is left out, unless it now ranks first."""
        task, near = self._task, self._relative.trials if self._relative else ()
        ours = [trial for trial in near if trial.config in task.configs]
        close = contenders({t.config: t.seconds for t in ours if t.seconds and not t.is_fault})
        lost = {trial.config for trial in ours if close} - {*close, *task.configs[:1]}
        self._submit(filter(None, close), len(close))
        for configs, count in zip(task.shortlist, _COUNTS[task.options.tune], strict=True):
            count *= task.breadth(configs)
            self._submit([c for c in configs[:count] if c not in lost] if close else configs, count)

    def _submit(self, configs: Iterable[Config], count: int) -> None:
        """Start building the first `count` of `configs` that have not been tried."""
        assert self._plan is not None
        timed, room = self._task.about(self._plan.problem), self._plan.scratch_bytes
        untried = (c for c in configs if c not in self._trials and c not in self._builds)
        for config in itertools.islice(
            (c for c in untried if timed.scratch_bytes(c) <= room), count
        ):
            if (config, timed.problem) not in self._rendered:
                self._rendered[config, timed.problem] = self._task.candidate(config, timed.problem)
            candidate = self._rendered[config, timed.problem]
            self._builds[config] = [self._build(k.spec) for k in candidate.kernels]

    def widen(self) -> None:
        """Start on the best-ranked configs that differ from the best so far in one setting."""
        if (best := self._best) and not self._reason:
            neighbours = (c for c in self._task.configs if self._task.are_neighbours(c, best))
            self._submit(neighbours, _NEIGHBOURS)

    def measure(self, libraries: Sequence[str | None]) -> None:
        """Await the builds, then check and time them. Running out of memory leads to a new plan."""
        self._libraries = libraries
        while self._has_entrants() and self._plan:
            while unfinished := self.take_in_builds():
                await_any(unfinished, self._deadline)
            if self._out_of_time():
                self._stop(_OUT_OF_TIME)
            if not self._has_entrants():
                return
            with self._runtime.session():
                fitted = self._try_contest(self._plan)
            if not fitted:
                self._make_plan(self._plan.arena_bytes // 2 + self._task.workspace_bytes)
            elif not self._best and not self._reason:
                self._replace(_COUNTS["quick"][0])

    def _has_entrants(self) -> bool:
        """The libraries race each other even if none of our kernels is left."""
        unraced = len(self._libraries) > 1 and not self._trials.keys() >= {*self._libraries}
        return bool(self._builds) or (unraced and not self._reason)

    def take_in_builds(self) -> list[Build]:
        """Give the place of each that has failed to the next in rank. Return those to wait for."""
        while not self._out_of_time():
            unread = {c: builds for c, builds in self._builds.items() if c not in self._built}
            unfinished = {c: [x for x in builds if not x.done()] for c, builds in unread.items()}
            ended = (config for config in unread if not unfinished[config])
            failures = {config: failure for config in ended if (failure := self._collect(config))}
            if not failures:
                return [*itertools.chain(*unfinished.values())]
            for config, failure in failures.items():
                del self._builds[config]
                self._record(config, failure.outcome, detail=failure.detail)
                if failure.outcome is Outcome.NOT_TIMED:
                    self._reason = failure.detail
            if not self._best and not self._reason:
                self._replace(len(failures))
        return []

    def _collect(self, config: Config) -> BuildFailure | None:
        """Keep a candidate whose builds have ended, or return what is wrong with it."""
        assert self._plan is not None
        results = [build.result() for build in self._builds[config]]
        if failure := next((each for each in results if isinstance(each, BuildFailure)), None):
            return failure
        assert isinstance(results[0], Resources)
        if why := misfit(results[0], self._task.target.chip):
            return BuildFailure(Outcome.TOO_BIG, why)
        self._built[config] = self._rendered[config, self._plan.problem].as_built(results)
        return None

    def _replace(self, count: int) -> None:
        """The same configs are tried in whatever order their builds end."""
        count = min(count, self._replacements_left)
        self._replacements_left -= count
        self._submit(self._task.configs, count)

    def _try_contest(self, plan: Plan[Any]) -> bool:
        try:
            with settings.without_tunable_search(plan.problem != self.problem):
                self._contest(self._task.operands_type(plan, self._runtime.device))
        except (RuntimeError, MemoryError) as error:
            if memory.is_out_of_memory(error):
                return False
            raise
        self._builds = {}
        return True

    def _contest(self, operands: Operands[Any]) -> None:
        """Race the new candidates that are right against the libraries and the best so far."""
        launches: dict[Entrant, Callable[[], object]] = {}

        def enter(entrant: Entrant) -> None:
            # The first library to pass a check that uses none is the reference for the rest.
            references = [name for name in self._libraries if name in launches]
            if not isinstance(entrant, str | None):
                if (launch := self._load(entrant, operands)) is None:
                    return
            else:
                launch = functools.partial(operands.library, entrant)
                if not operands.checks_library:
                    launch()
                    launches[entrant] = launch
                    return
            with settings.without_tunable_search(bool(references)):  # they compute slices
                fault = operands.wrong_answer(launch, references)
            if fault:
                self._record(entrant, Outcome.WRONG, detail=fault)
            else:
                launches[entrant] = launch

        def try_to_enter(entrant: Entrant) -> None:
            try:
                enter(entrant)
            except Exception as raised:
                self._runtime.forget_error()
                if entrant in self._builds and self._runtime.has_crashed():
                    raise KernelFault(
                        f"the candidate {entrant} for {self.problem} crashed the GPU, which this "
                        "process can no longer use. Run the program again: the tuner will leave "
                        "that candidate out. Please report this message."
                    ) from raised
                # Triton 3.8's launcher for AMD sets its error but returns, which Python wraps.
                error = (isinstance(raised, SystemError) and raised.__cause__) or raised
                if memory.is_out_of_memory(error):
                    raise error from None
                self._record(entrant, Outcome.FAILED, detail=f"{type(error).__name__}: {error}")

        for library in self._libraries:
            try_to_enter(library)
        if self._best:
            if (incumbent := self._load(self._best, operands)) is None:
                return
            launches[self._best] = incumbent
        for config in self._builds:
            if self._out_of_time():
                self._reason = _OUT_OF_TIME
                self._record(config, Outcome.NOT_TIMED, detail=_OUT_OF_TIME)
            else:
                with self.suspects.running(config):
                    try_to_enter(config)
        if launches:
            self._timed = operands.problem
            stopwatch = self._runtime.stopwatch(operands.flush)
            times = race(
                stopwatch, launches, libraries=self._libraries, out_of_time=self._out_of_time
            )
            self._judge(times, self._least_seconds(operands.problem))
            if self._out_of_time():
                self._reason = _OUT_OF_TIME

    def _load(self, config: Config, operands: Operands[Any]) -> Callable[[], object] | None:
        """The kernel is built and fits, so a failure here is the machine's: no C compiler, say."""
        try:
            return self._built[config].load(self._runtime, operands)
        except Exception as error:
            self._runtime.forget_error()
            if memory.is_out_of_memory(error):
                raise
            self._reason = f"a kernel could not be loaded: {type(error).__name__}: {error}"
            if config != self._best:
                self._record(config, Outcome.NOT_TIMED, detail=self._reason)
            return None

    def _least_seconds(self, timed: Problem) -> float:
        """A time that no right kernel can beat: that of the arithmetic, or of the stores."""
        target = self._task.target
        storing = target.uncached(timed.output_bytes) / (target.bandwidth_gbs * 1e9)
        computing = timed.flops / target.peak_flops(self._task.arithmetic())
        return max(computing, storing) / _CLOCK_HEADROOM

    def _judge(self, times: dict[Entrant, float], least: float) -> None:
        quickest = min((times[name] for name in self._libraries if name in times), default=least)
        if quickest < least:  # then it is our figures for the card that are off
            least = quickest / 2
        plausible = {}
        for entrant, seconds in times.items():
            if seconds < least:
                detail = f"the hardware needs at least {least * 1e6:.1f} us"
                self._record(entrant, Outcome.TOO_FAST, seconds, detail)
                continue
            self._record(entrant, Outcome.TIMED, seconds)
            if not isinstance(entrant, str | None):
                plausible[entrant] = seconds
        self._best = min(plausible, key=plausible.__getitem__, default=None)

    def _record(
        self, entrant: Entrant, outcome: Outcome, seconds: float | None = None, detail: str = ""
    ) -> None:
        config, library = (None, entrant) if isinstance(entrant, str | None) else (entrant, None)
        self._trials[entrant] = Trial(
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
            effort=self._task.options.tune,
            status=status,
            trials=tuple(self._trials.values()),
            created=time.time(),
            reason=reason,
            timed_problem="" if timed == self.problem else str(timed),
            work_fraction=timed.flops / self.problem.flops,
            run=run,
        )
