"""A selftest's results: a file to attach to a bug, and a table."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from inductor_rocm.support.environment import redacted
from inductor_rocm.support.fingerprint import source_digest
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tools.doctor.facts import Gpu
from inductor_rocm.tools.selftest.privacy import scrubbed
from inductor_rocm.tools.selftest.results import PASSED, SKIPPED, Result

FORMAT = "inductor-rocm-selftest"
_MOST_LINES = 30  # of an error, from each end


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
