"""Which kernel computes a problem: by the clock on a GPU, and by rank where there is none."""

from __future__ import annotations

import functools
import logging
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_rocm.cache.entry import Config, Entry, Outcome, Status, Trial
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import settings
from inductor_rocm.errors import NotPackagedWarning, NoWorkingKernel
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options
from inductor_rocm.runtime.base import Runtime, RuntimeOf
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import AnyTask, task_for
from inductor_rocm.tuning.tuner import Tuner
from inductor_rocm.tuning.untimed import first_that_fits, instead_of_hip

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LibraryChoice:
    """The vendor library computes the problem."""

    reason: str
    library: str | None = None  # None leaves the choice to PyTorch, as stock Inductor does
    own_works: bool = True  # see `Rivals`


class Selector:
    """Serves one graph. It replaces a library only with a kernel that was faster, and right."""

    def __init__(self, options: Options, runtime: RuntimeOf, store: Store) -> None:
        self.options, self.runtime = options, runtime
        self.tuner = Tuner(options, store)
        self.launched: list[tuple[AnyTask, Config]] = []  # what the graph has been given
        # A model's layers repeat.
        self._by_rank: dict[object, Config] = {}
        self._tasks = functools.cache(functools.partial(task_for, options=options))

    def task(self, problem: Problem, runtime: Runtime) -> Any:
        """Equal problems share a task, which ranks its configs once."""
        return self._tasks(problem, runtime)

    def target(self, device: torch.device) -> Target | None:
        """The target for tensors on `device`, or None if we do not compile for it."""
        runtime = self.runtime(device)
        return runtime.target if runtime else None

    def is_timed(self, runtime: Runtime) -> bool:
        return runtime.has_clock and self.options.tune != "off"

    def timing(self, task: AnyTask, upcoming: Iterable[Problem] = ()) -> Entry | None:
        """What the clock says of a problem, or None where nothing is timed.

        If it has to be tuned, so are the `upcoming` problems of the same op.
        """
        is_timed = self.is_timed(task.runtime) and task.has_kernel
        return self.tuner.result(task, upcoming) if is_timed else None

    def _may_choose_library(self, task: AnyTask) -> bool:
        return task.runtime.has_libraries and task.library_allowed and not task.forces_hip

    def trusts_library(self, task: AnyTask) -> bool:
        """Whether a library gets the problem because nothing is timed."""
        is_open = not self.is_timed(task.runtime) and self._may_choose_library(task)
        return is_open and bool(self.tuner.rivals(task).names)

    def select(
        self, task: AnyTask, *, library_surcharge: float = 0.0, upcoming: Iterable[Problem] = ()
    ) -> Any:
        """Return our config, or the `LibraryChoice` to call instead.

        `library_surcharge` is the seconds of work that our kernel fuses and the library cannot.
        """
        entry, has_none = self.timing(task, upcoming), not task.has_kernel
        may_choose = self._may_choose_library(task)
        rivals = self.tuner.rivals(task) if may_choose or has_none else Rivals()
        choice: Config | LibraryChoice | None = None
        if entry is None and rivals.names:
            why = f"Triton cannot build for {task.target.arch}" if has_none else "tuning is off"
            choice = _library_choice(rivals, rivals.names[0], why)
        elif has_none:
            raise NoWorkingKernel(
                f"nothing can compute {task.problem}: Triton cannot build for {task.target.arch}, "
                f"and {rivals.note}. Install a PyTorch whose Triton can, or let a library serve."
            )
        elif entry and rivals.names:
            fuses = not entry.timed_problem  # otherwise its first output is checked, unfused
            choice = _with_library(entry, rivals, min(library_surcharge, math.inf if fuses else 0))
            if entry.timed_problem and settings.is_packaging():
                choice = _instead_of_unchecked(task, entry, rivals, choice)
        elif entry and task.forces_hip and not entry.best and _is_finished(entry):
            why = f"no HIP candidate for {task.problem} passed: {_faults(entry.trials)}"
            choice = instead_of_hip(task, why)
        choice = choice or self.best(task)
        log.info("%s: %s", task.problem, getattr(choice, "reason", choice))
        return choice

    def best(self, task: AnyTask, upcoming: Iterable[Problem] = ()) -> Any:
        """Return our best config, however fast a library is."""
        entry = self.timing(task, upcoming)
        if entry and entry.best:
            return entry.best.config
        return self._first_that_fits(task, _ruled_out(entry, task))

    def refitted(self, task: AnyTask, config: Config, variant: AnyTask) -> Any:
        """Return `config`, which is `task`'s best, unless it spills in `variant`.

        A variant has a factor or a term that tuning leaves out. Only AMD's builds show spills.
        """
        if variant is task or task.target.chip.backend != "hip":
            return config
        entry = self.timing(task)
        if not entry or not entry.best:
            by_rank = config, *task.shortlist.preferred
            return self._first_that_fits(variant, _ruled_out(entry, task), by_rank)
        passed = (t for t in entry.trials if t.config and t.seconds and not t.is_fault)
        by_time = [trial.config for trial in sorted(passed, key=lambda t: t.seconds or 0)]
        return self._first_that_fits(variant, among=(config, *filter(None, by_time)))

    def _first_that_fits(
        self, task: AnyTask, skip: frozenset[Any] = frozenset(), among: tuple[Config, ...] = ()
    ) -> Any:
        key = task.problem, task.runtime, skip, among
        if key not in self._by_rank:
            self._by_rank[key] = first_that_fits(task, skip, among)
        return self._by_rank[key]


