"""The fuser, as Inductor's scheduler sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from inductor_rocm.codegen.fuser.ir import Unsupported
from inductor_rocm.compat import settings
from inductor_rocm.errors import BuildFailed, HipFallbackWarning, MissingDependency
from inductor_rocm.runtime.base import Runtime, RuntimeOf
from inductor_rocm.runtime.hip.binary import Binary
from inductor_rocm.runtime.hip.source import KernelSource


class Fuser:
    """Serves one graph.

    It always writes the epilogues of HIP templates. With `takes_loops` it writes the other kernels.
    """

    def __init__(self, runtime: RuntimeOf, takes_loops: bool) -> None:
        self.runtime, self.takes_loops = runtime, takes_loops
        self.is_provisional = False  # whether a build failed, which might work another time
        self._threads = ThreadPoolExecutor(max(settings.compile_processes(), 1))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start_build(self, source: KernelSource, device: torch.device) -> None:
        """For a kernel that is likely to be tried or loaded soon."""
        runtime = self.runtime(device)
        assert runtime is not None
        with contextlib.suppress(MissingDependency):
            runtime.hip_spec(runtime.target.arch, source).start(self._threads)

    def try_build(self, source: KernelSource, device: torch.device) -> Binary:
        """Raises `Unsupported` while there is still time to generate the code another way."""
        runtime = self.runtime(device)
        assert runtime is not None
        try:
            return runtime.hip_spec(runtime.target.arch, source).build()
        except (BuildFailed, MissingDependency) as error:
            self.is_provisional |= isinstance(error, BuildFailed)
            message = f"fused code is left to Triton, because {error}"
            warnings.warn(message, HipFallbackWarning, stacklevel=1)
            raise Unsupported(str(error).partition(":\n")[0]) from error


def definition_key(source: KernelSource, runtime: Runtime) -> str:
    """A generated module defines one kernel for each such key."""
    return f"{runtime.target.arch} {source}\n{source.text}"


def define(
    wrapper: Any, name: str, source: KernelSource, runtime: Runtime, comment: str = ""
) -> None:
    """Have the generated module load a kernel under that name."""
    fields = {k: v for k, v in dataclasses.asdict(source).items() if v not in (0, None)}
    text = fields.pop("text").replace("\\", "\\\\").replace("'''", r"\'\'\'")
    lines = "".join(f"    {k}={v!r},\n" for k, v in {"arch": runtime.target.arch, **fields}.items())
    wrapper.add_import_once(f"import {runtime.loader.rpartition('.')[0]}")
    call = f"{runtime.loader}.load_hip(\n{lines}    text='''\\\n{text}''',\n)"
    wrapper.define_kernel(name, call, comment)
