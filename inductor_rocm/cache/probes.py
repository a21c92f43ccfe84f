"""What a probe of the libraries found. It can be found again, so an unusable file is ignored."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Mapping

from inductor_rocm.cache import fields, files, schema
from inductor_rocm.cache.errors import CacheIOError, FormatError
from inductor_rocm.cache.store import Store

SUFFIX = ".blas-probe.json"

_FORMAT = "inductor-rocm-blas-probe"
_MAX_BYTES = 2**16


def load(store: Store, probe_id: str, routes: Collection[str]) -> dict[str, str] | None:
    """Return what is wrong with each of `routes`, or "" for one that works."""
    with contextlib.suppress(OSError, ValueError, RecursionError, FormatError):
        document = json.loads(files.read_at_most(store.path(probe_id, SUFFIX), _MAX_BYTES))
        body = schema.open_envelope(document, _FORMAT)
        faults = fields.record(body.get("faults"), "faults", {*routes}, {*routes})
        return {route: fields.text(fault, route) for route, fault in faults.items()}
    return None


def any_in(store: Store) -> bool:
    with contextlib.suppress(CacheIOError):
        return bool(store.ids(SUFFIX))
    return False


def save(store: Store, probe_id: str, subject: str, faults: Mapping[str, str]) -> None:
    """`subject` is for people who open the file."""
    document = {
        "format": _FORMAT,
        "version": schema.VERSION,
        "subject": fields.clean(subject),
        "faults": {route: fields.clean(fault) for route, fault in faults.items()},
    }
    with contextlib.suppress(OSError), store.writing():
        files.write_atomically(store.path(probe_id, SUFFIX), f"{json.dumps(document)}\n".encode())