def whole_seconds(entry: Entry | None) -> list[float]:
    """Our best time and the library's, for the whole problem. What was not timed is infinite."""
    if entry is None:
        return [math.inf, math.inf]
    trials = entry.best, entry.library
    return [t.seconds / entry.work_fraction if t and t.seconds else math.inf for t in trials]


def _is_finished(entry: Entry) -> bool:
    return entry.status in (Status.COMPLETE, Status.REDUCED)


def _with_library(entry: Entry, rivals: Rivals, surcharge: float) -> Config | LibraryChoice | None:
    """Return None if no library works. An imported entry may know of one that is broken here."""
    faulty = {trial.library for trial in entry.libraries if trial.is_fault}
    sound = [name for name in rivals.names if name not in faulty]
    if not sound:
        return None
    entry = replace(entry, trials=tuple(t for t in entry.trials if t.config or t.library in sound))
    if entry.library and (winner := entry.winner(surcharge)):
        return winner.config
    name = entry.library.library if entry.library else sound[0]
    return _library_choice(rivals, name, _why_library(entry, rivals))


def _instead_of_unchecked(task: AnyTask, entry: Entry, rivals: Rivals, choice: Any) -> Any:
    """A kernel that was tuned on a smaller problem needs a check that only Python can make."""
    library = entry.library
    if isinstance(choice, LibraryChoice) or not library or library.is_fault:
        return choice
    why = "it was tuned on a smaller problem, and a package cannot check it at its real size"
    message = f"AOTInductor's package leaves {task.problem} to a library: {why}. Free some memory."
    warnings.warn(message, NotPackagedWarning, stacklevel=1)
    return _library_choice(rivals, library.library, why)


def _library_choice(rivals: Rivals, name: str | None, why: str) -> LibraryChoice:
    note = f" ({rivals.note})" if rivals.note else ""
    return LibraryChoice(f"{rivals.titles[name]}{note}: {why}", name, rivals.own_works)


def _why_library(entry: Entry, rivals: Rivals) -> str:
    reasons = []
    library, best = entry.library, entry.best
    others = [trial for trial in (*entry.libraries, best) if trial and trial is not library]
    times = [
        f"{trial.seconds * 1e6:.1f} us for {trial.config or rivals.titles[trial.library]}"
        for trial in others
        if trial.seconds
    ]
    if library and library.seconds and times:
        where = " on a smaller problem" if entry.timed_problem else ""
        reasons.append(
            f"it took {library.seconds * 1e6:.1f} us against {' and '.join(times)}{where}"
        )
    if entry.status is Status.UNTIMED:
        reasons.append(f"not timed: {entry.reason}")
    elif best is None:
        reasons.append("none of our candidates passed; `inductor-rocm cache show` says why")
    return "; ".join(reasons) or "it was not timed against our kernel"


def _ruled_out(entry: Entry | None, task: AnyTask) -> frozenset[Config | None]:
    """What was not tried, or would only be slow, may still serve. What went wrong may not."""
    if entry is None:
        return frozenset()
    ours = [trial for trial in entry.trials if trial.config]
    faults = [trial for trial in ours if trial.is_fault and trial.outcome is not Outcome.TOO_BIG]
    # Where all configs spill none is run, and one that failed to build says little of the rest.
    outcomes = {trial.outcome for trial in ours}
    only_slow = Outcome.TOO_BIG in outcomes and not outcomes & {Outcome.WRONG, Outcome.TOO_FAST}
    if not faults or only_slow or not _is_finished(entry):
        return frozenset(trial.config for trial in faults)
    raise NoWorkingKernel(
        f"no candidate for {task.problem} passed on {task.target.product}: {_faults(faults)}. "
        "Leave `kernels` and `blas` at 'auto', so that a library can serve if one works here."
    )


def _faults(trials: Iterable[Trial]) -> str:
    return "; ".join(f"{t.config}: {t.outcome.value} ({t.detail})" for t in trials if t.config)
