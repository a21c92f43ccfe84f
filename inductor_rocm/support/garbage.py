"""Keep Python's garbage collector from slowing a compile."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 2**30

_lock = threading.Lock()
_usual: list[int] = []  # the user's threshold, once for each block that any thread is in


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Young objects are still collected. A full pass visits millions, many times a compile."""
    with _lock:
        young, middle, old = gc.get_threshold()
        _usual.append(_usual[0] if _usual else old)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            old = _usual.pop()
            if not _usual:
                gc.set_threshold(*gc.get_threshold()[:2], old)
