"""Note which candidate is running for the first time. If it ends the process, the note stays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from inductor_rocm.cache import files
from inductor_rocm.cache.entry import Config, Key
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import KernelFault
from inductor_rocm.support.fingerprint import digest

SUFFIX = ".tuning.running"

_MAX_BYTES = 4096


class Suspects:
    """Those of one problem. Without a usable disk there are none."""

    def __init__(self, store: Store, key: Key) -> None:
        self._store, self._path = store, store.path(store.ids_of(key)[0], SUFFIX)
        self._earlier: list[bytes] = []
        with contextlib.suppress(OSError):
            self._earlier = files.read_at_most(self._path, _MAX_BYTES).split()

    def __contains__(self, config: Config) -> bool:
        return bool(self._earlier) and _name(config) in self._earlier

    @contextlib.contextmanager
    def running(self, config: Config) -> Iterator[None]:
        self._save([*self._earlier, _name(config)])
        try:
            yield
        except KernelFault:
            self._earlier.append(_name(config))
            raise
        finally:
            self._save(self._earlier)

    def forget(self) -> None:
        """Once the problem's entry has them."""
        self._save([])

    def _save(self, names: list[bytes]) -> None:
        with contextlib.suppress(OSError):
            if names:
                with self._store.writing():
                    files.write_atomically(self._path, b"\n".join(names))
            else:
                self._path.unlink(missing_ok=True)


def _name(config: Config) -> bytes:
    return digest(config).encode()
