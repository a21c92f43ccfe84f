"""A process that runs compilers, so that a crash in one costs only it."""

from __future__ import annotations

import json
import os
import pickle
import sys
import threading

from inductor_rocm.runtime.processes import Message, replying

IDLE_SECONDS = 60


def serve() -> None:
    with replying() as reply:
        reply({"ready": True})
        while line := _next_line():
            reply(_answer(json.loads(line)))


def _next_line() -> str:
    """The timer has the second thread: on Windows, one that waits on stdin blocks loading DLLs."""
    timer = threading.Timer(IDLE_SECONDS, os._exit, [0])
    timer.start()
    try:
        return sys.stdin.readline()
    finally:
        timer.cancel()


def _answer(request: Message) -> Message:
    os.environ.update(request["variables"])
    try:  # the call comes from this process's own parent
        return {"result": pickle.dumps(pickle.loads(bytes.fromhex(request["call"]))()).hex()}
    except Exception as error:
        # The system's errors, such as a full disk, have a number. Those of ctypes have none: a
        # library that cannot be loaded, or on Windows one that crashed.
        is_systems = isinstance(error, MemoryError) or bool(getattr(error, "errno", None))
        return {
            "error": type(error).__name__,
            "message": str(error),
            "transient": is_systems,
            "spoilt": isinstance(error, OSError) and not is_systems,
        }


if __name__ == "__main__":
    serve()
