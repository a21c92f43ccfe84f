"""Which library calls may compute a problem, given the options and what works on the GPU."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from inductor_rocm.cache.entry import LIBRARIES
from inductor_rocm.compat import blas, settings
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.options import Options
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.task import AnyTask
from inductor_rocm.tuning.vendor import call, support
from inductor_rocm.tuning.vendor.probe_worker import OWN
from inductor_rocm.tuning.vendor.prober import Prober, rocm_version, warn_once, warn_unprobed

_VARIABLES = ("TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_BLAS_PREFER_CUBLASLT")


def requested(options: Options) -> tuple[str, str] | None:
    """The one library that the user allows, and the words in which they asked."""
    if options.blas != "auto":
        return None if options.blas == "none" else (options.blas, f"blas={options.blas!r}")
    for value, library in (("1", "hipblaslt"), ("0", "rocblas")):
        for name in _VARIABLES:
            if os.environ.get(name) == value and call.preferred() != "ck":
                return library, f"{name}={value}"
    return None


def gemm_rivals(problem: GemmProblem, prober: Prober) -> Rivals:
    """Only a library that a probe has found working is among them."""
    chip, request = prober.runtime.target.chip, requested(prober.options)
    if prober.options.blas == "none":
        return _rivals(chip, (), call.preferred(), "blas='none'")
    found = prober.findings(problem.dtype)
    if found.unknown:
        if request:
            warn_unprobed(request[1], found.unknown)
        return Rivals.unprobed(found.unknown)
    if problem.dtype in ("int8", "fp8"):
        fault = found.faults[OWN]
        note = f"PyTorch's own {problem.dtype} matmul fails here: {fault}" if fault else ""
        return _rivals(chip, () if fault else (None,), "hipblaslt", note)
    rivals = _choose(problem, chip, found.faults, request)
    return replace(rivals, own_works=not found.faults.get(call.preferred()))


def keeping_subnormals(task: AnyTask, selector: Selector) -> LibraryChoice | None:
    """Leave a gradient to rocBLAS, if the user chose it and it alone keeps small ones."""
    options, chip = task.options, task.target.chip
    if not (support.flushes_subnormals(chip, task.problem.dtype) and blas.in_backward_graph()):
        return None
    chosen, _ = requested(options) or (call.preferred(), "")
    if chosen != "rocblas" or not (task.runtime.has_libraries and task.library_allowed):
        return None
    rivals = selector.tuner.rivals(task)
    for name in () if task.forces_hip else rivals.names:
        if rivals.titles[name] == (title := support.title(chosen, chip)):
            return LibraryChoice(f"{title}: it keeps subnormal gradients on {chip.arch}", name)
    return None


def _choose(
    problem: GemmProblem, chip: Chip, faults: Mapping[str, str], request: tuple[str, str] | None
) -> Rivals:
    preferred, fixed = call.preferred(), settings.why_blas_is_fixed()
    if not problem.routable:
        fixed = "a matmul with a wider output has only PyTorch's own route"
    may_fuse = any(map(_has_vector_bias, (problem, *problem.siblings)))
    works = not faults["hipblaslt"]
    fuses = may_fuse and support.fuses_bias(chip, rocm_version(), preferred=preferred, works=works)
    is_matrix = min(problem.m.value, problem.n.value, problem.k.value) > 1
    own = "hipblaslt" if fuses and is_matrix else preferred

    def trouble(library: str, fault: str) -> str:
        name = support.title(library, chip)
        return f"{name} cannot compute {problem.dtype} on this GPU: {fault}"

    broken = ""
    if fault := faults.get(preferred):
        broken = trouble(preferred, fault)
    elif may_fuse and (fault := faults.get(OWN)):
        broken = trouble("hipblaslt" if fuses else preferred, fault)

    if request:
        library, words = request
        if library == preferred and not broken and (library == "hipblaslt" or not fuses):
            return _rivals(chip, (None,), library, words)
        if not faults.get(library) and not fixed:
            return _rivals(chip, (library,), own, words)
        why = trouble(library, faults[library]) if faults.get(library) else fixed
        warn_once(f"{words} is ignored, because {why}.")

    if preferred not in LIBRARIES and not broken:
        fixed = fixed or "the user chose it"
    working = [] if fixed else [name for name in LIBRARIES if not faults.get(name)]
    if broken:
        stand_in = support.title(working[0], chip) if working else "our GEMM template"
        warn_once(f"{broken}. Compiled graphs use {stand_in} instead.")
        return _rivals(chip, tuple(working), own, broken)
    lossy = "hipblaslt" if support.flushes_subnormals(chip, problem.dtype) else None
    rivals = [name for name in working if name not in (own, lossy)]
    return _rivals(chip, (None, *rivals), own, fixed or "")


def _rivals(chip: Chip, names: tuple[str | None, ...], own: str, note: str) -> Rivals:
    """`own` is the library that PyTorch is expected to choose."""
    return Rivals(
        names, {name: support.title(name or own, chip) for name in (None, *LIBRARIES)}, note
    )


def _has_vector_bias(problem: GemmProblem) -> bool:
    return bool(problem.bias and not problem.batch and problem.bias.strides[0].value == 0)
