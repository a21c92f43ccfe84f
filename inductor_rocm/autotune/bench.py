"""The tuner's only contact with the GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from inductor_rocm.autotune import budget
from inductor_rocm.autotune.candidate import Candidate, Kernel
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.operands import Operands
from inductor_rocm.autotune.plan import Plan
from inductor_rocm.autotune.timing import Stopwatch
from inductor_rocm.compat import gpu, triton_build
from inductor_rocm.hip.kernel import load

if TYPE_CHECKING:
    from inductor_rocm.autotune.subject import Subject


class Bench:
    """Allocates, launches and times on one GPU. Tests put the CPU in its place."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.emulated = device, device.type == "cpu"

    def obstacle(self) -> str | None:
        """Say why nothing can be timed now, if that is so."""
        capturing = torch.cuda.is_current_stream_capturing()
        return "a graph was being captured on the stream" if capturing else None

    def available_bytes(self, limit: int | None) -> int:
        return budget.available_bytes(self.device, limit)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Work on real tensors from inside a compile, and then give their memory back."""
        with (
            gpu.real_tensors(),
            torch.cuda.device(self.device),
            budget.returning_memory(self.device),
        ):
            yield

    def operands(self, subject: Subject[Any, Any], plan: Plan[Any]) -> Operands[Any]:
        return subject.operands(plan, self.device)

    def load(self, candidate: Candidate, operands: Operands[Any]) -> Callable[[], Any]:
        tensors = operands.arguments(candidate.config)
        launches = [
            self.launcher(kernel, [*(tensors[name] for name in kernel.tensors), *kernel.size_args])
            for kernel in candidate.kernels
        ]
        return lambda: [launch() for launch in launches]

    def launcher(self, kernel: Kernel, arguments: Sequence[object]) -> Callable[[], object]:
        if isinstance(kernel.spec, HipSpec):
            loaded = load(arch=kernel.spec.arch, emulated=self.emulated, **vars(kernel.spec.source))
            return functools.partial(loaded.run, kernel.grid, *arguments)
        return functools.partial(triton_build.build(kernel.spec)[kernel.grid], *arguments)

    def stopwatch(self, operands: Operands[Any]) -> Stopwatch:
        return Stopwatch(operands.flush)
