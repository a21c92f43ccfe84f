"""What a compiler gives back, and what we ask of one."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from inductor_rocm.errors import BuildFailed

# A multiply and an add are never fused unless the source says `fma`. So an expression rounds as
# in eager PyTorch, and gives the same bits each time that a kernel computes it.
AMD_FLAGS = ("-O3", "-std=c++17", "-ffp-contract=off", "-munsafe-fp-atomics")
# Without the first, NVRTC takes a generic lambda for host code.
NVIDIA_FLAGS = ("--device-as-default-execution-space", "--std=c++17", "--fmad=false")


@dataclass(frozen=True, kw_only=True)
class Binary:
    """A built kernel. Its figures are the compiler's own."""

    code: bytes = field(repr=False)  # what the driver loads
    assembly: str = field(repr=False)  # AMD's, or PTX; empty from hipRTC, which gives none
    vgprs: int
    spills: int
    lds_bytes: int  # without the dynamic part


class Compiler(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the code that it makes might."""

    def compile(self, path: Path, arch: str) -> Binary:
        """Build a file that holds one kernel, or raise `BuildFailed`."""


def build_failed(compiler: str, path: Path, arch: str, log: str) -> BuildFailed:
    return BuildFailed(f"{compiler} could not build {path} for {arch}:\n{log.strip()}")


def amd_binary(code: bytes, assembly: str = "") -> Binary:
    return Binary(
        code=code,
        assembly=assembly,
        vgprs=_metadata(code, b".vgpr_count"),
        spills=_metadata(code, b".vgpr_spill_count"),
        lds_bytes=_metadata(code, b".group_segment_fixed_size"),
    )


def _metadata(code: bytes, key: bytes) -> int:
    """Read an unsigned integer from the MessagePack map in a code object's notes."""
    packed_key = bytes([0xA0 + len(key)]) + key
    start = code.index(packed_key) + len(packed_key)
    if code[start] < 0x80:
        return code[start]
    length = 2 ** (code[start] - 0xCC)
    return int.from_bytes(code[start + 1 : start + 1 + length], "big")
