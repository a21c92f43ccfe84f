"""Build candidates in parallel, in processes that may abort or hang without taking us along."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from inductor_rocm.compat import settings, triton_build
from inductor_rocm.compat.triton_build import Resources, TritonSpec
from inductor_rocm.runtime.build_pool import BuildFailure, BuildPool
from inductor_rocm.runtime.hip.build import HipSpec

BUILD_TIMEOUT_SECONDS = 60.0  # a GEMM builds in a second or two
_MOST_STARTED_IDLE = 16  # a layer has about so many candidates

Spec = TritonSpec | HipSpec
Build = Future[Resources | BuildFailure]


def ranks_on_host() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    return max(int(ranks), 1) if ranks.isdigit() else 1


def share_of_processes() -> int:
    """Ranks divide Inductor's `compile_threads` between them."""
    return max(settings.compile_processes() // ranks_on_host(), 1)


class Builder:
    """Runs up to `processes` builds at once. Leaving the `with` block abandons the rest."""

    def __init__(self, processes: int) -> None:
        self._threads = ThreadPoolExecutor(processes, thread_name_prefix="inductor_rocm_build")
        self._pool, self._processes = BuildPool(), processes
        self._foreseen: dict[str, tuple[Spec, Build]] = {}

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)

    def warm_up(self) -> None:
        """Start the processes, each of which takes a second before it can build."""
        for _ in range(min(self._processes, _MOST_STARTED_IDLE)):
            self._threads.submit(self._pool.run, tuple, 60, warm_up=triton_build.warm_up)

    def foresee(self, spec: Spec) -> Build:
        """Start a build that `submit` may ask for later. It gives way to those that are needed."""
        if (name := repr(spec)) not in self._foreseen:
            self._foreseen[name] = spec, self._queue(spec)
        return self._foreseen[name][1]

    def submit(self, spec: Spec) -> Build:
        """Start a build. If it succeeds, the kernel is in its compiler's disk cache."""
        _, build = self._foreseen.pop(repr(spec), (spec, None))
        build = self._queue(spec) if build is None or build.cancel() else build
        for name, (other, waiting) in self._foreseen.items():
            if waiting.cancel():
                self._foreseen[name] = other, self._queue(other)
        return build

    def _queue(self, spec: Spec) -> Build:
        return self._threads.submit(
            self._pool.run,
            spec.resources,
            BUILD_TIMEOUT_SECONDS,
            variables={"TRITON_CACHE_DIR": triton_build.cache_directory()},
            warm_up=triton_build.warm_up if isinstance(spec, TritonSpec) else tuple,
        )


Submit = Callable[[Spec], Build]
