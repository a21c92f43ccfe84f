"""Keep a compiler that is a library out of the user's process."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inductor_rocm.cache.entry import Outcome
from inductor_rocm.errors import BuildFailed
from inductor_rocm.runtime.build_pool import BuildFailure, BuildPool
from inductor_rocm.runtime.hip.binary import Binary, Compiler, build_failed

_TIMEOUT_SECONDS = 600.0  # a graph's own kernel may be huge, and has no other candidate


@dataclass(frozen=True)
class Isolated:
    """Compiles in a build worker. hipRTC 6.3 crashes when it is asked for gfx950, for one."""

    compiler: Compiler

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is sent this has no need of a worker of its own."""
        return copy.copy, (self.compiler,)

    @property
    def identity(self) -> str:
        return self.compiler.identity

    def compile(self, path: Path, arch: str) -> Binary:
        call = functools.partial(self.compiler.compile, path, arch)
        built = BuildPool().run(call, _TIMEOUT_SECONDS)
        if not isinstance(built, BuildFailure):
            return built
        if built.detail.startswith(prefix := f"{BuildFailed.__name__}: "):
            raise BuildFailed(built.detail.removeprefix(prefix))
        log = built.detail
        if built.outcome is Outcome.CRASHED:
            log = f"it crashed ({log}). If it is older than the chip, install a newer PyTorch."
        raise build_failed("the HIP compiler", path, arch, log)
