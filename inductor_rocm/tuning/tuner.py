"""Answer from the cache where it can, and otherwise tune a graph's problems as one batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psutil

from inductor_rocm.cache import families
from inductor_rocm.cache.entry import Entry, Key, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.cache.suspects import Suspects
from inductor_rocm.options import Options
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.support.environment import redacted
from inductor_rocm.support.fingerprint import digest
from inductor_rocm.tuning.builder import (
    Build,
    Builder,
    Spec,
    Submit,
    await_any,
    ranks_on_host,
    share_of_processes,
)
from inductor_rocm.tuning.job import Job
from inductor_rocm.tuning.keys import cache_key
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.standalone import Candidate
from inductor_rocm.tuning.task import AnyTask
from inductor_rocm.tuning.vendor import call, health
from inductor_rocm.tuning.vendor.prober import Prober

log = logging.getLogger(__name__)

_LOCK_PATIENCE_SECONDS = 600.0  # after this we take the lock's holder to be stuck, and tune too
_LOCK_GRACE_SECONDS = 2.0  # another rank with the same time budget is about to write its result


class Tuner:
    """Serves one graph, and spends at most `options.time_budget` on it."""

    def __init__(self, options: Options, store: Store) -> None:
        self._options, self._store = options, store
        self._seconds_left = math.inf if options.time_budget is None else options.time_budget
        self._deadline: float | None = None  # while time is being spent
        self._results: dict[Key, Entry] = {}
        self._rivals_may_change = False
        # What has been started early.
        self._early = contextlib.ExitStack()
        self._builder: Builder | None = None
        self._inquiry: health.Inquiry | None = None
        self._foreseen: set[Key] = set()
        self._rendered: dict[tuple[Problem, Runtime], dict[Any, Candidate]] = {}

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """`start_probe` and `foresee` may be called in this block. Their processes end with it."""
        try:
            with self._early:
                yield
                self._await_probe()  # or the next run would start it again
        finally:
            self._builder = self._inquiry = None

    def start_probe(self, runtime: Runtime, dtype: str, more: Sequence[str]) -> None:
        """Ranks do not, since they probe once between them."""
        if runtime.has_clock and ranks_on_host() == 1:
            with self._spending() as deadline:
                prober = Prober(self._options, self._store, runtime, deadline)
                self._inquiry = prober.begin(dtype, more)
            if self._inquiry:
                self._early.callback(self._inquiry.abandon)
                if self._options.tune != "off":  # with no probe on record, nothing is tuned yet
                    self._started_builder(runtime)

    def _await_probe(self) -> None:
        """Its process must have left the GPU before memory is planned, or anything is timed."""
        inquiry, self._inquiry = self._inquiry, None
        if inquiry:
            with self._spending() as deadline:
                inquiry.health(deadline)
            inquiry.abandon()

    def foresee(self, tasks: Iterable[AnyTask]) -> bool:
        """Start building for those that have yet to be tuned, and return whether there are any."""
        with self._spending() as deadline:
            keyed = ((self.key(task), task) for task in tasks if task.has_kernel)
            due = {key: task for key, task in keyed if not self._looks_tuned(key, task)}
            for key in due:
                if key not in self._foreseen:
                    build = functools.partial(self._build_early, due[key].runtime)
                    self._job(key, due[key], build, deadline)
            self._foreseen.update(due)
        return bool(due)

    def _looks_tuned(self, key: Key, task: AnyTask) -> bool:
        """Unlike `_cached`, this never waits for a probe."""
        if key in self._results or key in self._foreseen:
            return key in self._results
        entry = self._stored(key, task) or self._borrowed(key, task)
        return entry is not None and self._is_thorough(entry)

    def _build_early(self, runtime: Runtime, spec: Spec) -> Build:
        return self._started_builder(runtime).foresee(spec)

    def _started_builder(self, runtime: Runtime) -> Builder:
        if self._builder is None:
            self._builder = self._early.enter_context(_new_builder(runtime))
            self._builder.warm_up()
        return self._builder

    @property
    def is_provisional(self) -> bool:
        """Whether some result falls short of what was asked for."""
        return self._rivals_may_change or not all(map(self._is_thorough, self._results.values()))

    def state(self) -> object:
        """What its answers depend on, besides the options. A cached graph relies on that."""
        return self._store.generation(), call.switches(), health.circumstances()

    def key(self, task: AnyTask) -> Key:
        return cache_key(task)

    def rivals(self, task: AnyTask) -> Rivals:
        """Return the library calls that may compute the task's problem."""
        return self.probed(task.rivals, task.runtime)

    def probed(self, ask: Callable[[Prober], Rivals], runtime: Runtime) -> Rivals:
        """Answer a question about the libraries, which may take a probe."""
        if not runtime.has_clock:  # then there is no GPU to ask
            return Rivals.own("the vendor's library")
        self._await_probe()
        with self._spending() as deadline:
            rivals = ask(Prober(self._options, self._store, runtime, deadline))
        self._rivals_may_change |= rivals.is_provisional
        return rivals

    @contextlib.contextmanager
    def _spending(self) -> Iterator[float]:
        """Charge the block to the time budget, and yield the moment at which that ends."""
        if self._deadline is not None:
            yield self._deadline
            return
        self._deadline = time.monotonic() + self._seconds_left
        try:
            yield self._deadline
        finally:
            self._seconds_left, self._deadline = max(self._deadline - time.monotonic(), 0), None

    def result(self, task: AnyTask, upcoming: Iterable[Problem] = ()) -> Entry:
        """Return what is known of a problem. If it has to be tuned, so are the `upcoming` ones."""
        key = self.key(task)
        if entry := self._results.get(key):
            return entry

        with self._spending() as deadline, contextlib.ExitStack() as locks:
            if entry := self._cached(key, task):
                return self._results.setdefault(key, entry)
            # A rank waits for a problem only while it holds no lock, so ranks cannot deadlock.
            patience = min(self._seconds_left + _LOCK_GRACE_SECONDS, _LOCK_PATIENCE_SECONDS)
            locks.enter_context(self._store.lock(key, timeout=patience))
            if entry := self._cached(key, task):
                return self._results.setdefault(key, entry)
            batch = {key: task}
            for other in map(task.about, _as_far_as_known(upcoming)):
                other_key = self.key(other)
                if other_key in batch or other_key in self._results or not other.has_kernel:
                    continue
                is_ours = locks.enter_context(self._store.lock(other_key, timeout=0))
                if is_ours and not self._cached(other_key, other):
                    batch[other_key] = other
            builder = self._builder or locks.enter_context(_new_builder(task.runtime))
            self._tune(batch, builder, deadline)
        return self._results[key]

    def _stored(self, key: Key, task: AnyTask) -> Entry | None:
        """The cache's entry, unless its best config is not one that we would offer this chip."""
        entry = self._store.get(key)
        return None if entry and entry.best and entry.best.config not in task.configs else entry

    def _cached(self, key: Key, task: AnyTask) -> Entry | None:
        """The stored entry, unless this run should try for a better one."""
        entry = self._stored(key, task)
        if entry is None:
            return self._borrowed(key, task)
        if entry.run and entry.run == _distributed_run():
            return entry  # ranks must agree, however little the first of them could afford
        if not self._is_thorough(entry):
            return None
        libraries = self.rivals(task).names
        untried = {*libraries} - {trial.library for trial in entry.libraries}
        if untried and (entry.best or len(libraries) > 1):
            return None  # it was tuned where a library was broken, or could not be probed
        if entry.status is Status.REDUCED:
            available = task.runtime.available_bytes(self._options.memory_budget)
            plan = task.plan(available - task.workspace_bytes)
            if plan and plan.problem == task.problem:
                return None
        return entry

    def _borrowed(self, key: Key, task: AnyTask) -> Entry | None:
        """The entry of a problem of another size, where that is good enough for a quick tuning."""
        for name, relative_size in task.nearby() if self._options.tune != "full" else ():
            entry = self._stored(dataclasses.replace(key, problem=name), task)
            if entry and entry.best and self._is_thorough(entry):
                return dataclasses.replace(entry, work_fraction=entry.work_fraction * relative_size)
        return None

    def _is_thorough(self, entry: Entry) -> bool:
        searched_enough = entry.effort == "full" or self._options.tune != "full"
        return searched_enough and entry.status in (Status.COMPLETE, Status.REDUCED)

    def _relative(self, key: Key, task: AnyTask) -> Entry | None:
        """The entry of a problem of nearly the same length, which narrows a quick search."""
        family = self._options.tune != "full" and task.family()
        entry = families.load(self._store, key, family) if family else None
        return entry if entry and entry.status is Status.COMPLETE else None

    def _job(self, key: Key, task: AnyTask, build: Submit, deadline: float) -> Job:
        earlier = self._stored(key, task)
        faults = [trial for trial in earlier.trials if trial.is_fault] if earlier else []
        rendered = self._rendered.setdefault((task.problem, task.runtime), {})
        suspects = Suspects(self._store, key)
        return Job(task, faults, suspects, build, deadline, self._relative(key, task), rendered)

    def _tune(self, batch: dict[Key, AnyTask], builder: Builder, deadline: float) -> None:
        self._await_probe()
        earlier = {key: self._stored(key, task) for key, task in batch.items()}
        jobs = {key: self._job(key, task, builder.submit, deadline) for key, task in batch.items()}

        # Any further probe runs now: while the candidates build, and before their memory is taken.
        libraries = {key: self.rivals(task).names for key, task in batch.items()}
        try:
            for may_widen in (self._options.tune == "full", False):
                for key, job in _as_they_are_built(dict(jobs), deadline):
                    done = len(batch) - len(jobs)
                    _show(f"inductor_rocm: tuned {done} of {len(batch)}, now {job.problem}")
                    job.measure(libraries[key])
                    if may_widen:
                        job.widen()
                    if not job.waiting:
                        self._keep(jobs.pop(key).entry(key, _distributed_run()), earlier[key])
                        job.suspects.forget()
                        if (family := batch[key].family()) and not self._relative(key, batch[key]):
                            families.save(self._store, key, family)
        finally:
            _show("")

    def _keep(self, entry: Entry, earlier: Entry | None) -> None:
        if entry.reason:
            reason = redacted(entry.reason)
            log.info("%s: %s, because %s", entry.key.problem, entry.status.value, reason)
        if earlier and earlier.status.merit > entry.status.merit:
            tried = {trial.candidate for trial in earlier.trials}
            faults = [t for t in entry.trials if t.is_fault and t.candidate not in tried]
            entry = dataclasses.replace(earlier, trials=(*earlier.trials, *faults), run=entry.run)
        self._results[entry.key] = entry
        self._store.put(entry)


