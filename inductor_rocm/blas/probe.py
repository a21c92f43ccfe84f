"""Find out which libraries work on a GPU, in a process that may abort or hang in our place."""

from __future__ import annotations

import contextlib
import json
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

import torch

from inductor_rocm.blas import checks
from inductor_rocm.compat.gpu import says_out_of_memory
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.processes import python_environment

COMMAND = [sys.executable, "-m", checks.__name__]
CHECK_TIMEOUT_SECONDS = 60.0  # a library loads its kernels from disk in a second or two
_START_TIMEOUT_SECONDS = 120.0
_EXIT_TIMEOUT_SECONDS = 10.0
_LEAST_FREE_BYTES = 320 * MIB  # with less, a sound library may fail without saying why


class Inconclusive(Exception):
    """The probe failed through no fault of a library's."""


def faults(
    device: torch.device, dtype: str, routes: Sequence[str], preferred: str, deadline: float
) -> dict[str, str]:
    """Return what is wrong with each route, or "". `deadline` is on the monotonic clock."""
    found: dict[str, str] = {}
    while remaining := [route for route in routes if route not in found]:
        request = {"device": str(device), "dtype": dtype, "routes": remaining}
        with _started(request | {"preferred": preferred}) as child:
            child.await_ready(deadline)
            for route in remaining:
                found[route] = child.await_fault(deadline)
                if says_out_of_memory(found[route]):
                    raise Inconclusive("it ran out of memory")
                if found[route]:
                    break
    return found


@contextlib.contextmanager
def _started(request: dict[str, Any]) -> Iterator[_Child]:
    with contextlib.ExitStack() as stack:
        try:
            log = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [*COMMAND, json.dumps(request)],
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                # TunableOp would ignore the switch, and write to the user's file of results.
                env=python_environment() | {"PYTORCH_TUNABLEOP_ENABLED": "0"},
            )
        except OSError as error:
            raise Inconclusive(f"its process could not be started: {error}") from None
        child = _Child(process, log)
        stack.callback(child.stop)
        yield child


class _Child:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process, self._log = process, log

    def await_ready(self, deadline: float) -> None:
        try:
            free = self._reply(_START_TIMEOUT_SECONDS, deadline)["free"]
        except (TimeoutError, EOFError) as error:
            raise Inconclusive(f"its process did not start: {error}") from None
        if free is not None and free < _LEAST_FREE_BYTES:
            raise Inconclusive("the GPU had too little free memory")

    def await_fault(self, deadline: float) -> str:
        try:
            return self._reply(CHECK_TIMEOUT_SECONDS, deadline)["fault"]
        except TimeoutError as error:
            return f"it hung ({error})"
        except EOFError as error:
            if self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):
                raise Inconclusive("its process was killed") from None
            return f"it ended its process ({error})"

    def _reply(self, timeout: float, deadline: float) -> dict[str, Any]:
        assert self._process.stdout is not None
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        give_up = time.monotonic() + timeout
        while waiting.poll(1000 * max(min(give_up, deadline) - time.monotonic(), 0)):
            if not (line := self._process.stdout.readline()):
                raise EOFError(self._ending())
            if line.startswith(b'{"'):  # an import may print before the replies are set apart
                return json.loads(line)
        if deadline < give_up:
            raise Inconclusive("the time budget ran out")
        raise TimeoutError(f"no answer in {timeout:g} s")

    def stop(self) -> None:
        """Wait until the GPU has its memory back, unless the process is stuck in the driver."""
        assert self._process.stdout is not None
        self._process.kill()
        self._process.stdout.close()
        self._status()

    def _status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        return self._process.returncode

    def _ending(self) -> str:
        if (status := self._status()) is None:
            return "it stopped answering"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        # rocBLAS follows its error with a list of the files that it does have.
        words = [line.strip() for line in lines if "error" in line.lower()][-1:] or lines[-1:]
        how = f"exit status {status}" if status >= 0 else str(signal.strsignal(-status))
        return ": ".join([how, *words])
