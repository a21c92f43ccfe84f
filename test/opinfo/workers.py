"""Long-lived processes that run jobs, and are replaced when one crashes or hangs."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for the result of a job that took its worker with it."""

    timed_out: bool
    reason: str


def run_jobs(function, jobs, *, workers, timeout, start_method="fork"):
    """Yield each job of the deque `jobs` with its result. The caller may add jobs meanwhile."""
    context = multiprocessing.get_context(start_method)
    idle, busy = [], {}
    try:
        while jobs or busy:
            while jobs and len(busy) < workers:
                worker = idle.pop() if idle else _Worker(context, function)
                worker.start(jobs.popleft(), timeout)
                busy[worker.pipe] = worker
            soonest = min(worker.deadline for worker in busy.values())
            ready = wait(list(busy), timeout=max(0, soonest - time.monotonic()))
            for worker in list(busy.values()):
                if worker.pipe in ready or worker.deadline <= time.monotonic():
                    result = busy.pop(worker.pipe).result()
                    if not isinstance(result, Lost):
                        idle.append(worker)
                    yield worker.job, result
    finally:
        for worker in [*idle, *busy.values()]:
            worker.end()


class _Worker:
    def __init__(self, context, function):
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, function))
        self._process.start()
        theirs.close()

    def start(self, job, timeout):
        self.job, self._timeout, self.deadline = job, timeout, time.monotonic() + timeout
        with contextlib.suppress(ConnectionError):  # `result` reports a worker that is gone
            self.pipe.send(job)

    def result(self):
        if not self.pipe.poll():
            self.end()
            return Lost(timed_out=True, reason=f"no answer in {self._timeout:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=10)
            code = self.end()
            reason = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return Lost(timed_out=False, reason=reason)

    def end(self):
        with contextlib.suppress(ProcessLookupError):  # the group has any compiler that it started
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()
        return self._process.exitcode


def _serve(pipe, function):
    os.setpgid(0, 0)
    parent = multiprocessing.parent_process().sentinel
    while parent not in wait([pipe, parent]):
        pipe.send(function(pipe.recv()))
