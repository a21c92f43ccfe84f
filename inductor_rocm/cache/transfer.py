"""Move entries between caches, by way of an export."""

from __future__ import annotations

import errno
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from inductor_rocm.cache import exports
from inductor_rocm.cache.destinations import Destination
from inductor_rocm.cache.entry import Entry, Key, Outcome
from inductor_rocm.cache.errors import (
    CacheIOError,
    FormatError,
    InvalidData,
    NewerFormat,
    WouldOverwrite,
)
from inductor_rocm.cache.private import concealed_key
from inductor_rocm.cache.store import MOVE_IT, Store
from inductor_rocm.errors import InvalidValue

STANDARD_STREAM = "-"


@dataclass
class Merge:
    """What became of imported entries."""

    added: int = 0
    improved: int = 0
    kept: int = 0  # the cache's own entry was as good or better
    newer_kept: int = 0  # the cache's own entry is from a later release


def write_export(entries: Sequence[Entry], file: str, *, force: bool = False) -> None:
    """Write an export atomically. Without `force`, nothing that the file holds is lost."""
    content = exports.dump_export(entries)
    if len(content) > exports.MAX_BYTES:
        raise InvalidValue(
            f"these {len(entries)} entries exceed an export's limit of {exports.MAX_BYTES >> 20} "
            "MiB. Export them in parts with --arch or --status, or prune the cache."
        )
    if is_standard_output(file):
        sys.stdout.buffer.write(content)
        return
    destination = Destination(file)
    try:
        if destination.is_special():
            raise InvalidValue(f"{file} is not a regular file. Name one, or - for standard output.")
        if not force and destination.has_content():
            _require_superseded(destination.path, entries)
        destination.write(content)
    except OSError as error:
        raise CacheIOError(
            f"cannot write {file}: {error.strerror}. Name a file in a directory that exists, is "
            "writable and has room."
        ) from None


def is_standard_output(file: str) -> bool:
    return Destination(file).descriptor() == 1


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    """Return the best entry of each key. A cache that 0.1.0 has written to may hold two."""
    best: dict[Key, Entry] = {}
    for entry in entries:
        key = concealed_key(entry.key)
        if key not in best or not _is_as_good(best[key], entry):
            best[key] = entry
    return list(best.values())


def read_export(file: str) -> list[Entry]:
    """Return an export's entries, having checked all of it."""
    name = "standard input" if file == STANDARD_STREAM else file
    try:
        if file == STANDARD_STREAM:
            if sys.stdin is None:
                raise OSError(errno.EBADF, "it is closed")
            return exports.load_export(sys.stdin.buffer)
        with open(os.path.expanduser(file), "rb") as stream:
            return exports.load_export(stream)
    except OSError as error:
        raise CacheIOError(
            f"cannot read {name}: {error.strerror}. Name a file that `inductor-rocm cache export` "
            "wrote."
        ) from None
    except NewerFormat as error:
        raise NewerFormat(
            f"{name} seems to be from a later release: {error}. Upgrade inductor-rocm to read it."
        ) from None
    except InvalidData as error:
        raise InvalidData(
            f"{name} is not a valid export: {error}. Write it again with "
            "`inductor-rocm cache export`."
        ) from None


def merge(store: Store, entries: Sequence[Entry]) -> Merge:
    """Add entries to a cache, each only if it is better than the one that the cache has."""
    counts = Merge()
    try:
        for entry in entries:
            existed = any(store.path(each).exists() for each in store.ids_of(entry.key))
            try:
                if not store.write(entry, keep=functools.partial(_is_as_good, new=entry)):
                    counts.kept += 1
                elif existed:
                    counts.improved += 1
                else:
                    counts.added += 1
            except NewerFormat:
                counts.newer_kept += 1
    except OSError as error:
        raise CacheIOError(
            f"cannot write to {store.directory}: {error.strerror}. {counts.added + counts.improved}"
            f" of {len(entries)} entries were saved, and it is safe to import again. {MOVE_IT}"
        ) from None
    finally:
        # An import that changes nothing, as at each start of a container, keeps compiled graphs.
        if counts.added or counts.improved:
            store.invalidate()
    return counts


def _is_as_good(old: Entry, new: Entry) -> bool:
    """On equal merit the old entry stays, as it is the likelier to be from this very card."""
    wrong_here = {trial.config for trial in old.trials if trial.outcome is Outcome.WRONG}
    return _merit(old) >= _merit(new) or (new.best is not None and new.best.config in wrong_here)


def _merit(entry: Entry) -> tuple[int, bool, float]:
    return entry.status.merit, entry.effort == "full", entry.work_fraction


def _require_superseded(path: Path, entries: Sequence[Entry]) -> None:
    """Refuse to replace a file, unless importing it would add nothing to `entries`."""
    try:
        with open(path, "rb") as stream:
            earlier = exports.load_export(stream)
    except FormatError as error:
        what = "from a later release" if isinstance(error, NewerFormat) else "not an export"
        raise WouldOverwrite(
            f"{path} exists and is {what}. Choose another name, or replace it with --force."
        ) from None
    ours = {concealed_key(entry.key): entry for entry in entries}
    rivals = [(ours.get(concealed_key(entry.key)), entry) for entry in earlier]
    if lost := sum(new is None or not _is_as_good(new, old) for new, old in rivals):
        raise WouldOverwrite(
            f"replacing {path} would lose {lost} of its {len(earlier)} entries, which this export "
            "lacks or has worse. Choose another name, keep them by running `inductor-rocm cache "
            "import` on it first, or drop them with --force."
        )
