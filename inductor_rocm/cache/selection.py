"""Which entries a command applies to."""

from __future__ import annotations

import re
from dataclasses import dataclass

from inductor_rocm.cache.entry import Entry, Key, Status
from inductor_rocm.cache.errors import AmbiguousId, NoSuchEntry
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import MissingDependency
from inductor_rocm.support.dependencies import distribution_version

# ROCm's PyTorch, and nightly builds, bring Triton under other names.
_TRITON_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


@dataclass(frozen=True)
class Software:
    """The versions installed here, found without importing the packages."""

    torch: str
    tritons: frozenset[str]

    @classmethod
    def installed(cls) -> Software:
        if (torch := distribution_version("torch")) is None:
            raise MissingDependency(
                "torch is not installed here, so there is no telling which entries are stale. Run "
                "this command in the environment that compiles your models."
            )
        tritons = filter(None, map(distribution_version, _TRITON_DISTRIBUTIONS))
        return cls(torch, frozenset(map(_release, tritons)))

    def can_use(self, key: Key) -> bool:
        # A Triton that we cannot find gets the benefit of the doubt.
        same_triton = not self.tritons or _release(key.triton) in self.tritons
        return key.torch == self.torch and same_triton


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Conditions that an entry must all meet. One that is left out is met by any entry."""

    archs: frozenset[str] = frozenset()
    statuses: frozenset[Status] = frozenset()
    created_before: float | None = None
    stale_for: Software | None = None

    def __bool__(self) -> bool:
        return self != Selection()

    def matches(self, entry: Entry) -> bool:
        return (
            (not self.archs or _processor(entry.key.arch) in map(_processor, self.archs))
            and (not self.statuses or entry.status in self.statuses)
            and (self.created_before is None or entry.created < self.created_before)
            and (self.stale_for is None or not self.stale_for.can_use(entry.key))
        )


def find_id(store: Store, prefix: str) -> str:
    """Return the one id that starts with `prefix`."""
    found = [entry_id for entry_id in store.ids() if entry_id.startswith(prefix.lower())]
    if not found:
        raise NoSuchEntry(
            f"no entry in {store.directory} has an id that starts with {prefix!r}. "
            "`inductor-rocm cache list` shows the ids."
        )
    if len(found) > 1:
        raise AmbiguousId(
            f"{len(found)} ids start with {prefix!r}, such as {found[0]} and {found[1]}. "
            "Give more digits."
        )
    return found[0]


def _release(version: str) -> str:
    """Drop what follows the numbers: a wheel's "+rocm7.2.0" is not in `triton.__version__`."""
    return re.split(r"(?!\.?\d)", version, maxsplit=1)[0]


def _processor(arch: str) -> str:
    return arch.partition(":")[0].lower()
