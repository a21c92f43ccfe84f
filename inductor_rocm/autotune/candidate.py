"""A Triton template as a kernel of its own, outside any graph.

The tuner builds candidates in other processes and may time them on a smaller problem, so it renders
the template itself. The hooks here stand in for Inductor's, and produce the same main loop.
"""

from __future__ import annotations

import ast
import math
import textwrap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.tensors import INT32_MAX, Dim, Tensor, index_bits
from inductor_rocm.cache.entry import Config
from inductor_rocm.compat import settings
from inductor_rocm.compat.triton_build import KernelSpec
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.templates import parsed, triton_source

_DEFINITION = "<def_kernel>"
_FINISH_BLOCK, _FINISH_WARPS = 512, 4

# From the value that a template stores, its indices and its mask, to the source of what is stored.
Epilogue = Callable[["Writer", str, Sequence[str], str], str]


@dataclass(frozen=True)
class Kernel:
    spec: KernelSpec | HipSpec
    grid: tuple[int, int, int]
    tensors: tuple[str, ...]  # the names of its first arguments
    size_args: tuple[int, ...]  # the rest


@dataclass(frozen=True)
class Candidate:
    """One config of the template, specialised for one problem."""

    config: Config
    kernels: tuple[Kernel, ...]  # in the order of their launch; the first must fit the chip

    @property
    def spec(self) -> KernelSpec | HipSpec:
        return self.kernels[0].spec


def render(
    name: str,
    constants: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    *,
    output: str,
    grid: tuple[int, int, int],
    config: Config,
    chip: Chip,
    real_tensors: Mapping[str, Tensor] | None = None,
    pointer_ranges: bool | None = None,
    epilogue: Epilogue | None = None,
    tensor_name: Callable[[str], str] = str.lower,
) -> Kernel:
    """Render the template `name`, which may use `triton` and `tl` but nothing of Inductor's.

    `tensor_name` leads from its arguments to `tensors`, and `store_output` writes to `output`.
    Tensors that stand in for larger `real_tensors` are addressed as those will be, since 64-bit
    offsets cost time. `pointer_ranges` says if Inductor marks tensors under 2 GiB.
    """
    if pointer_ranges is None:
        pointer_ranges = settings.marks_small_tensors()
    unmarked = [*map(tensor_name, ast.literal_eval(constants.get("UNMARKED", "''")).split())]
    writer = Writer(tensors, real_tensors or tensors, chip, pointer_ranges, unmarked)
    preamble = [f"{constant}: tl.constexpr = {value}" for constant, value in constants.items()]

    def def_kernel(*arguments: str) -> str:
        preamble.extend(f"{each} = {writer.pointer(tensor_name(each))}" for each in arguments)
        return _DEFINITION

    def numbers(field: str) -> Callable[..., str]:
        def hook(argument: str | None, axis: int | None = None) -> str:
            dims = getattr(tensors[output if argument is None else tensor_name(argument)], field)
            return ", ".join(map(writer.number, dims if axis is None else [dims[axis]]))

        return hook

    def store_output(indices: Sequence[str], value: str, mask: str | None = None, **_: Any) -> str:
        value = epilogue(writer, value, indices, str(mask)) if epilogue else value
        return f"tl.store({writer.address(output, indices)}, {value}, {mask})"

    text = parsed(triton_source(name)).render(
        def_kernel=def_kernel,
        size=numbers("shape"),
        stride=numbers("strides"),
        store_output=store_output,
        **constants,
    )
    before, _, rest = text.partition(_DEFINITION)
    return writer.kernel(
        "\n".join(preamble),
        grid,
        rest=f"{rest}\n\n{before}",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **config.compiler_options(),
    )


def scales_and_bias(
    writer: Writer, value: str, indices: Sequence[str], mask: str, suffix: str = ""
) -> str:
    """The epilogue that applies whichever of them the problem has."""
    for operator, name in (("*", "scale_a"), ("*", "scale_b"), ("+", "bias")):
        if name + suffix in writer.tensors:
            value += f" {operator} {writer.load(name + suffix, indices, mask)}"
    return value


