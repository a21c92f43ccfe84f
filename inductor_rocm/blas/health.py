"""Probe once for each kind of GPU and dtype, and remember the answer here and on disk."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from inductor_rocm.blas import call, probe
from inductor_rocm.cache import probes
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics.targets import Target

_LOCK_PATIENCE_SECONDS = 300.0
# What decides which copy of a library is loaded, and where it looks for its kernels.
_PREFIXES = ("ROCBLAS_", "HIPBLASLT_", "DISABLE_ADDMM_")
_VARIABLES = ("HSA_OVERRIDE_GFX_VERSION", "LD_LIBRARY_PATH", "LD_PRELOAD", "ROCM_PATH")


@dataclass(frozen=True)
class Health:
    faults: Mapping[str, str]  # by route; "" for one that works
    unknown: str = ""  # why the probe gave no answer
    may_change: bool = False  # whether a run with the same options might get one


_known: dict[str, Health] = {}


def health(
    device: torch.device,
    target: Target,
    dtype: str,
    routes: Sequence[str],
    *,
    store: Store,
    deadline: float,
    excuse: Callable[[], Health | None],
) -> Health:
    """`excuse` is asked just before a probe. If it has an answer, that stands in for this call."""
    preferred = call.preferred()
    subject = f"{dtype} on {target.product} ({target.arch}), torch {torch.__version__}"
    facts = (subject, tuple(routes), preferred, visible_gpus(), _installation())
    probe_id = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    if probe_id in _known:
        return _known[probe_id]

    if (faults := probes.load(store, probe_id, routes)) is None:
        if excused := excuse():
            return excused
        patience = min(deadline - time.monotonic(), _LOCK_PATIENCE_SECONDS)
        with store.lock_id(probe_id, timeout=patience):  # ranks probe once between them
            if (faults := probes.load(store, probe_id, routes)) is None:
                try:
                    faults = probe.faults(device, dtype, routes, preferred, deadline)
                except probe.Inconclusive as error:  # not saved, but too slow to try per graph
                    return _known.setdefault(probe_id, Health({}, str(error), may_change=True))
                probes.save(store, probe_id, subject, faults)
                if any(faults.values()):  # a graph that was compiled with no probe may call it
                    store.invalidate()
    return _known.setdefault(probe_id, Health(faults))


def visible_gpus() -> list[str]:
    """One GPU that hipBLASLt does not support turns it off for all."""
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return sorted({getattr(gpu, "gcnArchName", gpu.name) for gpu in gpus})


def _installation() -> object:
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_PREFIXES) or name in _VARIABLES
    )
    return torch.__file__, torch.version.hip, torch.version.cuda, variables
