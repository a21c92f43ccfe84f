"""A launch, described once as data.

An op says which kernels compute a problem, and names their tensors. Two interpreters execute that:
`standalone.py` for the tuner, and `ops/launching.py` for a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from inductor_rocm.cache.entry import Config
from inductor_rocm.codegen.template import HipTemplate
from inductor_rocm.compat import triton_templates
from inductor_rocm.heuristics import GemmConfig

MAX_GRID_THREADS = 2**32 - 1  # HIP counts each axis of a grid in threads

Arithmetic = Callable[[Any, Any], Any]
# From the output's size in memory order, the constants, `cdiv` and `max`, to the workgroups along
# three axes. In a graph the sizes may be symbols, and then those two functions take symbols too.
GridRule = Callable[[Sequence[Any], Mapping[str, Any], Arithmetic, Arithmetic], tuple[Any, ...]]


def as_inductor_builds(ranked: Iterable[Any]) -> list[Any]:
    """Drop a setting that would not reach the compiler, so that what is timed is what runs."""
    if triton_templates.passes_kpack():
        return list(ranked)
    return list(dict.fromkeys(replace(c, kpack=1) if c.kpack > 1 else c for c in ranked))


def tile_constants(config: GemmConfig) -> dict[str, int]:
    """For a template that is tiled as a GEMM is."""
    names = ("block_m", "block_n", "block_k", "group_m", "split_k", "xcds")
    return {name.upper(): getattr(config, name) for name in names}


def ceiling_quotient(size: int, divisor: int) -> int:
    return -(-size // divisor)


class Measure(NamedTuple):
    """One size or stride of one of the launch's tensors."""

    tensor: str
    axis: int
    is_stride: bool = False


class Scratch(NamedTuple):
    """A contiguous tensor that only passes from one launch to the next."""

    shape: Sequence[int | Measure]
    dtype: str = "fp32"


class Finish(NamedTuple):
    """What is stored of a sum: `alpha * sum * scales + beta * bias`.

    The scales and the bias are tensors that have been broadcast to the output's shape.
    """

    scales: Sequence[str] = ()
    bias: str | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def operands(self) -> list[str]:
        return [*self.scales, *filter(None, [self.bias])]


class TritonTemplate(NamedTuple):
    name: str  # as the report shows it
    source: str  # Jinja over Inductor's hooks `def_kernel`, `size`, `stride` and `store_output`
    grid: GridRule


@dataclass(frozen=True, kw_only=True)
class Launch:
    output: str
    writes: Sequence[str] = ()  # further outputs, which the kernel takes among its arguments
    axes: Sequence[int] | None = None  # the output's, from the outermost in memory, if permuted
    scratch: Mapping[str, Scratch] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TritonLaunch(Launch):
    """The template sees the axes of the output, and of `finish`'s operands, in memory order."""

    template: TritonTemplate
    config: Config
    constants: Mapping[str, Any]
    arguments: Sequence[str]  # the tensors that `def_kernel` takes, in its order
    finish: Finish = Finish()  # noqa: RUF009
    takes_epilogue: bool = True  # whether Inductor may fuse elementwise ops into `store_output`

    @property
    def all_constants(self) -> dict[str, Any]:
        return {"TEMPLATE": repr(self.template.name), **self.constants}


@dataclass(frozen=True, kw_only=True)
class HipLaunch(Launch):
    template: HipTemplate
    constants: Mapping[str, Any]  # for `grid`
    grid: GridRule
    arguments: Sequence[str]  # the kernel has pointers with these names
    scalars: Mapping[str, Measure]


@dataclass(frozen=True, kw_only=True)
class SumOfPlanes(Launch):
    """Add up `planes[0]`, `planes[1]` and so on in that order, as after a launch that splits K."""

    planes: str
    finish: Finish
