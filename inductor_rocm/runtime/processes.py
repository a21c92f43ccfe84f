"""Helper processes that import what this one does, and may abort or hang in its place."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import psutil

# It would ignore PyTorch's choice of library, and write to the user's file of results.
NO_TUNABLE_OP = {"PYTORCH_TUNABLEOP_ENABLED": "0"}
_EXIT_TIMEOUT_SECONDS = 10.0
_CHUNK_BYTES = 2**16
# The statuses after SIGKILL, SIGTERM and SIGINT, and on Windows after Ctrl-C.
_ENDED_FROM_OUTSIDE = (-9, -signal.SIGTERM, -signal.SIGINT, 0xC000013A)
_TERMINATIONS = ("SIGTERM", "SIGHUP", "SIGBREAK")  # each system has two of them
# Python 3.10 has no `-P`.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module({!r}, run_name='__main__', alter_sys=True)"
)

Message = dict[str, Any]


def python_command(module: str) -> list[str]:
    """As `python -m`, but a file in the working directory cannot stand in for a module."""
    return [sys.executable, "-c", _RUN_MODULE.format(module)]


def python_environment() -> dict[str, str]:
    """The environment for a child interpreter, with this one's import path."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Child:
    """A process that reads and writes one JSON object a line. It answers through `replying`."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        own_group: bool = False,
    ) -> None:
        """With its `own_group`, the terminal's Ctrl-C does not reach it."""
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**python_environment(), **(variables or {})},
                start_new_session=own_group,
            )
            stack.pop_all()
        self._log_start, self._is_killed = 0, False
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Windows cannot wait for a pipe with a time limit.
        arguments = self._process.stdout, self._lines.put
        threading.Thread(target=_read_lines, args=arguments, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def was_killed(self) -> bool:
        """Whether it was ended from outside, as happens when the host is short of memory."""
        return self._is_killed or self._process.returncode in _ENDED_FROM_OUTSIDE

    def send(self, message: Message) -> None:
        assert self._process.stdin is not None
        self._log_start = os.fstat(self._log.fileno()).st_size
        unsent = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError):  # `receive` will say how it ended
            while unsent:
                unsent = unsent[self._process.stdin.write(unsent) :]

    def receive(self, seconds: float) -> Message:
        """Raises `TimeoutError`, or an `EOFError` that says how the process ended."""
        give_up = time.monotonic() + seconds
        while True:
            # Windows does not interrupt a wait for Ctrl-C, so none is long.
            patience = min(max(give_up - time.monotonic(), 0), 0.5)
            try:
                line = self._lines.get(timeout=patience)
            except queue.Empty:
                if patience:
                    continue
                raise TimeoutError(f"no answer in {seconds:g} s") from None
            if line is None:
                self._lines.put(None)
                raise EOFError(self._ending())
            if line.startswith(b'{"'):  # an import may print before the replies are set apart
                return json.loads(line)

    def kill(self) -> None:
        """End it and what it has started. Any thread may, to wake the one in `receive`."""
        descendants = []
        if self.is_alive:
            self._is_killed = True
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()

    def stop(self) -> None:
        """Wait until the GPU has its memory back, unless the process is stuck in the driver."""
        self.kill()
        for file in (self._process.stdin, self._log):
            assert file is not None
            file.close()
        self._status()

    def _status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        return self._process.returncode

    def _ending(self) -> str:
        if (status := self._status()) is None:
            return "it stopped answering"
        self._log.seek(self._log_start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        # rocBLAS follows its error with a list of files, and ROCm a fault with news of a core dump.
        causes = [line for line in lines if "error" in line.lower() or " fault" in line.lower()]
        return ": ".join([_described(status), *(line.strip() for line in (causes or lines)[-1:])])


def _described(status: int) -> str:
    if status < 0:
        return str(signal.strsignal(-status))
    return f"exit status {status}" if status < 256 else f"exception 0x{status:X}"  # Windows'


def _read_lines(pipe: IO[bytes], put: Callable[[bytes | None], None]) -> None:
    """Give each whole line, and then None. A buffered reader's lock would outlive a fork."""
    rest = b""
    with pipe:
        while chunk := pipe.read(_CHUNK_BYTES):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                put(line)
    put(None)


@contextlib.contextmanager
def replying() -> Iterator[Callable[[Message], None]]:
    """In a child, yield the function that replies. Whatever else is printed goes to the log."""
    _crash_quietly()
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        # An import may have printed half a line.
        yield lambda message: print(f"\n{json.dumps(message)}", file=replies)


def _crash_quietly() -> None:
    """Leave no core file, and on Windows open no dialog, which would wait for a click."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Turn a request to end into an exit, so that a hung child is not left holding the GPU."""
    with contextlib.ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in _TERMINATIONS):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one
                with contextlib.suppress(ValueError):  # only the main thread may
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