def sum_of_planes(writer: Writer, suffix: str = "") -> Kernel:
    """The elementwise kernel that Inductor generates after a template that splits K."""
    planes, *shape = (dim.value for dim in writer.tensors[f"sums{suffix}"].shape)
    count = math.prod(shape)
    indices = [f"(i // {math.prod(shape[a + 1 :])} % {size})" for a, size in enumerate(shape)]
    sums = writer.pointer(f"sums{suffix}")
    total = " + ".join(f"tl.load({sums} + {plane * count} + i, mask)" for plane in range(planes))
    result = scales_and_bias(writer, "total", indices, "mask", suffix)
    lines = [
        f"i = tl.program_id(0) * {_FINISH_BLOCK} + tl.arange(0, {_FINISH_BLOCK})",
        f"mask = i < {count}",
        f"total = {total}",
        f"tl.store({writer.pointer(f'out{suffix}')} + i, {result}, mask)",
    ]
    grid = (-(-count // _FINISH_BLOCK), 1, 1)
    return writer.kernel("\n".join(lines), grid, num_warps=_FINISH_WARPS, num_stages=1)


class Writer:
    """Collects a kernel's arguments as its body names them. Each dynamic size is one."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        real_tensors: Mapping[str, Tensor],
        chip: Chip,
        pointer_ranges: bool,
        unmarked: Container[str] = (),  # the compiler is never told that these are small
    ) -> None:
        self.tensors, self._real_tensors, self._chip = tensors, real_tensors, chip
        marks = pointer_ranges and chip.backend == "hip"
        self._marked = {name for name in tensors if marks and name not in unmarked}
        self._pointers: dict[str, str] = {}
        self._size_args: dict[str, int] = {}

    def pointer(self, name: str) -> str:
        return self._pointers.setdefault(name, f"{name}_ptr")

    def number(self, dim: Dim) -> str:
        if dim.divisor is None:
            return str(dim.value)
        name = f"ks{len(self._size_args)}"
        self._size_args[name] = dim.value // dim.divisor
        return f"({dim.divisor} * {name})"

    def address(self, name: str, indices: Sequence[str]) -> str:
        axes = zip(indices, self.tensors[name].strides, strict=True)
        return f"{self.pointer(name)} + ({' + '.join(f'{i} * {self.number(s)}' for i, s in axes)})"

    def load(self, name: str, indices: Sequence[str], mask: str) -> str:
        return f"tl.load({self.address(name, indices)}, {mask}).to(tl.float32)"

    def kernel(
        self, body: str, grid: tuple[int, int, int], rest: str = "", **options: int
    ) -> Kernel:
        """`rest` follows `body` as it is: more of the body, indented, and then any helpers."""
        real = {pointer: self._real_tensors[name] for name, pointer in self._pointers.items()}
        bits = index_bits(real.values())
        signature = {pointer: f"*{STORAGE[t.dtype].triton}" for pointer, t in real.items()}
        signature |= dict.fromkeys(self._size_args, f"i{bits}")
        small = [pointer for pointer, t in real.items() if t.span * t.item_bytes <= INT32_MAX]
        spec = KernelSpec(
            source="import triton\nimport triton.language as tl\n\n\n"
            f"@triton.jit\ndef kernel({', '.join(signature)}):\n"
            + textwrap.indent(f"INDEX_DTYPE: tl.constexpr = tl.int{bits}\n{body}\n", "    ")
            + rest,
            signature=signature,
            aligned=[pointer for pointer, tensor in real.items() if tensor.aligned],
            within_2gib=[
                pointer
                for name, pointer in self._pointers.items()
                if name in self._marked and pointer in small
            ],
            options=options,
            backend=self._chip.backend,
            arch=self._chip.arch,
            wave_size=self._chip.wave_size,
        )
        return Kernel(spec, grid, tuple(self._pointers), tuple(self._size_args.values()))
