"""A selftest's results: a file to attach to a bug, and a table."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inductor_rocm.cache.errors import WouldOverwrite
from inductor_rocm.cache.files import Destination, read_at_most, write_atomically
from inductor_rocm.errors import InvalidValue
from inductor_rocm.support.environment import redacted
from inductor_rocm.support.fingerprint import source_digest
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tools.doctor.facts import Gpu
from inductor_rocm.tools.selftest.privacy import scrubbed
from inductor_rocm.tools.selftest.results import PASSED, SKIPPED, Result

FORMAT = "inductor-rocm-selftest"
_MOST_LINES = 30  # of an error, from each end
_MAX_BYTES = 16 * 2**20  # far more than a report of every check


class Report:
    """With no `gpu`, the checks are emulated."""

    def __init__(
        self, diagnosis: Diagnosis, gpu: Gpu | None, arch: str, checks: Sequence[str]
    ) -> None:
        self._diagnosis, self._gpu, self._arch = diagnosis, gpu, arch
        self.results = {check: Result(check) for check in checks}

    @property
    def where(self) -> str:
        gpu = self._gpu
        return (
            f"on GPU {gpu.index} ({gpu.name}, {gpu.arch})" if gpu else f"emulated for {self._arch}"
        )

    @property
    def ok(self) -> bool:
        results = self.results.values()
        return any(r.status == PASSED for r in results) and not any(r.failed for r in results)

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            "version": 1,
            "ok": self.ok,
            "emulated": self._gpu is None,
            "gpu": self._gpu and self._gpu.index,
            "arch": self._arch,
            "source_digest": source_digest(),
            "checks": [_as_dict(result) for result in self.results.values()],
            "machine": self._diagnosis.to_dict(),
        }
        return json.dumps(scrubbed(document), indent=2)

    def __str__(self) -> str:
        results = list(self.results.values())
        header = ["check", "result", "error", "allowed"]
        header += ["ours (us)", "library (us)", "speed-up"] if self._gpu else []
        table = format_table(header, [_row(result)[: len(header)] for result in results])
        notes = [f"{r.check} {r.status}: {_first_line(r.detail)}" for r in results if r.detail]
        notes += [
            f"{r.check}, the library: {_first_line(r.library_fault)}"
            for r in results
            if r.library_fault
        ]
        counts = Counter(result.status for result in results)
        summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        summary += f", {self.where}." + " Nothing is timed there." * (self._gpu is None)
        if counts.keys() == {SKIPPED}:
            summary += " With no check run, this counts as a failure."
        return "\n\n".join(filter(None, [table, "\n".join(notes), summary]))


def _as_dict(result: Result) -> dict[str, Any]:
    texts = {name: _abridged(getattr(result, name)) for name in ("detail", "library_fault")}
    return dataclasses.asdict(result) | texts


def _abridged(text: str) -> str:
    """By whole lines, since half of a name or a path would not be recognised as one."""
    lines = text.splitlines()
    if len(lines) > 2 * _MOST_LINES:
        lines[_MOST_LINES:-_MOST_LINES] = ["..."]
    return "\n".join(lines)


def _first_line(text: str) -> str:
    return redacted(text).partition("\n")[0]


def _row(result: Result) -> list[str | None]:
    ours, library = result.seconds, result.library_seconds
    return [
        result.check,
        result.status.upper() if result.failed else result.status,
        *(None if x is None else f"{x:.1e}" for x in (result.error, result.allowed)),
        *(None if x is None else f"{x * 1e6:.1f}" for x in (ours, library)),
        f"{library / ours:.2f}" if ours and library else None,
    ]


class ReportFile:
    """It is written whole and to the disk each time, since a GPU's fault can freeze the machine.

    It replaces nothing but an earlier report, of which it keeps a copy.
    """

    def __init__(self, name: str) -> None:
        self.path = name
        self.fault = ""  # why the last `update` failed
        self._destination = Destination(name)
        self._written: bytes | None = None
        try:
            self._is_discarded = self._destination.descriptor() is None and (
                self._destination.path == Path(os.devnull)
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
        if _format_of(content) != FORMAT:
            raise WouldOverwrite(
                f"{self.path} exists and is not a selftest's report. Name another file with "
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
