"""Which library calls may compute a problem, given the options and what works on the GPU."""

from __future__ import annotations

import os
import time
import warnings

import torch

from inductor_rocm.autotune.bench import Bench
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.routes import Routes
from inductor_rocm.blas import call, support
from inductor_rocm.blas.checks import OWN
from inductor_rocm.blas.health import Health, health
from inductor_rocm.cache.entry import LIBRARIES
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import settings
from inductor_rocm.errors import UnusableLibraryWarning
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import MIB, Target
from inductor_rocm.options import Options
from inductor_rocm.tables import format_bytes

# What a probe takes: a second process's GPU context and libraries, and the time to import torch.
PROBE_BYTES = 768 * MIB
PROBE_SECONDS = 10.0
_VARIABLES = ("TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_BLAS_PREFER_CUBLASLT")

_warned: set[str] = set()


def requested(options: Options) -> tuple[str, str] | None:
    """The one library that the user allows, and the words in which they asked."""
    if options.blas != "auto":
        return None if options.blas == "none" else (options.blas, f"blas={options.blas!r}")
    for value, library in (("1", "hipblaslt"), ("0", "rocblas")):
        for name in _VARIABLES:
            if os.environ.get(name) == value and call.preferred() != "ck":
                return library, f"{name}={value}"
    return None


class Router:
    """Finds the routes of one problem."""

    def __init__(self, options: Options, store: Store) -> None:
        self._options, self._store = options, store
        self.provisional = False  # a later run may learn what this one could not

    def routes(self, problem: GemmProblem, bench: Bench, target: Target, deadline: float) -> Routes:
        """Probes the libraries if that has not been done, until `deadline` at most."""
        chip, preferred = target.chip, call.preferred()
        if self._options.blas == "none":
            return _routes(chip, (), preferred, "blas='none'")
        if problem.dtype in ("int8", "fp8"):
            found = self._health(bench, target, problem.dtype, [OWN], deadline)
            fault = found.faults.get(OWN)
            note = f"PyTorch's own {problem.dtype} product fails here: {fault}" if fault else ""
            return _routes(chip, () if fault else (None,), "hipblaslt", note)

        ruled_out = {
            library: why
            for library in LIBRARIES
            if (why := support.obstacle(library, chip, problem.dtype, _rocm()))
        }
        doubtful = {preferred, *(name for name in LIBRARIES if name not in ruled_out)}
        found = self._health(bench, target, problem.dtype, [*sorted(doubtful), OWN], deadline)
        faults = ruled_out | dict(found.faults)
        return _choose(problem, chip, faults, found.unknown, requested(self._options))

    def _health(
        self, bench: Bench, target: Target, dtype: str, routes: list[str], deadline: float
    ) -> Health:
        found = health(
            bench.device,
            target,
            dtype,
            routes,
            store=self._store,
            deadline=deadline,
            excuse=lambda: self._excuse(bench, deadline),
        )
        self.provisional |= found.may_change
        return found

    def _excuse(self, bench: Bench, deadline: float) -> Health | None:
        memory, seconds = self._options.memory_budget, self._options.time_budget
        needs_memory = f"it needs {format_bytes(PROBE_BYTES)} of memory"
        if memory is not None and memory < PROBE_BYTES:
            return Health({}, f"{needs_memory}, which is over memory_budget")
        if seconds is not None and seconds < PROBE_SECONDS:
            return Health({}, f"it needs a time_budget of {PROBE_SECONDS:g} s")
        if time.monotonic() >= deadline:
            return Health({}, "the time budget ran out", may_change=True)
        if why := bench.obstacle():
            return Health({}, why, may_change=True)
        if bench.available_bytes(None) < PROBE_BYTES:
            return Health({}, needs_memory, may_change=True)
        return None


def _choose(
    problem: GemmProblem,
    chip: Chip,
    faults: dict[str, str],
    unprobed: str,
    request: tuple[str, str] | None,
) -> Routes:
    preferred, fixed = call.preferred(), settings.why_blas_is_fixed()
    if not problem.routable:
        fixed = "a product with a wider output has only PyTorch's own route"
    may_fuse = any(map(_has_vector_bias, (problem, *problem.siblings)))
    fuses = may_fuse and support.fuses_bias(chip, _rocm(), works=faults.get("hipblaslt") == "")
    is_matrix = min(problem.m.value, problem.n.value, problem.k.value) > 1
    own = "hipblaslt" if fuses and is_matrix else preferred

    def trouble(library: str, fault: str) -> str:
        name = support.title(library, chip)
        return f"{name} cannot compute {problem.dtype} on this GPU: {fault}"

    broken = ""
    if fault := faults.get(preferred):
        broken = trouble(preferred, fault)
    elif may_fuse and (fault := faults.get(OWN)):
        broken = trouble("hipblaslt", fault)

    if request:
        library, words = request
        if library == preferred and not broken and (library == "hipblaslt" or not fuses):
            return _routes(chip, (None,), library, words)
        if not faults.get(library) and not fixed:
            return _routes(chip, (library,), own, words)
        why = trouble(library, faults[library]) if faults.get(library) else fixed
        _warn(f"{words} is ignored, because {why}.")

    if unprobed:
        fixed = fixed or f"the libraries were not probed, as {unprobed}"
    if preferred not in LIBRARIES and not broken:
        fixed = fixed or "the user chose it"
    working = [] if fixed else [name for name in LIBRARIES if not faults.get(name)]
    if broken:
        stand_in = support.title(working[0], chip) if working else "our GEMM template"
        _warn(f"{broken}. Compiled graphs use {stand_in} instead.")
        return _routes(chip, tuple(working), own, broken)
    rivals = [n for n in working if n != own and not support.caveat(n, chip, problem.dtype)]
    return _routes(chip, (None, *rivals), own, fixed or "")


def _routes(chip: Chip, names: tuple[str | None, ...], own: str, note: str) -> Routes:
    """`own` is the library that PyTorch is expected to choose."""
    return Routes(
        names, {name: support.title(name or own, chip) for name in (None, *LIBRARIES)}, note
    )


def _has_vector_bias(problem: GemmProblem) -> bool:
    return bool(problem.bias and not problem.batch and problem.bias.strides[0].value == 0)


def _rocm() -> support.Version:
    return support.parse_version(torch.version.hip)


def _warn(message: str) -> None:
    if message not in _warned:  # Python's own filter forgets whenever anyone changes the filters
        _warned.add(message)
        warnings.warn(message, UnusableLibraryWarning, stacklevel=2)
