"""Build candidates in parallel, in processes that may abort or hang without taking us along."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple, TypeVar

from inductor_rocm.compat import gpu, settings, triton_build
from inductor_rocm.compat.triton_build import Resources, Stored, TritonSpec
from inductor_rocm.runtime.build_pool import BuildFailure, BuildPool
from inductor_rocm.runtime.hip.build import HipSpec

BUILD_TIMEOUT_SECONDS = 60.0  # a GEMM builds in a second or two
_MOST_STARTED_IDLE = 16  # a layer has about so many candidates

T = TypeVar("T")
Spec = TritonSpec | HipSpec
Build = Future[Resources | BuildFailure]


class _Place(NamedTuple):
    """In the queue. Slow builds go first, so that no process is left to finish one alone."""

    is_guess: bool
    is_quick: bool


def ranks_on_host() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    return max(int(ranks), 1) if ranks.isdigit() else 1


def share_of_processes() -> int:
    """Ranks divide Inductor's `compile_threads` between them."""
    return max(settings.compile_processes() // ranks_on_host(), 1)


def await_any(builds: Iterable[Build], deadline: float) -> None:
    wait(builds, None if deadline == math.inf else deadline - time.monotonic(), FIRST_COMPLETED)


class Builder:
    """Runs up to `processes` builds at once. Leaving the `with` block abandons the rest."""

    def __init__(self, processes: int, *, for_launching: bool = False) -> None:
        """If the kernels are `for_launching` on a GPU, their launchers are built too."""
        self._threads = ThreadPoolExecutor(processes, thread_name_prefix="inductor_rocm_build")
        self._pool, self._processes, self._for_launching = BuildPool(), processes, for_launching
        self._lock, self._folder = threading.Lock(), gpu.triton_cache_folder()
        self._hashing = threading.Lock()
        self._builds: dict[tuple[str, str], Build] = {}
        self._waiting: dict[Build, tuple[_Place, Spec]] = {}
        self._signatures: set[tuple[str, ...]] = set()  # whose launchers have been begun

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)
        for build in self._waiting:
            build.cancel()

    def warm_up(self) -> None:
        """Start the processes, each of which must import Triton before it can build."""
        for _ in range(min(self._processes, _MOST_STARTED_IDLE)):
            self._threads.submit(self._with_triton, tuple)

    def foresee(self, spec: Spec) -> Build:
        """Start a build that `submit` may ask for later. It gives way to those that are needed."""
        return self._queue(spec, is_guess=True)

    def submit(self, spec: Spec) -> Build:
        """Start a build. If it succeeds, the kernel is in its compiler's disk cache."""
        return self._queue(spec, is_guess=False)

    def _queue(self, spec: Spec, *, is_guess: bool) -> Build:
        place = _Place(is_guess, is_quick=isinstance(spec, TritonSpec))
        name = repr(spec), spec.source.text if isinstance(spec, HipSpec) else ""
        with self._lock:
            if (build := self._builds.get(name)) is None:
                build = self._builds[name] = Future()
                self._waiting[build] = place, spec
                self._threads.submit(self._build_the_next)
            elif build in self._waiting and not is_guess:
                del self._waiting[build]  # it goes behind those that are needed already
                self._waiting[build] = place, spec
        return build

    def _build_the_next(self) -> None:
        with self._lock:
            build = min(self._waiting, key=lambda each: self._waiting[each][0])
            _, spec = self._waiting.pop(build)
        try:
            build.set_result(self._build(spec))
        except BaseException as error:
            build.set_exception(error)

    def _build(self, spec: Spec) -> Resources | BuildFailure:
        if not isinstance(spec, TritonSpec):
            return self._pool.run(spec.resources, BUILD_TIMEOUT_SECONDS)
        stored = self._with_triton(spec.store)
        signature = tuple("*" if kind[0] == "*" else kind for kind in spec.signature.values())
        is_wanted = self._for_launching and signature not in self._signatures
        if is_wanted and isinstance(stored, Stored):
            self._signatures.add(signature)
            with contextlib.suppress(Exception):  # loading the kernel will say what is wrong
                replace(spec, stored=stored).prepare_launcher()
        return stored

    def _with_triton(self, call: Callable[[], T]) -> T | BuildFailure:
        with self._hashing:  # once, and not by each thread
            warm_up = functools.partial(triton_build.warm_up_worker, triton_build.warm_up())
        variables = {"TRITON_CACHE_DIR": self._folder}
        return self._pool.run(call, BUILD_TIMEOUT_SECONDS, variables=variables, warm_up=warm_up)


Submit = Callable[[Spec], Build]
