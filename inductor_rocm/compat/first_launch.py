"""Take over how Inductor times the configs of a generated kernel, for our graphs' kernels alone.

The source of those kernels takes its decorators from `generated_kernels.py`. So they are never the
same objects as stock's, and are still ours when they come out of Inductor's cache in a new process.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_rocm.compat import private_api

_import_lines: ContextVar[str] = ContextVar("import_lines", default="")


@dataclass(frozen=True)
class FirstLaunch:
    """One config of a kernel, with the live arguments of its first launch."""

    name: str
    memory_budget: int | None
    device: torch.device
    overwritten: Mapping[int, torch.Tensor]  # the arguments that it reads and writes, by position
    launch: Callable[[Mapping[int, torch.Tensor]], None]  # with stand-ins for those
    reset: Callable[[], None]  # zeroes the arguments that the kernel wants zeroed


class TimedKernel(CachingAutotuner):
    # It returns seconds, or None to leave the kernel with Inductor's first config.
    timer: ClassVar[Callable[[FirstLaunch], float | None]]
    memory_budget: int | None

    @private_api.named()  # the first launch comes after the compile
    def bench(self, launcher: Any, *args: Any, **kwargs: Any) -> float:
        too_many_spills = (launcher.n_spills or 0) > self.inductor_meta.get("spill_threshold", 16)
        if too_many_spills and not self.custom_kernel:
            return math.inf
        if (seconds := TimedKernel.timer(self._first_launch(launcher, args))) is None:
            self.save_cache_hook = None  # an untimed choice must not be remembered
            return math.inf
        return seconds * 1e3

    def _first_launch(self, launcher: Any, args: tuple[Any, ...]) -> FirstLaunch:
        device = torch.device("cuda", torch.cuda.current_device())

        def launch(stand_ins: Mapping[int, torch.Tensor]) -> None:
            arguments = [stand_ins.get(index, value) for index, value in enumerate(args)]
            launcher(*arguments, stream=torch.cuda.current_stream(device).cuda_stream)

        return FirstLaunch(
            name=self.inductor_meta.get("kernel_name", "kernel"),
            memory_budget=self.memory_budget,
            device=device,
            overwritten={
                index: value
                for index, (name, value) in enumerate(zip(self.fn.arg_names, args, strict=False))
                if name in self.mutated_arg_names and isinstance(value, torch.Tensor)
            },
            launch=launch,
            reset=lambda: self.reset_to_zero_args(*args),
        )


def noting_launches(note: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
    """Call `note` after each launch of one of our graphs' Triton kernels on a GPU."""
    stock = CachingAutotuner.run

    def run(self: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if isinstance(self, TimedKernel):
            note()
        return result

    return mock.patch.object(CachingAutotuner, "run", run)


def marking(memory_budget: int | None) -> contextlib.AbstractContextManager[object]:
    """Make the kernels that are generated in this block ours."""
    from inductor_rocm.compat.hooks import holding  # Inductor's compile workers do without it

    _install_import()
    module = f"{__package__}.generated_kernels"
    lines = f"from {module} import decorators\ntriton_heuristics = decorators({memory_budget})\n"
    return holding(_import_lines, lines)


@functools.cache
def _install_import() -> None:
    from torch._inductor.codegen.triton import TritonKernel

    stock = inspect.getattr_static(TritonKernel, "gen_common_triton_imports").__func__

    def imports(cls: type) -> str:
        return stock(cls) + _import_lines.get()

    TritonKernel.gen_common_triton_imports = classmethod(imports)  # type: ignore[method-assign,assignment]
