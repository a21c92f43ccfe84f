"""Build candidates in parallel, in processes that may abort or hang without taking us along."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from inductor_rocm.autotune import worker
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.cache.entry import Outcome
from inductor_rocm.compat import triton_build
from inductor_rocm.compat.triton_build import KernelSpec, Resources
from inductor_rocm.fingerprint import codegen_environment
from inductor_rocm.processes import python_command, python_environment

BUILD_TIMEOUT_SECONDS = 60.0  # a GEMM builds in a second or two
_START_TIMEOUT_SECONDS = 120.0
_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class BuildFailure:
    outcome: Outcome
    detail: str


class Builder:
    """Runs up to `processes` builds at once. Leaving the `with` block abandons the rest."""

    def __init__(self, processes: int) -> None:
        self._threads = ThreadPoolExecutor(processes, thread_name_prefix="inductor_rocm_build")
        self._closed = threading.Event()

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def submit(self, spec: KernelSpec | HipSpec) -> Future[Resources | BuildFailure]:
        """Start a build. If it succeeds, the kernel is in its compiler's disk cache."""
        request: dict[str, Any] = {"cache": triton_build.cache_directory()}
        if isinstance(spec, HipSpec):
            request["hip"] = spec.to_text()
        else:
            request["triton"] = dataclasses.asdict(spec)
        return self._threads.submit(self._build, request)

    def _build(self, request: dict[str, Any]) -> Resources | BuildFailure:
        try:
            process = _Worker.take(self._closed)
        except (OSError, EOFError) as error:  # no fault of the candidate's
            return BuildFailure(Outcome.NOT_TIMED, f"no build process could be started: {error}")
        try:
            reply = process.ask(request, self._closed)
        except TimeoutError:
            process.stop()
            return BuildFailure(Outcome.HUNG, f"not built after {BUILD_TIMEOUT_SECONDS:g} s")
        except (OSError, EOFError):
            how, killed = process.stop()
            # The system kills a process when the host is short of memory, whatever it was building.
            return BuildFailure(Outcome.NOT_TIMED if killed else Outcome.CRASHED, how)
        process.release()
        if "error" not in reply:
            return Resources(**reply)
        outcome = Outcome.NOT_TIMED if reply["transient"] else Outcome.FAILED
        return BuildFailure(outcome, reply["error"])


class _Worker:
    """One build process. Idle ones are kept for the next graph, as starting takes a second."""

    _idle: list[_Worker] = []  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._environment = codegen_environment()
        self._owner = os.getpid()
        self._idle_since = 0.0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(worker.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=python_environment(),
            start_new_session=True,  # so that the assembler it starts can be stopped with it
        )

    @classmethod
    def take(cls, closed: threading.Event) -> _Worker:
        while process := cls._pop_idle():
            if process._is_fresh():
                return process
            process.stop()
        process = cls()
        try:
            process._reply(_START_TIMEOUT_SECONDS, closed)
        except (OSError, EOFError):
            raise EOFError(process.stop()[0]) from None
        return process

    @classmethod
    def _pop_idle(cls) -> _Worker | None:
        with cls._lock:
            cls._idle[:] = [
                idle for idle in cls._idle if idle._owner == os.getpid()
            ]  # after a fork
            return cls._idle.pop() if cls._idle else None

    def _is_fresh(self) -> bool:
        about_to_exit = time.monotonic() - self._idle_since > worker.IDLE_SECONDS * 0.9
        alive = self._process.poll() is None
        return alive and not about_to_exit and self._environment == codegen_environment()

    def release(self) -> None:
        self._idle_since = time.monotonic()
        with self._lock:
            self._idle.append(self)

    def ask(self, request: dict[str, Any], closed: threading.Event) -> dict[str, Any]:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        return self._reply(BUILD_TIMEOUT_SECONDS, closed)

    def _reply(self, timeout: float, closed: threading.Event) -> dict[str, Any]:
        assert self._process.stdout is not None
        deadline = time.monotonic() + timeout
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        while not waiting.poll(_POLL_SECONDS * 1000):
            if closed.is_set() or time.monotonic() > deadline:
                raise TimeoutError
        if not (line := self._process.stdout.readline()).endswith(b"\n"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            raise EOFError
        return json.loads(line)

    def stop(self) -> tuple[str, bool]:
        """End the process. Return how it ended, with its last words, and whether it was killed."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError), self._process:  # closes the pipes, and waits
            pass
        status = self._process.wait()
        with self._log as log:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = f"exit status {status}" if status >= 0 else str(signal.strsignal(-status))
        return ": ".join([ending, *last_words]), status == -signal.SIGKILL


@atexit.register
def stop_idle_workers() -> None:
    while process := _Worker._pop_idle():
        process.stop()
