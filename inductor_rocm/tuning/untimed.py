"""Choose without timing, by asking the compiler which config fits. The ranking only estimates."""

from __future__ import annotations

import warnings
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from inductor_rocm.cache.entry import Config
from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.errors import BuildFailed, HipFallbackWarning, KernelDoesNotFit
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.tuning.task import Task

_MAX_ATTEMPTS = 12


def misfit(resources: Resources, chip: Chip) -> str | None:
    """Say why a built kernel is not worth launching, if that is so."""
    if resources.lds_bytes > chip.lds_per_workgroup:
        return f"it needs {resources.lds_bytes} bytes of LDS, of {chip.lds_per_workgroup}"
    return f"it spills {resources.spills} registers" if resources.spills else None


def first_that_fits(
    task: Task[Any, Any], skip: Container[Config | None] = (), among: Sequence[Config] = ()
) -> Any:
    """Return the best-ranked config that fits the chip, or else the one that spills least.

    `among` takes the place of the ranking.
    """
    spills, chip = {}, task.target.chip
    for config in [c for c in among or task.shortlist.preferred if c not in skip][:_MAX_ATTEMPTS]:
        try:
            resources = task.candidate(config).spec.resources()
        except BuildFailed as error:
            return instead_of_hip(task, str(error), skip)
        if not misfit(resources, chip):
            return config
        if resources.lds_bytes <= chip.lds_per_workgroup:
            spills[config] = resources.spills or 0
    if not spills:
        raise KernelDoesNotFit(f"no config for {task.problem} fits in LDS. Please report it.")
    return min(spills, key=spills.__getitem__)


def instead_of_hip(task: Task[Any, Any], why: str, skip: Container[Config | None] = ()) -> Any:
    message = f"kernels='hip' falls back to Triton, because {why}"
    warnings.warn(message, HipFallbackWarning, stacklevel=1)
    return first_that_fits(replace(task, options=replace(task.options, kernels="triton")), skip)
