"""The fuser, as Inductor's scheduler sees it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable

import torch

from inductor_rocm.errors import BuildFailed, HipFallbackWarning, MissingDependency
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.hip import kernel
from inductor_rocm.hip.fuser.ir import Unsupported
from inductor_rocm.hip.source import KernelSource


class Fuser:
    """Serves one graph. `target` gives a device's, or None if we do not compile for it."""

    imports = f"import {kernel.__name__}"

    def __init__(self, target: Callable[[torch.device], Target | None]) -> None:
        self.target = target
        self.provisional = False  # whether a build failed, which might work another time

    def define(self, source: KernelSource, device: torch.device) -> str:
        """Return Python that gives the kernel, having made sure that it builds."""
        target = self.target(device)
        assert target is not None
        fields = {"arch": target.arch, "emulated": device.type == "cpu"}
        fields |= {name: value for name, value in dataclasses.asdict(source).items() if value}
        fields["parameters"] = source.parameters
        try:
            kernel.load(**fields)  # type: ignore[arg-type]
        except (BuildFailed, MissingDependency) as error:
            self.provisional |= isinstance(error, BuildFailed)
            message = f"kernels='hip' falls back to Triton, because {error}"
            warnings.warn(message, HipFallbackWarning, stacklevel=1)
            raise Unsupported(str(error).partition(":\n")[0]) from error
        del fields["text"]
        text = source.text.replace("\\", "\\\\").replace("'''", r"\'\'\'")
        lines = "".join(f"    {name}={value!r},\n" for name, value in fields.items())
        return f"{kernel.__name__}.load(\n{lines}    text='''\\\n{text}''',\n)"


def compiler_identities(targets: Iterable[Target], *, emulated: bool) -> list[str | None]:
    """For a graph's cache key: its kernels are Triton's if a compiler is missing."""

    def identity(target: Target) -> str | None:
        try:
            return kernel.find_compiler(target.arch, emulated=emulated).identity
        except MissingDependency:
            return None

    return [identity(target) for target in targets]
