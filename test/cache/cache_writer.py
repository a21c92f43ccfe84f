"""A process for test_cache_processes.py: `cache_writer.py FIRST COUNT [DIE_AT]`.

It prints the generation, then the index of each entry once it is saved. At entry DIE_AT it is
killed with half of the file written, and with both the entry's lock and the write lock held.
"""

from __future__ import annotations

import os
import sys

import psutil
from cache_helpers import make_entry, make_key

from inductor_rocm.cache.store import Store

SHARED = 10**6  # the index of an entry that every writer keeps replacing


def die_mid_write(partial: str, destination: str) -> None:
    os.truncate(partial, os.path.getsize(partial) // 2)
    psutil.Process().kill()


def main(first: int, count: int, die_at: int | None = None) -> None:
    store = Store()
    print("ready", flush=True)
    sys.stdin.read()  # so that all start together
    print(store.generation(), flush=True)
    for index in range(first, first + count):
        assert store.put(make_entry(SHARED, reason="x" * (index % 400)))
        assert store.get(make_key(SHARED))
        with store.lock(make_key(index), timeout=0) as held:
            if index == die_at:
                os.replace = die_mid_write
            assert held
            assert store.put(make_entry(index))
        print(index, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
