"""The report, and how it prints."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inductor_rocm.support.tables import format_bytes, format_table

_NAME_WIDTH = 52

_TILE_SIDE = re.compile(r"(?!sparse_).*block(?!s_).*")  # FlexAttention's mask has blocks too


@dataclass(frozen=True, kw_only=True)
class KernelReport:
    """One built kernel. Its figures are the compiler's own."""

    name: str
    language: str
    template: str | None  # None for code that Inductor generated
    config: Mapping[str, int]
    vgprs: int
    spills: int
    lds_bytes: int
    waves_per_simd: int
    source: str = field(repr=False)
    assembly: str = field(repr=False)
    fallback_reason: str | None = None  # why generated code is Triton although `kernels="hip"`


@dataclass(frozen=True, kw_only=True)
class LibraryCall:
    """An op that is left to ATen."""

    op: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a model compiles to on one target. It prints as a table."""

    arch: str
    product: str
    kernels: list[KernelReport]
    library_calls: list[LibraryCall]
    launches: int  # of kernels and library calls, in one call of the model
    peak_bytes: int  # an estimate, with the weights and the inputs
    memory_bytes: int | None  # the card's; None if the machine decides, as on an APU
    notes: list[str] = field(default_factory=list)  # on what costs memory or was left to PyTorch

    @property
    def fits(self) -> bool | None:
        """Whether the estimated peak is within the card's memory. None if that is not known."""
        return None if self.memory_bytes is None else self.peak_bytes <= self.memory_bytes

    def to_dict(self, *, code: bool = False) -> dict[str, Any]:
        """The report as JSON types. `code` adds each kernel's source and assembly."""
        data = {**dataclasses.asdict(self), "fits": self.fits}
        if not code:
            for kernel in data["kernels"]:
                del kernel["source"], kernel["assembly"]
        return data

    def __str__(self) -> str:
        header = ("kernel", "template", "config", "VGPRs", "spills", "LDS", "waves/SIMD")
        rows = list(map(_row, self.kernels))
        calls = [
            (call.op, count, call.reason) for call, count in Counter(self.library_calls).items()
        ]
        fallbacks = [(_short(k.name), k.fallback_reason) for k in self.kernels if k.fallback_reason]
        sections = [
            f"Built for {self.arch} ({self.product})",
            format_table(header, rows) if rows else "No kernels.",
            *([format_table(("kernel left to Triton", "reason"), fallbacks)] if fallbacks else []),
            format_table(("library call", "count", "reason"), calls)
            if calls
            else "No library calls.",
            f"Launches in one call: {self.launches}.",
            *self.notes,
            self.memory_verdict(),
        ]
        return "\n\n".join(sections)

    def memory_verdict(self) -> str:
        peak = f"Estimated peak memory: {format_bytes(self.peak_bytes)}"
        if self.memory_bytes is None:
            return f"{peak}. How much the {self.product} has depends on the machine."
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"{peak}, which {verdict} the {format_bytes(self.memory_bytes)} of the {self.product}."
        )


def _row(kernel: KernelReport) -> tuple[object, ...]:
    figures = kernel.vgprs, kernel.spills, kernel.lds_bytes, kernel.waves_per_simd
    return _short(kernel.name), kernel.template, _brief(kernel.config), *figures


def _short(name: str) -> str:
    """Cut the middle from a long list of fused ops. The number at the end identifies the kernel."""
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 13]}...{name[-10:]}"


def _brief(config: Mapping[str, int]) -> str:
    if "width" in config:  # the HIP fuser's
        return f"w{config['num_warps']} v{config['width']}"
    tile = "x".join(str(value) for key, value in config.items() if _TILE_SIDE.fullmatch(key))
    return f"{tile} w{config['num_warps']} s{config['num_stages']}".lstrip()
