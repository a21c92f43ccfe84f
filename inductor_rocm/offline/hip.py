"""Launch a HIP kernel on the emulator."""

from __future__ import annotations

import functools
from typing import Any

from inductor_rocm import emulator
from inductor_rocm.hip.kernel import Grid, Kernel
from inductor_rocm.offline import runtime


class EmulatedHipKernel(Kernel):
    @functools.cached_property
    def _program(self) -> emulator.Program:
        return runtime.parse(self.arch, self.binary.assembly)

    def run(self, grid: Grid, *args: Any, stream: int | None = None) -> None:
        if 0 in grid:
            return
        pairs = zip(self.source.parameters.items(), args, strict=True)
        arguments = [(name, kind, arg) for (name, kind), arg in pairs]
        values = runtime.kernel_arguments(arguments, self.binary.assembly)
        emulator.launch(
            self._program,
            grid=grid,
            block=(self.source.threads, 1, 1),
            args=[tuple(values)] if self.source.is_packed else values,
            lds_bytes=self.source.dynamic_lds_bytes,
            check_barriers=runtime.checks_barriers(),
        )
