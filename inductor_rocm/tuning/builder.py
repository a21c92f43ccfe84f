"""Build candidates in parallel, in processes that may abort or hang without taking us along."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

from inductor_rocm.compat import triton_build
from inductor_rocm.compat.triton_build import Resources, TritonSpec
from inductor_rocm.runtime.build_pool import BuildFailure, BuildPool
from inductor_rocm.runtime.hip.build import HipSpec

BUILD_TIMEOUT_SECONDS = 60.0  # a GEMM builds in a second or two


class Builder:
    """Runs up to `processes` builds at once. Leaving the `with` block abandons the rest."""

    def __init__(self, processes: int) -> None:
        self._threads = ThreadPoolExecutor(processes, thread_name_prefix="inductor_rocm_build")
        self._pool = BuildPool()

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)

    def submit(self, spec: TritonSpec | HipSpec) -> Future[Resources | BuildFailure]:
        """Start a build. If it succeeds, the kernel is in its compiler's disk cache."""
        return self._threads.submit(
            self._pool.run,
            spec.resources,
            BUILD_TIMEOUT_SECONDS,
            variables={"TRITON_CACHE_DIR": triton_build.cache_directory()},
            warm_up=triton_build.warm_up if isinstance(spec, TritonSpec) else tuple,
        )
