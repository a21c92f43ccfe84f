"""Inductor's workers take seconds to start, and until then it builds one kernel after another.

A small model's compile is over by that time. Triton's compiler runs mostly outside the interpreter,
so threads can take the workers' place, as they do for the candidates of `max-autotune`.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch._inductor import async_compile
from torch._inductor.async_compile import AsyncCompile, CompiledTritonKernels
from torch._inductor.codecache import LambdaFuture
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_rocm.compat.inductor_fixes.scope import corrects


class _InThisProcess(AsyncCompile):
    @classmethod
    def use_process_pool(cls) -> bool:
        return False


@corrects(AsyncCompile, "triton")
def _triton(
    stock: Callable[..., Any], self: AsyncCompile, kernel_name: str, source_code: str, **kwargs: Any
) -> Any:
    """The thread only builds. Stock's own code then finds the kernel built, and loads it."""
    is_serial = async_compile.get_compile_threads() <= 1
    if is_serial or self.use_process_pool() or CompiledTritonKernels.get(source_code):
        return stock(self, kernel_name, source_code, **kwargs)
    compile_tasks._set_triton_ptxas_path()
    getattr(compile_tasks, "_set_triton_libdevice_path", tuple)()  # torch 2.11 has none
    kernel = async_compile._load_triton_kernel_from_source(kernel_name, source_code)
    build = _threads().submit(contextvars.copy_context().run, _build, kernel)

    def load() -> Any:
        build.result()
        return stock(_InThisProcess(), kernel_name, source_code, **kwargs)

    return LambdaFuture(load, future=build)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Inductor's own, once used, would hang a forked process that compiles for the CPU."""
    _parse_in_turns()
    return ThreadPoolExecutor(async_compile.get_compile_threads(), "inductor_rocm_first_build")


def _parse_in_turns() -> None:
    """Some releases of Python raise an error if two threads are in `ast.parse` (gh-106905)."""
    from triton.runtime.jit import JITCallable

    stock, lock = JITCallable.parse, threading.RLock()

    @functools.wraps(stock)
    def parse(function: object) -> Any:
        with lock:
            return stock(function)

    JITCallable.parse = parse


def _build(kernel: object) -> None:
    if isinstance(kernel, CachingAutotuner):  # under TRITON_INTERPRET there is nothing to build
        with kernel.lock:
            kernel.precompile(warm_cache_only=True)
