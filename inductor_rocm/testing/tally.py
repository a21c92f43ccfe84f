"""What really ran in a test run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    launches: Counter[str] = field(default_factory=Counter)  # by what ran where
    left: Counter[str] = field(default_factory=Counter)  # graphs left to stock, by the reason

    def as_dicts(self) -> dict[str, dict[str, int]]:
        return {name: dict(counter) for name, counter in vars(self).items()}

    def add(self, other: Mapping[str, Mapping[str, int]]) -> None:
        for name, counter in vars(self).items():
            counter.update(other[name])

    def lines(self) -> Iterator[str]:
        counts = self.counts
        yield f"graphs compiled by inductor_rocm: {counts['graphs']:,}"
        for reason, count in sorted(self.left.items()):
            yield f"graphs left to stock Inductor, {reason}: {count:,}"
        for place, count in sorted(self.launches.items()):
            yield f"launches of {place}: {count:,}"
        if counts["instructions"]:
            matrix = f"{counts['matrix instructions']:,} on matrix cores"
            yield f"AMD instructions emulated: {counts['instructions']:,}, of them {matrix}"
        if self.launches:
            share = f"{counts['tests that launched']:,} of {counts['tests']:,}"
            yield f"tests that launched our kernels: {share}"
        else:
            yield "None of our kernels was launched, so this run says nothing about them."
        if counts["lost workers"]:
            yield f"workers that crashed, whose share is not counted: {counts['lost workers']}"
