"""Take over how Inductor times the configs of a generated kernel, for our graphs' kernels alone.

Those kernels carry a mark in their source. So they are never the same objects as stock's, and they
are still known as ours when they come out of Inductor's cache in another process.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_rocm.compat import fitting, seams
from inductor_rocm.compat.hooks import holding

_MARK = "inductor_rocm"
_mark: ContextVar[dict[str, Any] | None] = ContextVar("mark", default=None)
_fitted: ContextVar[bool] = ContextVar("fitted", default=False)


@dataclass(frozen=True)
class Trial:
    """One config of a kernel, with the live arguments of its first launch."""

    name: str
    mark: Mapping[str, Any]
    device: torch.device
    overwritten: Mapping[int, torch.Tensor]  # the arguments that it reads and writes, by position
    launch: Callable[[Mapping[int, torch.Tensor]], None]  # with stand-ins for those
    reset: Callable[[], None]  # zeroes the arguments that the kernel wants zeroed


@contextlib.contextmanager
def marking(mark: dict[str, Any]) -> Iterator[None]:
    with holding(_mark, mark), fitted_configs():
        yield


def is_marked(kernel: CachingAutotuner) -> bool:
    return _MARK in kernel.inductor_meta


def fitted_configs() -> contextlib.AbstractContextManager[object]:
    """Have the kernels that are generated in this block take their configs through `fitting`."""
    _install_import()
    return holding(_fitted, True)


@functools.cache
def _install_import() -> None:
    stock = inspect.getattr_static(TritonKernel, "gen_common_triton_imports").__func__

    def imports(cls: type) -> str:
        return stock(cls) + fitting.IMPORT if _fitted.get() else stock(cls)

    TritonKernel.gen_common_triton_imports = classmethod(imports)  # type: ignore[method-assign,assignment]


@functools.cache
def install(time: Callable[[Trial], float | None]) -> None:
    """`time` returns seconds, or None to leave the kernel with Inductor's first config."""
    stock_meta = inspect.getattr_static(TritonKernel, "inductor_meta_common").__func__
    stock_bench = CachingAutotuner.bench

    def inductor_meta_common(cls: type) -> dict[str, Any]:
        mark = _mark.get()
        return stock_meta(cls) if mark is None else {**stock_meta(cls), _MARK: mark}

    @functools.wraps(stock_bench)
    @seams.named()  # the first launch comes after the compile
    def bench(self: Any, launcher: Any, *args: Any, **kwargs: Any) -> float:
        if not is_marked(self):
            return stock_bench(self, launcher, *args, **kwargs)
        too_many_spills = (launcher.n_spills or 0) > self.inductor_meta.get("spill_threshold", 16)
        if too_many_spills and not self.custom_kernel:
            return math.inf
        seconds = time(_trial(self, launcher, args))
        if seconds is None:
            self.save_cache_hook = None  # an untimed choice must not be remembered
            return math.inf
        return seconds * 1e3

    TritonKernel.inductor_meta_common = classmethod(inductor_meta_common)  # type: ignore[method-assign,assignment]
    CachingAutotuner.bench = bench  # type: ignore[method-assign]


def _trial(kernel: Any, launcher: Any, args: tuple[Any, ...]) -> Trial:
    device = torch.device("cuda", torch.cuda.current_device())

    def launch(stand_ins: Mapping[int, torch.Tensor]) -> None:
        arguments = [stand_ins.get(index, value) for index, value in enumerate(args)]
        launcher(*arguments, stream=torch.cuda.current_stream(device).cuda_stream)

    return Trial(
        name=kernel.inductor_meta.get("kernel_name", "kernel"),
        mark=kernel.inductor_meta[_MARK],
        device=device,
        overwritten={
            index: value
            for index, (name, value) in enumerate(zip(kernel.fn.arg_names, args, strict=False))
            if name in kernel.mutated_arg_names and isinstance(value, torch.Tensor)
        },
        launch=launch,
        reset=lambda: kernel.reset_to_zero_args(*args),
    )
