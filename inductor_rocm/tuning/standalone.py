"""Execute launches outside any graph, for the tuner.

It builds candidates in other processes and may time them on a smaller problem, so it renders the
templates itself. The hooks here stand in for Inductor's, and produce the same main loop.
"""

from __future__ import annotations

import ast
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inductor_rocm.codegen.template import template_source
from inductor_rocm.compat import ir, settings
from inductor_rocm.compat.triton_build import Stored, TritonSpec
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.support.quantities import power_of_two
from inductor_rocm.templates import parsed
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.launch import (
    Finish,
    HipLaunch,
    Launch,
    Measure,
    SumOfPlanes,
    TritonLaunch,
    ceiling_quotient,
)
from inductor_rocm.tuning.operands import Operands
from inductor_rocm.tuning.tensors import INT32_MAX, Dim, Tensor, index_bits

_DEFINITION = "<def_kernel>"
_SUM_BLOCK, _SUM_WARPS = 512, 4
_PLANES_AT_ONCE = 32  # where they are too many for a lane to add up alone
_POINTERS = 12  # every kernel takes so many: Triton 3.6 runs a C compiler for each new signature

Layouts = Mapping[str, Tensor]


@dataclass(frozen=True)
class StandaloneKernel:
    spec: TritonSpec | HipSpec
    grid: Any
    tensors: tuple[str, ...]  # the names of its first arguments
    numbers: tuple[int, ...]  # the rest


@dataclass(frozen=True)
class Candidate:
    """The kernels of one config for one problem, in the order of their launch."""

    kernels: tuple[StandaloneKernel, ...]
    scratch: Layouts

    @property
    def spec(self) -> TritonSpec | HipSpec:
        return self.kernels[0].spec

    def as_built(self, results: Sequence[object]) -> Candidate:
        """Given what the build of each kernel returned, load those very files."""
        kernels = (
            replace(kernel, spec=replace(kernel.spec, stored=result))
            if isinstance(kernel.spec, TritonSpec) and isinstance(result, Stored)
            else kernel
            for kernel, result in zip(self.kernels, results, strict=True)
        )
        return replace(self, kernels=tuple(kernels))

    def load(self, runtime: Runtime, operands: Operands[Any]) -> Callable[[], list[object]]:
        """Return a function that launches them all."""
        tensors = operands.with_scratch(self.scratch)
        launches = [
            runtime.launcher(k.spec, k.grid, [*(tensors[name] for name in k.tensors), *k.numbers])
            for k in self.kernels
        ]
        return lambda: [launch() for launch in launches]


def scratch(launches: Sequence[Launch], tensors: Layouts) -> dict[str, Tensor]:
    return {
        name: Tensor.dense([measured(size, tensors) for size in each.shape], each.dtype)
        for launch in launches
        for name, each in launch.scratch.items()
    }


def render(
    launches: Sequence[Launch], tensors: Layouts, real: Layouts, runtime: Runtime
) -> Candidate:
    """Tensors that stand in for larger `real` ones get their 64-bit offsets, which cost time."""
    kernels = []
    for launch in launches:
        both = [_as_seen(launch, {**each, **scratch(launches, each)}) for each in (tensors, real)]
        if isinstance(launch, HipLaunch):
            kernels.append(_hip_kernel(launch, both[0], both[1], runtime))
            continue
        writer = _Writer(both[0], both[1], runtime.target.chip)
        is_sum = isinstance(launch, SumOfPlanes)
        kernels.append((_sum_kernel if is_sum else _triton_kernel)(launch, writer))  # type: ignore[arg-type]
    return Candidate(tuple(kernels), scratch(launches, tensors))


def measured(size: int | Measure, tensors: Layouts) -> Dim:
    if isinstance(size, int):
        return Dim(size)
    tensor = tensors[size.tensor]
    return (tensor.strides if size.is_stride else tensor.shape)[size.axis]


def _as_seen(launch: Launch, tensors: Layouts) -> Layouts:
    """With the output, and what is applied to it, in memory order."""
    names = [launch.output, *getattr(launch, "finish", Finish()).operands] if launch.axes else []
    return {**tensors, **{name: tensors[name].permuted(launch.axes or ()) for name in names}}


def _grid(rule: Any, constants: Mapping[str, Any], output: Tensor) -> Any:
    return rule([size.value for size in output.shape], constants, ceiling_quotient, max)


def _hip_kernel(
    launch: HipLaunch, tensors: Layouts, real: Layouts, runtime: Runtime
) -> StandaloneKernel:
    names = (*launch.arguments, launch.output)
    dtypes = {name: STORAGE[tensors[name].dtype].torch for name in names}
    out_dtype, bits = dtypes.pop(launch.output), index_bits(real[name] for name in names)
    source = template_source(launch.template, dtypes, list(launch.scalars), out_dtype, bits)
    return StandaloneKernel(
        runtime.hip_spec(runtime.target.arch, source),
        _grid(launch.grid, launch.constants, tensors[launch.output]),
        names,
        tuple(measured(each, tensors).value for each in launch.scalars.values()),
    )


