"""How an op describes its checks to `inductor-rocm selftest`.

A check is a small model that must launch certain kernels. Each size is given twice: for a GPU,
where it is worth timing, and for the emulator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.task import AnyTask

T = TypeVar("T")
Demand = Callable[[Mapping[str, int]], bool]  # of a kernel's config


class Skip(Exception):
    """The kernel does not exist for this chip, or cannot run here."""


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    inputs: Sequence[Any]  # on the CPU
    tolerance: float  # relative to each output's largest value
    demands: Mapping[str, Demand] = field(default_factory=dict)  # some kernel must meet each
    reference: Callable[..., Any] | None = None  # if `function` does not take float64
    library: Callable[..., Any] | None = None  # if eager has a faster way than `function`
    tasks: Sequence[AnyTask] = ()  # whose kernels run only beside a library, and so are run alone
    trains: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class Check:
    make: Callable[[Runtime], Case]
    sources: tuple[str, ...]  # the templates and headers whose kernels must be launched
    kernels: str  # the option

    @property
    def needs_hip(self) -> bool:
        return self.kernels != "triton"


def in_triton(make: Callable[..., Case], *templates: str, **settings: Any) -> Check:
    sources = tuple(f"{name}.py.jinja" for name in templates)
    return Check(functools.partial(make, **settings), sources, "triton")


def in_hip(make: Callable[..., Case], *sources: str, **settings: Any) -> Check:
    return Check(functools.partial(make, **settings), sources, "hip")


def sized(runtime: Runtime, on_gpu: T, emulated: T) -> T:
    return on_gpu if runtime.has_clock else emulated


def randn(*size: int, dtype: str = "fp16") -> torch.Tensor:
    return torch.randn(size).to(STORAGE[dtype].torch)
