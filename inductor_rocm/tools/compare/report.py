"""A comparison's results: a file to attach to a bug, and a table."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from inductor_rocm.support.environment import redacted
from inductor_rocm.support.fingerprint import source_digest
from inductor_rocm.support.tables import format_bytes, format_table
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tools.doctor.facts import Gpu
from inductor_rocm.tools.selftest.privacy import scrubbed

FORMAT = "inductor-rocm-compare"
_LEAST_ALLOWED = 1e-4  # for an fp32 model, where eager is the reference itself


@dataclass(frozen=True, kw_only=True)
class Run:
    """One model under one compiler. What was not measured is None."""

    seconds: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    first_call_peak_bytes: int | None = None
    error: float | None = None
    failure: str | None = None

    @classmethod
    def of(cls, reply: Mapping[str, Any]) -> Run:
        return cls(**{each.name: reply.get(each.name) for each in dataclasses.fields(cls)})

    @property
    def has_ended(self) -> bool:
        return self != Run()


@dataclass(kw_only=True)
class Comparison:
    model: str
    runs: dict[str, Run]  # by compiler
    reference: str | None = None  # "fp32", or "eager" where the model has no fp32 form
    notes: list[str] = field(default_factory=list)

    @property
    def allowed(self) -> float | None:
        """Our error may be twice the largest of the others'."""
        others = {name: run.error for name, run in self.runs.items() if name != "ours"}
        errors = [x for name, x in others.items() if x is not None and name != self.reference]
        return max(2 * max(errors), _LEAST_ALLOWED) if errors else None

    @property
    def is_wrong(self) -> bool:
        error = self.runs["ours"].error
        return error is not None and self.allowed is not None and error > self.allowed

    @property
    def ok(self) -> bool:
        ours = self.runs["ours"]
        return ours.has_ended and not ours.failure and not self.is_wrong

    def remarks(self) -> Iterator[str]:
        for name, run in self.runs.items():
            if run.failure:
                yield f"{self.model}, {name}: {redacted(run.failure)}"
        if self.is_wrong:
            yield f"{self.model}: our output is WRONG. The limit is {self.allowed:.1e}."
        if self.reference == "eager":
            yield f"{self.model}: it did not run in fp32, so errors are against eager's output."
        yield from (f"{self.model}: {note}" for note in self.notes)


@dataclass(frozen=True, kw_only=True)
class Report:
    """With no `gpu`, our kernels are emulated, and the others run on the CPU."""

    diagnosis: Diagnosis
    gpu: Gpu | None
    arch: str
    settings: Mapping[str, Any]
    comparisons: list[Comparison]

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.comparisons)

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            "version": 1,
            "ok": self.ok,
            "emulated": self.gpu is None,
            "gpu": self.gpu and self.gpu.index,
            "arch": self.arch,
            "source_digest": source_digest(),
            "settings": dict(self.settings),
            "models": [
                dataclasses.asdict(each) | {"allowed": each.allowed, "ok": each.ok}
                for each in self.comparisons
            ],
            "machine": self.diagnosis.to_dict(),
        }
        return json.dumps(scrubbed(document), indent=2)

    def __str__(self) -> str:
        header = ["model", "compiler", "error", "first call (s)"]
        header += ["time (ms)", "over eager", "peak memory"] if self.gpu else []
        rows = [
            _row(each, name)[: len(header)]
            for each in self.comparisons
            for name, run in each.runs.items()
            if run.has_ended
        ]
        remarks = "\n".join(line for each in self.comparisons for line in each.remarks())
        where = (
            f"Run on GPU {self.gpu.index} ({self.gpu.name}, {self.gpu.arch})."
            if self.gpu
            else f"Ours is emulated for {self.arch}, and the rest ran on the CPU. No step is timed."
        )
        return "\n\n".join(filter(None, [format_table(header, rows), remarks, where]))


def _row(comparison: Comparison, name: str) -> list[str | None]:
    run, eager = comparison.runs[name], comparison.runs.get("eager", Run())
    return [
        comparison.model,
        name,
        "FAILED" if run.failure else None if run.error is None else f"{run.error:.1e}",
        None if run.first_call_seconds is None else f"{run.first_call_seconds:.1f}",
        f"{run.seconds * 1e3:.3f}" if run.seconds else None,
        f"{eager.seconds / run.seconds:.2f}x" if eager.seconds and run.seconds else None,
        format_bytes(run.peak_bytes) if run.peak_bytes else None,
    ]
