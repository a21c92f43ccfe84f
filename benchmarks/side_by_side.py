"""Compile a benchmark's cases in a process each, and then time them one at a time."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from turns import share_cores, tune_in_turns

# Compiles a case, and returns the function that times it. It must be possible to pickle it.
Case = Callable[[], Callable[[], Any]]


def results(cases: Mapping[Any, Case], patience: float | None = None) -> Iterator[tuple[Any, Any]]:
    """Each case's name and figures. One that fails, or outlasts `patience` seconds, is left out."""
    share_cores(len(cases))
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + (patience or 1e6)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["INDUCTOR_ROCM_CACHE_DIR"] = folder
        workers = {}
        for name, case in cases.items():
            ours, theirs = context.Pipe()
            workers[name] = context.Process(target=_work, args=(case, Path(folder), theirs)), ours
            workers[name][0].start()
            theirs.close()
        ready = {}
        for name, (process, pipe) in workers.items():
            if _answer(pipe, deadline - time.monotonic()):
                ready[name] = pipe
            else:
                print(f"{name} did not compile", flush=True)
                process.kill()
        for name, pipe in ready.items():
            pipe.send("time it")
            if (figures := _answer(pipe, 600)) is not None:
                yield name, figures
        for process, _ in workers.values():
            process.join()


def _answer(pipe: Connection, seconds: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else None
    except EOFError:
        return None


def _work(case: Case, folder: Path, pipe: Connection) -> None:
    tune_in_turns(folder)
    try:
        measure = case()
        pipe.send("compiled")
        pipe.recv()
        pipe.send(measure())
    except Exception:
        traceback.print_exc()
    pipe.close()
