"""Standard output and error that lose nothing in silence, whatever the disk, pipe or locale."""

from __future__ import annotations

import codecs
import contextlib
import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from inductor_rocm.errors import OutputFailed

_ESCAPE = "inductor-rocm-escape"


class _Sink(io.RawIOBase):
    """Remembers the first write that fails, and drops the rest.

    So no library can swallow the failure, and a command that is under way is not left half done.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._file: io.RawIOBase | None = None
        self.fault: OSError | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        while self.fault is None:
            try:
                if (count := self._opened().write(data)) is not None:
                    return count
                # Another program has made a shared pipe non-blocking.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.fault = error
        return len(data)

    def _opened(self) -> io.RawIOBase:
        """For a console on Windows this gives an object that writes text in any code page."""
        if self._descriptor < 0:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        if self._file is None:
            self._file = open(self._descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        return self._file


def _escape(error: Any) -> tuple[str | bytes, int]:
    """Give a path back its own bytes, and spell out whatever else the encoding lacks."""
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.lookup_error("backslashreplace")(error)


codecs.register_error(_ESCAPE, _escape)


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """Raise OutputFailed at the end of the block if any of its output was lost."""
    stream, sink = _replacement(sys.stdout)
    try:
        with contextlib.redirect_stdout(stream):
            yield
    except SystemExit as stop:  # as after --help
        if not stop.code:
            _require_written(stream, sink)
        raise
    else:
        _require_written(stream, sink)
    finally:
        if sink:
            stream.flush()


def forgiving_stderr() -> contextlib.AbstractContextManager[object]:
    """A message that cannot be written must not change the exit status."""
    return contextlib.redirect_stderr(_replacement(sys.stderr)[0])


def _require_written(stream: TextIO, sink: _Sink | None) -> None:
    stream.flush()
    if sink and sink.fault:
        raise OutputFailed(
            f"cannot write to standard output: {sink.fault.strerror}. The output is incomplete."
        )


def _replacement(stream: TextIO | None) -> tuple[TextIO, _Sink | None]:
    """Always buffered: under PYTHONUNBUFFERED, Python takes part of a write for the whole."""
    try:
        sink = _Sink(-1 if stream is None else stream.fileno())  # None was closed at the start
    except (AttributeError, OSError):  # the caller collects the output in memory
        assert stream is not None
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
        return stream, None
    if stream is not None:
        stream.flush()
    encoding = getattr(stream, "encoding", None)
    errors = _ESCAPE if getattr(stream, "errors", "") == "surrogateescape" else "backslashreplace"
    return io.TextIOWrapper(io.BufferedWriter(sink), encoding, errors, line_buffering=True), sink
