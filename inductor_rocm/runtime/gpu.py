"""A real GPU, AMD's or NVIDIA's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from inductor_rocm.compat.triton_build import TritonSpec
from inductor_rocm.errors import MissingDependency
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.runtime.devices import device_target
from inductor_rocm.runtime.hip.binary import Compiler
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.runtime.hip.driver import find_driver
from inductor_rocm.runtime.hip.isolated import Isolated
from inductor_rocm.runtime.hip.kernel import GpuKernel, Grid, vendor_of
from inductor_rocm.runtime.hip.rtc import find_rtc
from inductor_rocm.runtime.hip.source import KernelSource


class GpuRuntime(Runtime):
    has_clock = True
    hip_kernel_type = GpuKernel
    loader = f"{__name__}.GpuRuntime"

    @classmethod
    def of(cls, device: torch.device) -> GpuRuntime | None:
        """Return None unless the device is a GPU of a family that we know."""
        if device.type != "cuda" or (target := device_target(device)) is None:
            return None
        index = torch.cuda.current_device() if device.index is None else device.index
        return cls(torch.device("cuda", index), target)

    @staticmethod
    def hip_compiler(arch: str) -> Compiler:
        return Isolated(find_rtc(vendor_of(arch)))

    @classmethod
    def hip_spec(cls, arch: str, source: KernelSource) -> HipSpec:
        """A kernel may be launched on any of the GPUs, so it prints only if it can on all."""
        spec, driver = super().hip_spec(arch, source), find_driver(vendor_of(arch))
        if all(map(driver.can_print, range(torch.cuda.device_count()))):
            return spec
        silent = dataclasses.replace(source, text=f"#define SILENT_CHECKS\n{source.text}")
        return dataclasses.replace(spec, source=silent)

    def forget_error(self) -> None:
        with contextlib.suppress(MissingDependency):
            find_driver(self.target.chip.backend).forget_error()

    def has_crashed(self) -> bool:
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError:
            return True
        return False

    def _triton_launcher(
        self, spec: TritonSpec, grid: Grid, arguments: Sequence[object]
    ) -> Callable[[], object]:
        return functools.partial(spec.build()[grid], *arguments)

    def obstacle(self) -> str | None:
        capturing = torch.cuda.is_current_stream_capturing()
        return "a graph was being captured on the stream" if capturing else None

    def available_bytes(self, limit: int | None) -> int:
        return memory.available_bytes(self.device, limit)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with super().session(), torch.cuda.device(self.device), memory.returning(self.device):
            yield
