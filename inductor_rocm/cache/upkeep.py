"""Count, check and delete the cache's files. Only files that have our names are ever touched."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from inductor_rocm.cache import families, files, probes, suspects
from inductor_rocm.cache.entry import Entry
from inductor_rocm.cache.errors import CacheIOError, InvalidData, NewerFormat
from inductor_rocm.cache.selection import Selection
from inductor_rocm.cache.store import LOCK, SET_ASIDE, Store


@dataclass(frozen=True)
class Unusable:
    """An entry that this release cannot use."""

    path: str
    state: Literal["corrupt", "newer", "unreadable"]
    cause: str


@dataclass
class Survey:
    """What a cache holds."""

    entries: int = 0
    bytes: int = 0
    oldest: float | None = None
    newest: float | None = None
    by_status: Counter[str] = field(default_factory=Counter)
    by_arch: Counter[str] = field(default_factory=Counter)
    by_software: Counter[str] = field(default_factory=Counter)
    template_wins: int = 0
    set_aside: int = 0
    unusable: list[Unusable] = field(default_factory=list)


@dataclass
class Removal:
    """What was deleted, or on a dry run would be."""

    entries: list[str] = field(default_factory=list)  # ids
    leftovers: int = 0  # entries that were set aside, and the files of killed writers
    bytes: int = 0
    newer_kept: int = 0


def survey(store: Store) -> Survey:
    """Read and check every entry. Changes nothing, even where an entry is corrupt."""
    found = Survey(set_aside=len(store.ids(SET_ASIDE)))
    for entry_id in store.ids():
        found.bytes += _size(store.path(entry_id))
        entry = _inspect(store, entry_id)
        if isinstance(entry, Unusable):
            found.unusable.append(entry)
        elif entry:
            key = entry.key
            found.entries += 1
            found.oldest = min(entry.created, found.oldest or entry.created)
            found.newest = max(entry.created, found.newest or entry.created)
            found.by_status[entry.status.value] += 1
            found.by_arch[key.arch] += 1
            found.by_software[f"{key.runtime}, torch {key.torch}, Triton {key.triton}"] += 1
            found.template_wins += entry.winner() is not None
    return found


def prune(store: Store, selection: Selection, *, dry_run: bool = False) -> Removal:
    """Delete leftovers, and the entries that match. An empty selection deletes no sound entry."""

    def is_unwanted(entry: Entry | Unusable) -> bool:
        if isinstance(entry, Unusable):
            return entry.state == "corrupt"
        return bool(selection) and selection.matches(entry)

    return _sweep(store, is_unwanted, dry_run)


def clear(store: Store, *, newer_too: bool = False) -> Removal:
    """Delete every entry, probe and leftover. A later release's entries need `newer_too`."""
    removal = _sweep(store, lambda entry: newer_too or not _is_newer(entry), dry_run=False)
    for suffix in (probes.SUFFIX, families.SUFFIX, suspects.SUFFIX):
        for path in [store.path(each, suffix) for each in store.ids(suffix)]:
            removal.bytes += _size(path)
            _unlink(path)
    if store.folder.is_dir():  # even if it was empty: a graph may rest on unsaved results
        store.invalidate()
    return removal


def _sweep(store: Store, is_unwanted: Callable[[Entry | Unusable], bool], dry_run: bool) -> Removal:
    if store.folder.is_symlink():
        raise CacheIOError(
            f"{store.folder} is a symbolic link, and nothing is deleted through one. Replace it "
            "with a directory, and move the cache with INDUCTOR_ROCM_CACHE_DIR instead."
        )
    removal = Removal()
    writing = contextlib.nullcontext if dry_run else store.writing

    def delete(path: Path) -> None:
        removal.bytes += _size(path)
        if not dry_run:
            _unlink(path)

    try:
        for entry_id in store.ids():
            entry = _inspect(store, entry_id)
            if entry and is_unwanted(entry):
                with writing():
                    if _inspect(store, entry_id) == entry:  # and not tuned again in the meantime
                        delete(store.path(entry_id))
                        removal.entries.append(entry_id)
            else:
                removal.newer_kept += _is_newer(entry)
    finally:
        if removal.entries and not dry_run:
            store.invalidate()

    leftovers = [store.path(entry_id, SET_ASIDE) for entry_id in store.ids(SET_ASIDE)]
    leftovers += [store.folder / name for name in store.names(files.PARTIAL_NAME)]
    for path in leftovers:
        with writing():  # a writer that is alive has renamed its partial file by now
            if os.path.lexists(path):
                delete(path)
                removal.leftovers += 1
    if not dry_run:
        _remove_idle_locks(store)
    return removal


def _remove_idle_locks(store: Store) -> None:
    for entry_id in store.ids(LOCK):
        path = store.path(entry_id, LOCK)
        if files.is_lock(path):
            with files.locked(path, timeout=0) as is_idle:
                if is_idle and sys.platform != "win32":
                    _unlink(path)
            if is_idle and sys.platform == "win32":  # which deletes no file that anyone has open
                with contextlib.suppress(OSError):
                    path.unlink()


def _inspect(store: Store, entry_id: str) -> Entry | Unusable | None:
    try:
        return store.read(entry_id)
    except FileNotFoundError:  # another process has just deleted it
        return None
    except InvalidData as error:
        return Unusable(str(store.path(entry_id)), "corrupt", str(error))
    except NewerFormat as error:
        return Unusable(str(store.path(entry_id)), "newer", str(error))
    except OSError as error:
        return Unusable(str(store.path(entry_id)), "unreadable", str(error.strerror))


def _is_newer(entry: Entry | Unusable | None) -> bool:
    return isinstance(entry, Unusable) and entry.state == "newer"


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0


def _unlink(path: Path) -> None:
    try:
        files.patiently(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise CacheIOError(
            f"cannot delete {path}: {error.strerror}. Run this as the user who owns the cache, "
            "on a disk that is writable."
        ) from None
