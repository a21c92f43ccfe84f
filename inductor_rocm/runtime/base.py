"""What the rest of the package needs from the place where kernels run."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from inductor_rocm.compat import gpu
from inductor_rocm.compat.triton_build import TritonSpec
from inductor_rocm.errors import MissingDependency
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.runtime.hip.binary import Compiler
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.runtime.hip.kernel import Grid, HipKernel
from inductor_rocm.runtime.hip.source import KernelSource
from inductor_rocm.runtime.stopwatch import Stopwatch
from inductor_rocm.runtime.triton_support import triton_has_dropped

Scope = contextlib.AbstractContextManager[object]


@dataclass(frozen=True)
class Runtime(ABC):
    """Builds, loads, launches and times the kernels for the tensors on one device."""

    device: torch.device
    target: Target
    has_libraries: bool = True  # whether a vendor's library may be chosen instead of our kernel

    has_clock: ClassVar[bool]  # whether a kernel's time here says how fast it is on the target
    hip_kernel_type: ClassVar[type[HipKernel]]
    loader: ClassVar[str]  # the class that a generated module calls `load_hip` on

    def serves(self, device: torch.device) -> bool:
        return device.type == self.device.type and device.index in (None, self.device.index)

    @property
    def has_triton(self) -> bool:
        """Whether the installed Triton can build for the chip."""
        return not triton_has_dropped(self.target.chip)

    @staticmethod
    @abstractmethod
    def hip_compiler(arch: str) -> Compiler:
        """Raises `MissingDependency` if this machine has none."""

    def hip_compiler_identity(self) -> str | None:
        """The HIP compiler's name and version, or None if there is none."""
        try:
            return self.hip_compiler(self.target.arch).identity
        except MissingDependency:
            return None

    @classmethod
    def hip_spec(cls, arch: str, source: KernelSource) -> HipSpec:
        return HipSpec(source, arch, cls.hip_compiler(arch), gpu.hip_cache_folder())

    @classmethod
    def load_hip(cls, *, arch: str, **source: Any) -> HipKernel:
        """Build the kernel that the fields of a `KernelSource` describe."""
        return cls._load(cls.hip_spec(arch, KernelSource(**source)))

    @classmethod
    def _load(cls, spec: HipSpec) -> HipKernel:
        return cls.hip_kernel_type(spec.source, spec.arch, spec.build())

    def launcher(
        self, spec: TritonSpec | HipSpec, grid: Grid, arguments: Sequence[object]
    ) -> Callable[[], object]:
        """Load a kernel outside any graph, and return a function that launches it."""
        if isinstance(spec, HipSpec):
            return functools.partial(self._load(spec).run, grid, *arguments)
        return self._triton_launcher(spec, grid, arguments)

    @abstractmethod
    def _triton_launcher(
        self, spec: TritonSpec, grid: Grid, arguments: Sequence[object]
    ) -> Callable[[], object]: ...

    def inductor_options(self) -> dict[str, Any]:
        """The options that Inductor needs for this device. They override the user's."""
        return {}

    def inductor_defaults(self) -> dict[str, Any]:
        """The options that Inductor would have for this device. The user's override them."""
        return {}

    def tracing(self) -> Scope:
        """Enter this round `compile_fx`, where AOTAutograd traces and decomposes a graph."""
        return contextlib.nullcontext()

    def lowering(self) -> Scope:
        """Enter this while Inductor lowers a graph."""
        return contextlib.nullcontext()

    def obstacle(self) -> str | None:
        """Say why nothing can be timed right now, if that is so."""
        return None

    @abstractmethod
    def available_bytes(self, limit: int | None) -> int:
        """Return what can be allocated right now, or `limit` if that is less."""

    def session(self) -> Scope:
        """Work on real tensors from inside a compile, and then give their memory back."""
        return gpu.real_tensors()

    def forget_error(self) -> None:  # noqa: B027
        """Call this after a launch or a load has failed, and before the next."""

    def has_crashed(self) -> bool:
        """Whether a kernel has left the device unusable for this process."""
        return False

    def stopwatch(self, flush: torch.Tensor | None) -> Stopwatch:
        """It reads `flush` before each launch. Only a runtime that `has_clock` has one."""
        return Stopwatch(flush)


RuntimeOf = Callable[[torch.device], Runtime | None]  # None for a device that stock Inductor serves
