"""Do a process's one-off chores in threads, while Dynamo traces its first graph.

A compile for a GPU hashes Triton's files, builds Triton's driver and looks for HIP's libraries.
Those need the interpreter for little of their time. Hashing PyTorch's thousands of small files is
no such chore: in a thread, it slows Dynamo by more than it saves.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable

import torch

from inductor_rocm.compat import triton_build
from inductor_rocm.runtime.hip.driver import find_driver
from inductor_rocm.runtime.hip.rtc import find_rtc

# A thread waits this long for the interpreter after each of its reads, of which there are hundreds.
_SWITCH_SECONDS = 1e-4

_hashing: threading.Thread | None = None


def begin() -> None:
    global _hashing
    if _hashing is None and torch.cuda.is_initialized():
        _hashing = _start(_hash_triton)
        _start(triton_build.load_driver)
        for find in (find_rtc, find_driver):
            _start(functools.partial(find, "hip" if torch.version.hip else "cuda"))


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
