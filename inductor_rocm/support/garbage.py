"""Keep Python's garbage collector from slowing a compile."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Young objects are still collected. A full pass visits millions, many times a compile."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or an outer block, perhaps of another thread, restores it
            gc.set_threshold(*gc.get_threshold()[:2], old)
