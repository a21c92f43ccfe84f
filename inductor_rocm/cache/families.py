"""For problems that differ a little in length, which of them was searched in full.

A note holds the id of that problem's entry. It only saves time, so an unusable one is ignored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re

from inductor_rocm.cache import files
from inductor_rocm.cache.entry import Entry, Key
from inductor_rocm.cache.store import Store

SUFFIX = ".tuning.family"

_ID = re.compile(rb"[0-9a-f]{32}")


def load(store: Store, key: Key, family: str) -> Entry | None:
    """Return the entry of a problem of that family, which has the same key otherwise."""
    with contextlib.suppress(OSError):
        content = files.read_at_most(store.path(_id(store, key, family), SUFFIX), 32)
        return store.load(content.decode()) if _ID.fullmatch(content) else None
    return None


def save(store: Store, key: Key, family: str) -> None:
    with contextlib.suppress(OSError), store.writing():
        path = store.path(_id(store, key, family), SUFFIX)
        files.write_atomically(path, store.ids_of(key)[0].encode())


def _id(store: Store, key: Key, family: str) -> str:
    return store.ids_of(dataclasses.replace(key, problem=family))[0]
