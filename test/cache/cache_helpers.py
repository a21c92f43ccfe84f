"""Made-up entries, and ways to run the cache command. No time here is a measurement."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from inductor_rocm.cache import schema
from inductor_rocm.cache.entry import Entry, Key, Outcome, Status, Trial
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics import GemmConfig

SAMPLES = Path(__file__).parent / "samples"
CONFIG = GemmConfig(block_m=64, block_n=64, block_k=32, num_warps=4, num_stages=2)


def make_key(index: int = 0, **changes: Any) -> Key:
    key = Key(
        problem=f"mm fp16 {index + 1}x64x32 a=32,1 b=1,32",
        arch="gfx0000",
        cus=8,
        runtime="rocm 0.0.0",
        torch="0.0.0",
        triton="0.0.0",
        template="0123456789abcdef",
        settings=(("blas_library", "default"),),
    )
    return dataclasses.replace(key, **changes)


def make_entry(index: int = 0, **changes: Any) -> Entry:
    entry = Entry(
        key=make_key(index),
        effort="quick",
        status=Status.COMPLETE,
        created=1e9 + index,
        trials=(
            Trial(config=CONFIG, outcome=Outcome.BEST, seconds=0.001),
            Trial(config=None, outcome=Outcome.TIMED, seconds=0.002),
        ),
    )
    return dataclasses.replace(entry, **changes)


def filled(directory: Path, *entries: Entry) -> Store:
    store = Store(directory)
    for entry in entries:
        assert store.put(entry)
    return store


def file_of(store: Store, entry: Entry) -> Path:
    return store.path(schema.entry_id(entry.key))


def make_newer(path: Path) -> bytes:
    """Turn a file into one of the next format version, and return its content."""
    content = path.read_bytes().replace(
        b'"version":%d' % schema.VERSION, b'"version":%d' % (schema.VERSION + 1)
    )
    path.write_bytes(content)
    return content


def snapshot(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def child_environment(directory: Path) -> dict[str, str]:
    """Let a child process import what this one can, and give it a cache."""
    path = os.pathsep.join(sys.path)
    return {**os.environ, "PYTHONPATH": path, "INDUCTOR_ROCM_CACHE_DIR": str(directory)}
