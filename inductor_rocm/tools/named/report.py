"""What `explain` says of a model that is given by its name."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from inductor_rocm.heuristics.targets import Target
from inductor_rocm.support.tables import format_bytes, format_table
from inductor_rocm.tools.explain.model import Report


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One call of the model, such as the prefill."""

    name: str
    description: str
    report: Report
    flops: int
    bytes_read: int  # of the weights, the cache and the inputs
    compute_seconds: float  # at the card's matrix rate
    memory_seconds: float  # at its bandwidth
    new_tokens: int | None

    @property
    def least_seconds(self) -> float:
        return max(self.compute_seconds, self.memory_seconds)

    @property
    def limit(self) -> str:
        return "matrix rate" if self.compute_seconds > self.memory_seconds else "bandwidth"

    @property
    def most_tokens_per_second(self) -> float | None:
        return self.new_tokens / self.least_seconds if self.new_tokens else None

    def to_dict(self, *, code: bool) -> dict[str, Any]:
        own = "name description flops bytes_read least_seconds limit most_tokens_per_second"
        return {key: getattr(self, key) for key in own.split()} | self.report.to_dict(code=code)


@dataclass(frozen=True, kw_only=True)
class NamedReport:
    model: str  # its class
    target: Target
    dtype: str
    weights: str | None
    batch: int
    parameters: int
    weight_bytes: int
    phases: list[Phase]
    notes: list[str]

    @property
    def peak_bytes(self) -> int:
        return max(phase.report.peak_bytes for phase in self.phases)

    @property
    def fits(self) -> bool | None:
        memory = self.target.memory_bytes
        return None if memory is None else self.peak_bytes <= memory

    def to_dict(self, *, code: bool = False) -> dict[str, Any]:
        own = "model dtype weights batch parameters weight_bytes peak_bytes fits notes"
        return {
            **{key: getattr(self.target, key) for key in ("arch", "product", "memory_bytes")},
            **{key: getattr(self, key) for key in own.split()},
            "phases": [phase.to_dict(code=code) for phase in self.phases],
        }

    def __str__(self) -> str:
        target, stored = self.target, f", with {self.weights} weights" * bool(self.weights)
        title = (
            f"{self.model} in {self.dtype}{stored}: {self.parameters / 1e9:.3g} billion parameters "
            f"in {format_bytes(self.weight_bytes)}.\n"
            f"Built for {target.arch} ({target.product}), for a batch of {self.batch}."
        )
        header = "call", "input", "peak memory", "launches", "least time", "limit", "tokens/s"
        calls = [
            (phase.name, call.op, count, call.reason)
            for phase in self.phases
            for call, count in Counter(phase.report.library_calls).items()
        ]
        notes = [*self.notes, *(note for phase in self.phases for note in phase.report.notes)]
        fullest = max((phase.report for phase in self.phases), key=lambda each: each.peak_bytes)
        sections = [
            title,
            format_table(header, map(_row, self.phases)),
            "The least time is what the card's data sheet allows. It is a bound, and no forecast.",
            format_table(("call", "library call", "count", "reason"), calls)
            if calls
            else "No library calls.",
            "\n".join(dict.fromkeys(notes)),
            fullest.memory_verdict(),
        ]
        return "\n\n".join(filter(None, sections))


def _row(phase: Phase) -> tuple[object, ...]:
    rate = phase.most_tokens_per_second
    return (
        phase.name,
        phase.description,
        format_bytes(phase.report.peak_bytes),
        phase.report.launches,
        f"{phase.least_seconds * 1e3:,.{2 if phase.least_seconds < 0.1 else 0}f} ms",
        phase.limit,
        rate and f"at most {rate:,.{1 if rate < 100 else 0}f}",
    )
