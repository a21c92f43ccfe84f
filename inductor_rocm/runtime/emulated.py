"""The emulator as a device: CPU tensors, and kernels that are built for an AMD chip."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_rocm.compat import private_api, settings, virtual
from inductor_rocm.compat.triton_build import TritonSpec
from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.runtime import emulated_kernels, memory
from inductor_rocm.runtime.base import Runtime, Scope
from inductor_rocm.runtime.hip.binary import Compiler
from inductor_rocm.runtime.hip.clang import find_clang
from inductor_rocm.runtime.hip.kernel import Grid
from inductor_rocm.runtime.triton_support import compiler_knows


class EmulatedRuntime(Runtime):
    has_clock = False
    hip_kernel_type = emulated_kernels.EmulatedHipKernel
    loader = f"{__name__}.EmulatedRuntime"

    @classmethod
    def of(cls, target: Target, *, has_libraries: bool = False) -> EmulatedRuntime:
        """Raise a clear error unless Triton is here and has heard of the chip."""
        private_api.require()
        if target.arch not in CHIPS and not compiler_knows(target.arch, target.chip.wave_size):
            raise UnknownArch(
                f"the installed Triton cannot build for {target.arch}. "
                "Check the name, or upgrade it."
            )
        return cls(torch.device("cpu"), target, has_libraries)

    @staticmethod
    def hip_compiler(arch: str) -> Compiler:
        return find_clang()

    def _triton_launcher(
        self, spec: TritonSpec, grid: Grid, arguments: Sequence[object]
    ) -> Callable[[], object]:
        binary, pairs = spec.build(), zip(spec.signature.items(), arguments, strict=True)
        typed = [(name, kind, value) for (name, kind), value in pairs]
        return functools.partial(emulated_kernels.launch_triton, spec.arch, binary, grid, typed)

    def inductor_options(self) -> dict[str, Any]:
        return settings.virtual_device()

    def inductor_defaults(self) -> dict[str, Any]:
        return settings.rocm_defaults()

    def tracing(self) -> Scope:
        return virtual.virtual_tracing(self.target)

    def lowering(self) -> Scope:
        return virtual.virtual_device(self.target, loader=emulated_kernels.__name__)

    def available_bytes(self, limit: int | None) -> int:
        free = memory.host_available_bytes()
        return free if limit is None else min(free, limit)
