"""Do a process's one-off chores while Dynamo traces its first graph.

Inductor's workers and the probe each take seconds to import PyTorch, so their processes start now.
Threads hash Triton's files, build Triton's driver and look for HIP's libraries, which need the
interpreter for little of their time. Hashing PyTorch's thousands of small files is no such chore:
in a thread, it slows Dynamo by more than it saves.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from inductor_rocm.cache import probes
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import compile as inductor
from inductor_rocm.compat import frames, triton_build
from inductor_rocm.errors import InductorRocmError
from inductor_rocm.options import Options
from inductor_rocm.runtime.hip.driver import find_driver
from inductor_rocm.runtime.hip.rtc import find_rtc
from inductor_rocm.support.garbage import without_full_collections
from inductor_rocm.tuning.builder import ranks_on_host
from inductor_rocm.tuning.vendor import probe

# A thread waits this long for the interpreter after each of its reads, of which there are hundreds.
_SWITCH_SECONDS = 1e-4

_hashing: threading.Thread | None = None


def claim(
    is_ours: Callable[[str | None], bool], read: Callable[[Mapping[str, Any]], Options]
) -> None:
    """`is_ours` gets a backend's name, and `read` the options that `torch.compile` has for it."""

    def scope(
        backend: str | None, given: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        with contextlib.suppress(InductorRocmError):  # the compile reports a bad option
            if is_ours(backend):
                return while_tracing(read(given))
        return contextlib.nullcontext()

    frames.around_tracing(scope)


@contextlib.contextmanager
def while_tracing(options: Options) -> Iterator[None]:
    """In force while Dynamo compiles a frame for our backend."""
    global _hashing
    with without_full_collections(), contextlib.ExitStack() as processes:
        if _hashing is None and torch.cuda.is_initialized():
            if options.library_allowed and ranks_on_host() == 1 and not probes.any_in(Store()):
                processes.enter_context(probe.standing_by())
            _hashing = _start(_hash_triton)
            _start(triton_build.load_driver)
            for find in (find_rtc, find_driver):
                _start(functools.partial(find, "hip" if torch.version.hip else "cuda"))
            inductor.start_workers(options.inductor)
        yield


def finish() -> None:
    """Inductor needs the hash at once, and would start it afresh."""
    if _hashing:
        _hashing.join()


def _hash_triton() -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        triton_build.warm_up()
    finally:
        sys.setswitchinterval(usual)


def _start(chore: Callable[[], object]) -> threading.Thread:
    """Whoever needs a chore that has failed will try it again, and report the error."""

    def run() -> None:
        with contextlib.suppress(Exception):
            chore()

    thread = threading.Thread(target=run, name="inductor_rocm_head_start", daemon=True)
    thread.start()
    return thread
