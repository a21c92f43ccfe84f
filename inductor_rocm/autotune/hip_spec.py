"""All that it takes to build a HIP candidate, here or in a worker. It imports no torch."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.hip.binary import Compiler
from inductor_rocm.hip.build import build
from inductor_rocm.hip.source import KernelSource


@dataclass(frozen=True)
class HipSpec:
    source: KernelSource
    arch: str
    compiler: Compiler
    folder: Path  # of the built kernels

    def resources(self) -> Resources:
        binary = build(self.source, self.arch, self.compiler, self.folder)
        return Resources(binary.lds_bytes, binary.vgprs, binary.spills)

    def to_text(self) -> str:
        return pickle.dumps(self).hex()

    @staticmethod
    def from_text(text: str) -> HipSpec:
        """Only for what the worker's own parent has sent it."""
        return pickle.loads(bytes.fromhex(text))
