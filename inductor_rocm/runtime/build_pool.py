"""Call compilers in processes that may abort or hang without taking us along."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from inductor_rocm.cache.entry import Outcome
from inductor_rocm.runtime import build_worker
from inductor_rocm.runtime.processes import Child, Message, python_command
from inductor_rocm.support.fingerprint import codegen_environment

T = TypeVar("T")

_START_TIMEOUT_SECONDS = 120.0


class BuildFailure(NamedTuple):
    outcome: Outcome
    detail: str


class _Idle(NamedTuple):
    """A process that is kept for the next build, as starting one takes up to a second."""

    child: Child
    owner: int  # after a fork, it is the parent's
    environment: Mapping[str, str]
    since: float


_idle: list[_Idle] = []


class BuildPool:
    """Each thread that calls `run` gets a process, which is new or was idle."""

    def __init__(self) -> None:
        self._lock, self._is_closed = threading.Lock(), False
        self._busy: set[Child] = set()

    def close(self) -> None:
        """Abandon the calls that are under way, and any that follow."""
        with self._lock:
            self._is_closed = True
            for child in self._busy:
                child.kill()

    def run(
        self,
        call: Callable[[], T],
        seconds: float,
        *,
        variables: Mapping[str, str] | None = None,
        warm_up: Callable[[], object] = tuple,
    ) -> T | BuildFailure:
        """Return what `call` does there. The time that `warm_up` takes is not charged to it."""
        child, environment = _reusable_child(), codegen_environment()

        def ask(child: Child, function: Callable[[], object], seconds: float) -> Message:
            with self._waiting_for(child):
                child.send({"call": pickle.dumps(function).hex(), "variables": variables or {}})
                return child.receive(seconds)

        try:
            if child is None:
                child = Child(python_command(build_worker.__name__), own_group=True)
                with self._waiting_for(child):
                    child.receive(_START_TIMEOUT_SECONDS)
            ask(child, warm_up, _START_TIMEOUT_SECONDS)
        except (OSError, EOFError) as error:  # no fault of the kernel's
            return BuildFailure(Outcome.NOT_TIMED, f"no build process could be started: {error}")
        try:
            reply = ask(child, call, seconds)
        except TimeoutError:
            return BuildFailure(Outcome.HUNG, f"not built after {seconds:g} s")
        except EOFError as error:
            # The system kills a process when the host is short of memory, whatever it was building.
            outcome = Outcome.NOT_TIMED if child.was_killed else Outcome.CRASHED
            return BuildFailure(outcome, str(error))
        if reply.get("spoilt"):
            child.stop()
        else:
            _idle.append(_Idle(child, os.getpid(), environment, time.monotonic()))
        if "result" in reply:
            return pickle.loads(bytes.fromhex(reply["result"]))
        outcome = Outcome.NOT_TIMED if reply["transient"] else Outcome.FAILED
        return BuildFailure(outcome, f"{reply['error']}: {reply['message']}")

    @contextlib.contextmanager
    def _waiting_for(self, child: Child) -> Iterator[None]:
        """Closing the pool kills the child, and whatever ends the block early stops it."""
        with self._lock:
            self._busy.add(child)
            if self._is_closed:
                child.kill()
        try:
            yield
        except BaseException:
            child.stop()
            raise
        finally:
            with self._lock:
                self._busy.remove(child)


def _idle_children() -> Iterator[_Idle]:
    with contextlib.suppress(IndexError):
        while idle := _idle.pop():
            if idle.owner == os.getpid():
                yield idle


def _reusable_child() -> Child | None:
    for child, _, environment, since in _idle_children():
        about_to_exit = time.monotonic() - since > build_worker.IDLE_SECONDS * 0.9
        if child.is_alive and not about_to_exit and environment == codegen_environment():
            return child
        child.stop()
    return None


@atexit.register
def stop_idle_workers() -> None:
    for idle in _idle_children():
        idle.child.stop()
