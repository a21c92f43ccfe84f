"""The fuser, as Inductor's scheduler sees it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from inductor_rocm.errors import BuildFailed, HipFallbackWarning, MissingDependency
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.hip import kernel
from inductor_rocm.hip.binary import Binary
from inductor_rocm.hip.fuser.ir import Unsupported
from inductor_rocm.hip.source import KernelSource


class Fuser:
    """Serves one graph. `target` gives a device's, or None if we do not compile for it.

    It always writes the epilogues of HIP templates. With `takes_loops` it writes the other kernels.
    """

    imports = f"import {kernel.__name__}"

    def __init__(self, target: Callable[[torch.device], Target | None], takes_loops: bool) -> None:
        self.target, self.takes_loops = target, takes_loops
        self.provisional = False  # whether a build failed, which might work another time

    def definition(self, source: KernelSource, device: torch.device) -> str:
        """Return Python that gives the kernel."""
        fields = self._fields(source, device)
        text = fields.pop("text").replace("\\", "\\\\").replace("'''", r"\'\'\'")
        lines = "".join(f"    {name}={value!r},\n" for name, value in fields.items())
        return f"{kernel.__name__}.load(\n{lines}    text='''\\\n{text}''',\n)"

    def try_build(self, source: KernelSource, device: torch.device) -> Binary:
        """Raises `Unsupported` while there is still time to generate the code another way."""
        try:
            return kernel.load(**self._fields(source, device)).binary
        except (BuildFailed, MissingDependency) as error:
            self.provisional |= isinstance(error, BuildFailed)
            message = f"fused code is left to Triton, because {error}"
            warnings.warn(message, HipFallbackWarning, stacklevel=1)
            raise Unsupported(str(error).partition(":\n")[0]) from error

    def _fields(self, source: KernelSource, device: torch.device) -> dict[str, Any]:
        target = self.target(device)
        assert target is not None
        given = {k: v for k, v in dataclasses.asdict(source).items() if v not in (0, None)}
        return {"arch": target.arch, "emulated": device.type == "cpu", **given}


def compiler_identities(targets: Iterable[Target], *, emulated: bool) -> list[str | None]:
    """For a graph's cache key: its kernels are Triton's if a compiler is missing."""

    def identity(target: Target) -> str | None:
        try:
            return kernel.find_compiler(target.arch, emulated=emulated).identity
        except MissingDependency:
            return None

    return [identity(target) for target in targets]
