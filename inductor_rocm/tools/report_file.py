"""The file that a command's report for a bug is kept in."""

from __future__ import annotations

import itertools
import json
import os
import sys
from typing import Any, Protocol

from inductor_rocm.cache.destinations import Destination
from inductor_rocm.cache.errors import WouldOverwrite
from inductor_rocm.cache.files import read_at_most, write_atomically
from inductor_rocm.errors import InvalidValue

_MAX_BYTES = 16 * 2**20  # far more than a report of every check


class Report(Protocol):
    def to_json(self) -> str: ...


class ReportFile:
    """It is written whole and to the disk each time, since a GPU's fault can freeze the machine.

    It replaces nothing but an earlier report, of which it keeps a copy.
    """

    def __init__(self, name: str, kind: str) -> None:
        """`kind` is the `format` of the command's reports."""
        self.path, self._kind = name, kind
        self.fault = ""  # why the last `update` failed
        self._destination = Destination(name)
        self._written: bytes | None = None
        try:
            self._is_discarded = self._destination.descriptor() is None and (
                self._destination.path == Destination(os.devnull).path
            )
            if not self._is_discarded:
                self._earlier_report()
        except OSError as error:
            raise InvalidValue(self._describe(error)) from None

    def create(self, report: Report) -> None:
        self.update(report)
        if self.fault:
            raise InvalidValue(self.fault)

    def update(self, report: Report) -> None:
        """A disk that fills up must not cost the results."""
        try:
            if not self._is_discarded:
                self._write(f"{report.to_json()}\n".encode())
            self.fault = ""
        except OSError as error:
            self.fault = self._describe(error)
        except (InvalidValue, WouldOverwrite) as error:  # something has taken its place
            self.fault = str(error)

    def _write(self, content: bytes) -> None:
        earlier = self._earlier_report()
        if earlier and earlier != self._written and os.access(self._destination.path, os.W_OK):
            self._keep(earlier)
        self._destination.write(content)
        self._written = content

    def _earlier_report(self) -> bytes | None:
        """Return the report that the file holds. Raise an error if it holds anything else."""
        if self._destination.is_special():
            raise InvalidValue(
                f"invalid --report {self.path}: name a file. --json prints the report."
            )
        if not self._destination.has_content():
            return None
        content = read_at_most(self._destination.path, _MAX_BYTES)
        if _format_of(content) != self._kind:
            command = self._kind.rpartition("-")[2]
            raise WouldOverwrite(
                f"{self.path} exists and is not a {command}'s report. Name another file with "
                "--report."
            )
        return content

    def _keep(self, content: bytes) -> None:
        path = self._destination.path
        copies = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
        copy = next(each for each in copies if not os.path.lexists(each))
        write_atomically(copy, content, durable=True, like=path)
        print(f"The earlier report is kept as {copy}.", file=sys.stderr)

    def _describe(self, error: OSError) -> str:
        return f"cannot write {self.path}: {error.strerror}. Name another file with --report."


def _format_of(content: bytes) -> Any:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return document.get("format") if isinstance(document, dict) else None