def _triton_kernel(launch: TritonLaunch, writer: _Writer) -> StandaloneKernel:
    constants, config = launch.all_constants, launch.config
    preamble = [f"{constant}: tl.constexpr = {value}" for constant, value in constants.items()]
    names: dict[str | None, str] = {None: launch.output}

    def def_kernel(*arguments: str) -> str:
        names.update(zip(arguments, launch.arguments, strict=True))
        preamble.extend(f"{each} = {writer.pointer(names[each])}" for each in arguments)
        return _DEFINITION

    def numbers(field: str) -> Callable[..., str]:
        def hook(argument: str | None, axis: int | None = None) -> str:
            dims = getattr(writer.tensors[names[argument]], field)
            return ", ".join(map(writer.number, dims if axis is None else [dims[axis]]))

        return hook

    def store_output(indices: Sequence[str], value: str, mask: str | None = None, **_: Any) -> str:
        value = writer.finished(value, launch.finish, indices, str(mask))
        return f"tl.store({writer.address(launch.output, indices)}, {value}, {mask})"

    text = parsed(launch.template.source).render(
        def_kernel=def_kernel,
        size=numbers("shape"),
        stride=numbers("strides"),
        store_output=store_output,
        # There are no epilogues.
        modification=lambda _, name, value, stand_in="", **__: f"{name} = {stand_in or value}",
        **constants,
    )
    before, _, rest = text.partition(_DEFINITION)
    return writer.kernel(
        "\n".join(preamble),
        _grid(launch.template.grid, constants, writer.tensors[launch.output]),
        {"num_warps": config.num_warps, "num_stages": config.num_stages}
        | config.compiler_options(),
        rest=f"{rest}\n\n{before}",
        unmarked=[
            names[each] for each in ast.literal_eval(constants.get("UNMARKED", "''")).split()
        ],
    )


def _sum_kernel(launch: SumOfPlanes, writer: _Writer) -> StandaloneKernel:
    """Like the kernel that Inductor generates for this in a graph."""
    planes, *shape = (dim.value for dim in writer.tensors[launch.planes].shape)
    count, sums = math.prod(shape), writer.pointer(launch.planes)
    indices = [f"(i // {math.prod(shape[a + 1 :])} % {size})" for a, size in enumerate(shape)]
    block = _SUM_BLOCK // (1 if planes <= ir.MOST_UNROLLED_PLANES else _PLANES_AT_ONCE)
    lines = [f"i = tl.program_id(0) * {block} + tl.arange(0, {block})", f"mask = i < {count}"]
    if block == _SUM_BLOCK:
        loads = (f"tl.load({sums} + {plane * count} + i, mask)" for plane in range(planes))
        lines += [f"total = {' + '.join(loads)}"]
    else:
        lines += [
            f"plane = tl.arange(0, {power_of_two(planes)})[:, None]",
            f"parts = tl.load({sums} + plane * {count} + i, mask & (plane < {planes}), other=0)",
            "total = tl.sum(parts, 0)",
        ]
    result = writer.finished("total", launch.finish, indices, "mask")
    lines += [f"tl.store({writer.pointer(launch.output)} + i, {result}, mask)"]
    grid = (ceiling_quotient(count, block), 1, 1)
    return writer.kernel("\n".join(lines), grid, {"num_warps": _SUM_WARPS, "num_stages": 1})


class _Writer:
    """Collects a kernel's arguments as its body names them. Each dynamic size is one."""

    def __init__(self, tensors: Layouts, real: Layouts, chip: Chip) -> None:
        self.tensors, self._real, self._chip = tensors, real, chip
        self._pointers: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    def pointer(self, name: str) -> str:
        return self._pointers.setdefault(name, f"{name}_ptr")

    def number(self, dim: Dim) -> str:
        if dim.divisor is None:
            return str(dim.value)
        name = f"ks{len(self._numbers)}"
        self._numbers[name] = dim.value // dim.divisor
        return f"({dim.divisor} * {name})"

    def address(self, name: str, indices: Sequence[str]) -> str:
        axes = zip(indices, self.tensors[name].strides, strict=True)
        return f"{self.pointer(name)} + ({' + '.join(f'{i} * {self.number(s)}' for i, s in axes)})"

    def finished(self, value: str, finish: Finish, indices: Sequence[str], mask: str) -> str:
        def times(factor: float, term: str) -> str:
            return term if factor == 1 else f"{factor} * {term}"

        def load(name: str) -> str:
            return f"tl.load({self.address(name, indices)}, {mask}).to(tl.float32)"

        value = " * ".join([times(finish.alpha, value), *map(load, finish.scales)])
        return f"{value} + {times(finish.beta, load(finish.bias))}" if finish.bias else value

    def kernel(
        self,
        body: str,
        grid: Any,
        options: dict[str, int],
        rest: str = "",
        unmarked: Sequence[str] = (),
    ) -> StandaloneKernel:
        """`rest` follows `body` as it is: more of the body, indented, and then any helpers.

        The compiler is told which tensors are under 2 GiB, as by Inductor, but for the `unmarked`.
        """
        real = {name: self._real[name] for name in self._pointers}
        bits = index_bits(real.values())
        signature = {self.pointer(name): f"*{STORAGE[t.dtype].triton}" for name, t in real.items()}
        unused = -len(signature) % _POINTERS
        signature |= {f"unused{each}": "*i8" for each in range(unused)}
        signature |= dict.fromkeys(self._numbers, f"i{bits}")
        marks = settings.marks_small_tensors() and self._chip.backend == "hip"
        small = [name for name, t in real.items() if marks and t.span * t.item_bytes <= INT32_MAX]
        spec = TritonSpec(
            source="import triton\nimport triton.language as tl\n\n\n"
            f"@triton.jit\ndef kernel({', '.join(signature)}):\n"
            + textwrap.indent(f"INDEX_DTYPE: tl.constexpr = tl.int{bits}\n{body}\n", "    ")
            + rest,
            signature=signature,
            aligned=[self.pointer(name) for name, tensor in real.items() if tensor.aligned],
            within_2gib=[self.pointer(name) for name in small if name not in unmarked],
            options=options,
            backend=self._chip.backend,
            arch=self._chip.arch,
            wave_size=self._chip.wave_size,
        )
        tensors = (*self._pointers, *[next(iter(self._pointers))] * unused)
        return StandaloneKernel(spec, grid, tensors, tuple(self._numbers.values()))
