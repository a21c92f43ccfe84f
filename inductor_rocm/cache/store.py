"""The cache on disk: one file per entry, so that damage to one costs only that one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from inductor_rocm.cache import files, private, schema
from inductor_rocm.cache.entry import Entry, Key
from inductor_rocm.cache.errors import CacheIOError, FormatError, InvalidData, NewerFormat
from inductor_rocm.errors import (
    CacheUnavailableWarning,
    CacheWarning,
    CorruptEntryWarning,
    NewerEntryWarning,
)
from inductor_rocm.support.quantities import unquoted

# The suffixes that follow an id. The folder may hold other people's files, so they are distinctive.
ENTRY = ".tuning.json"
SET_ASIDE = ".tuning.corrupt"
LOCK = ".tuning.lock"

MOVE_IT = "Set INDUCTOR_ROCM_CACHE_DIR to a directory that you can read and write."

_WRITE_LOCK_SECONDS = 10  # a write takes a millisecond, so a holder this slow has been suspended
_TOKEN = re.compile(rb"[0-9a-f]{32}")

_warned: set[tuple[type[CacheWarning], Path]] = set()


def default_directory() -> Path:
    if chosen := unquoted(os.environ.get("INDUCTOR_ROCM_CACHE_DIR", "")):
        return Path(os.path.expanduser(chosen))
    try:
        return platformdirs.user_cache_path("inductor_rocm", appauthor=False)
    except RuntimeError:  # the account has no home
        return Path("~/.cache/inductor_rocm")


class Store:
    """Tuning results, shared by any number of processes.

    `get`, `put`, `lock`, `generation` and `invalidate` serve compiles. Nothing that is wrong with
    the disk makes them raise. The other methods serve commands, and do raise.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = (default_directory() if directory is None else Path(directory)).absolute()
        self.folder = self.directory / "tuning"
        self._generation = self.folder / "inductor-rocm.generation"

    def get(self, key: Key) -> Entry | None:
        entry = next(filter(None, map(self.load, self.ids_of(key))), None)
        # The stored key may hold digests in place of the caller's text. The tuner logs messages.
        return dataclasses.replace(private.concealed(entry), key=key) if entry else None

    def put(self, entry: Entry) -> bool:
        """Save an entry in place of its key's earlier one, and return whether that worked."""
        try:
            return self.write(entry)
        except NewerFormat as error:
            self._warn_newer(schema.entry_id(entry.key), error)
        except InvalidData as error:
            message = f"the result for {entry.key.problem} is not saved: {error}. Please report it."
            warnings.warn(message, CacheUnavailableWarning, stacklevel=2)
        except OSError as error:
            message = (
                f"cannot write to {self.directory} ({error.strerror}), so tuning results will not "
                f"outlast this process. {MOVE_IT}"
            )
            _warn_once(CacheUnavailableWarning, self.directory, message)
        return False

    def lock(self, key: Key, *, timeout: float) -> contextlib.AbstractContextManager[bool]:
        """Claim the tuning of one problem. Yields False if another holder outlasts `timeout`."""
        return self.lock_id(schema.entry_id(key), timeout=timeout)

    def lock_id(self, file_id: str, *, timeout: float) -> contextlib.AbstractContextManager[bool]:
        return files.locked(self.path(file_id, LOCK), timeout)

    def generation(self) -> str:
        """Return a token that changes when graphs compiled from earlier entries are out of date."""
        if token := self._token():
            return token
        with self.writing():
            if not self._token():
                self._renew_token()
            return self._token() or "unwritable"

    def invalidate(self) -> None:
        """Change the generation."""
        with self.writing():
            self._renew_token()

    def path(self, entry_id: str, suffix: str = ENTRY) -> Path:
        return self.folder / f"{entry_id}{suffix}"

    def ids_of(self, key: Key) -> list[str]:
        """The id that a key's entry is saved under, and then 0.1.0's id for it, if that differs."""
        keys = dict.fromkeys((private.concealed_key(key), private.verbatim_key(key)))
        return [schema.entry_id(each) for each in keys]

    def names(self, pattern: str) -> list[str]:
        """Return the folder's files whose whole name matches a regular expression, sorted."""
        matches = re.compile(pattern).fullmatch
        try:
            with os.scandir(self.folder) as found:
                return sorted(f.name for f in found if matches(f.name) and not f.is_dir())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CacheIOError(f"cannot list {self.folder}: {error.strerror}. {MOVE_IT}") from None

    def ids(self, suffix: str = ENTRY) -> list[str]:
        names = self.names("[0-9a-f]{32}" + re.escape(suffix))
        return [name.removesuffix(suffix) for name in names]

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Yield each usable entry with its id, and warn of the others as `get` does."""
        for entry_id in self.ids():
            if entry := self.load(entry_id):
                yield entry_id, entry

    def load(self, entry_id: str) -> Entry | None:
        """Return an entry, or None with a warning if it is unusable."""
        try:
            return self.read(entry_id)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            message = f"cannot read {self.path(entry_id)} ({error.strerror}). {MOVE_IT}"
            _warn_once(CacheUnavailableWarning, self.folder, message)
        except NewerFormat as error:
            self._warn_newer(entry_id, error)
        except InvalidData:
            return self._set_aside(entry_id)
        return None

    def read(self, entry_id: str) -> Entry:
        """Return an entry, or raise a FormatError or an OSError. Changes nothing."""
        # Joined as strings, since building a Path takes as long as reading the file.
        content = files.read_at_most(f"{self.folder}/{entry_id}{ENTRY}", schema.MAX_ENTRY_BYTES)
        entry = schema.load_entry(content)
        if schema.entry_id(entry.key) != entry_id:
            raise InvalidData("its key does not match its file name")
        return entry

    def write(self, entry: Entry, *, keep: Callable[[Entry], bool] = lambda old: False) -> bool:
        """Save an entry unless there is an earlier one to `keep`, and return whether it was saved.

        Raises NewerFormat rather than overwrite a later release's entry.
        """
        entry_id, *former_ids = self.ids_of(entry.key)
        content = schema.dump_entry(private.concealed(entry))
        schema.load_entry(content)  # never write what would be set aside when it is read
        with self.writing():
            for each in (entry_id, *former_ids):
                with contextlib.suppress(InvalidData, FileNotFoundError):
                    if keep(self.read(each)):
                        return False
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_atomically(self.path(entry_id), content)
            for each in former_ids:
                with contextlib.suppress(OSError):
                    self.path(each).unlink()
        return True

    def writing(self) -> contextlib.AbstractContextManager[object]:
        """Keep other writers out while a file is checked and then changed. Not re-entrant.

        Every write is atomic by itself, so one that cannot get this lock goes ahead without it.
        """
        return files.locked(self.folder / "inductor-rocm.lock", _WRITE_LOCK_SECONDS)

    def _set_aside(self, entry_id: str) -> Entry | None:
        """Move a corrupt entry away, unless another process has since replaced or moved it."""
        path, aside = self.path(entry_id), self.path(entry_id, SET_ASIDE)
        with self.writing():
            try:
                return self.read(entry_id)
            except InvalidData as error:
                damage = f"the tuning entry {path} is corrupt: {error}."
            except (FormatError, OSError):
                return None
            try:
                files.patiently(os.replace, path, aside)
            except OSError as error:
                message = f"{damage} It is ignored, as it cannot be moved ({error.strerror})."
                _warn_once(CorruptEntryWarning, path, message)
                return None
            self._renew_token()
        message = f"{damage} It is set aside as {aside.name}, and its problem will be tuned again."
        warnings.warn(message, CorruptEntryWarning, stacklevel=4)
        return None

    def _warn_newer(self, entry_id: str, error: NewerFormat) -> None:
        message = (
            f"the tuning entry {self.path(entry_id)} is from a later release: {error}. Such "
            "entries are left intact and not used. Upgrade inductor-rocm, or give this release "
            "its own INDUCTOR_ROCM_CACHE_DIR."
        )
        _warn_once(NewerEntryWarning, self.directory, message)

    def _token(self) -> str | None:
        try:
            content = files.read_at_most(self._generation, 32)
        except OSError:
            return None
        return content.decode() if _TOKEN.fullmatch(content) else None

    def _renew_token(self) -> None:
        # Random rather than counted, so that a recreated directory never repeats an old token.
        try:
            files.write_atomically(self._generation, os.urandom(16).hex().encode())
        except OSError:  # a full disk still lets the old token go
            with contextlib.suppress(OSError):
                self._generation.unlink()


def _warn_once(category: type[CacheWarning], subject: Path, message: str) -> None:
    # Python's own filter forgets what it has shown whenever anyone changes the filters.
    if (category, subject) not in _warned:
        _warned.add((category, subject))
        warnings.warn(message, category, stacklevel=3)