def _as_far_as_known(upcoming: Iterable[Problem]) -> Iterable[Problem]:
    """They are guessed from ops that are not lowered yet, and only time is at stake."""
    known: dict[Problem, None] = {}
    try:
        for problem in upcoming:
            known[problem] = None
    except Exception:
        log.info("the graph's later problems could not be foreseen", exc_info=True)
    return known


def _new_builder(runtime: Runtime) -> Builder:
    return Builder(share_of_processes(), for_launching=runtime.device.type != "cpu")


def _as_they_are_built(jobs: dict[Key, Job], deadline: float) -> Iterator[tuple[Key, Job]]:
    """Each is timed while the others build, and none waits its turn to replace a failed build."""
    while jobs:
        unfinished = {key: job.take_in_builds() for key, job in jobs.items()}
        if ready := [key for key in jobs if not unfinished[key]]:
            yield ready[0], jobs.pop(ready[0])
        else:
            await_any(itertools.chain(*unfinished.values()), deadline)


def _show(progress: str) -> None:
    """One line on a terminal, which replaces the last, and silence anywhere else."""
    if sys.stderr and sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        # Spaces erase the last, since an older console on Windows prints an escape code as it is.
        print(f"\r{' ' * width}\r{progress[:width]}", end="", file=sys.stderr, flush=True)


def _distributed_run() -> str:
    """Name this process's `torchrun` launch. Its ranks on a host share a parent."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    # A restarted container repeats the id, the host name and the parent's number, but not its age.
    started = None
    with contextlib.suppress(psutil.Error):
        # Counted from the boot, since the clock may be set between two ranks' readings.
        started = round(psutil.Process(os.getppid()).create_time() - psutil.boot_time(), 2)
    return digest(os.environ["TORCHELASTIC_RUN_ID"], platform.node(), os.getppid(), started)
