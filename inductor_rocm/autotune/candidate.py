"""The GEMM template as a kernel of its own, outside any graph.

The tuner builds candidates in other processes and may time them on a smaller problem, so it renders
the template itself. The hooks here stand in for Inductor's, and produce the same main loop.
"""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.problem import Dim, GemmProblem, Tensor
from inductor_rocm.compat.triton_build import KernelSpec
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.templates import gemm, parsed, triton_source

_INT32_MAX = 2**31 - 1
_FINISH_BLOCK, _FINISH_WARPS = 512, 4


@dataclass(frozen=True)
class Kernel:
    spec: KernelSpec | HipSpec
    grid: tuple[int, int, int]
    tensors: tuple[str, ...]  # the names of its first arguments
    size_args: tuple[int, ...]  # the rest


@dataclass(frozen=True)
class Candidate:
    """One config of the template, specialised for one problem."""

    config: GemmConfig
    kernels: tuple[Kernel, ...]  # the template, then any that add up its partial sums

    @property
    def spec(self) -> KernelSpec | HipSpec:
        return self.kernels[0].spec


def gemm_candidate(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    *,
    pointer_ranges: bool,
    stands_for: GemmProblem | None = None,
) -> Candidate:
    """Render `config` for `problem`.

    `pointer_ranges` says if Inductor marks tensors under 2 GiB. A problem that `stands_for` a
    larger one is addressed as that one will be, since 64-bit offsets cost time.
    """
    tensors, real_tensors = (_tensors(each, config) for each in (problem, stands_for or problem))
    marked = set(tensors) if pointer_ranges and chip.backend == "hip" else set()
    marked -= {name.lower() for name in gemm.unmarked_operands(problem)}
    writer = functools.partial(_Writer, tensors, real_tensors, chip, marked)
    kernels = [_product(writer(), problem, config)]
    if config.split_k > 1:
        kernels += [_finish(writer(), suffix) for suffix in part_suffixes(problem)]
    return Candidate(config, tuple(kernels))


def index_bits(tensors: Iterable[Tensor]) -> int:
    return 32 if max(tensor.span for tensor in tensors) <= _INT32_MAX else 64


def part_suffixes(problem: GemmProblem) -> list[str]:
    """What follows a tensor's name, for each of the products."""
    return ["", *map(str, range(1, len(problem.siblings) + 1))]


def _tensors(problem: GemmProblem, config: GemmConfig) -> dict[str, Tensor]:
    names = (f"sums{suffix}" for suffix in part_suffixes(problem))
    sums = zip(names, problem.partial_sums(config.split_k), strict=True)
    return problem.all_tensors() | (dict(sums) if config.split_k > 1 else {})


def _product(writer: _Writer, problem: GemmProblem, config: GemmConfig) -> Kernel:
    constants = gemm.constants(problem, config, writer.chip)
    preamble = [f"{name}: tl.constexpr = {value}" for name, value in constants.items()]
    output = "sums" if config.split_k > 1 else "out"

    def tensor(argument: str) -> str:
        return argument.lower().replace("scale", "scale_b").replace("out", output)

    def def_kernel(*arguments: str) -> str:
        preamble.extend(f"{name} = {writer.pointer(tensor(name))}" for name in arguments)
        return ""

    def store_output(indices: Sequence[str], value: str, mask: str, **_: Any) -> str:
        value = value if config.split_k > 1 else writer.epilogue(value, indices, mask)
        return f"tl.store({writer.address(output, indices)}, {value}, {mask})"

    body = parsed(triton_source(gemm.NAME)).render(
        def_kernel=def_kernel,
        size=lambda name, axis: writer.number(writer.tensors[tensor(name)].shape[axis]),
        stride=lambda name, axis: writer.number(writer.tensors[tensor(name)].strides[axis]),
        store_output=store_output,
        **constants,
    )
    output_size = [dim.value for dim in writer.tensors[output].shape]
    return writer.kernel(
        "\n".join([*preamble, textwrap.dedent(body)]),
        gemm.grid(output_size, constants, lambda a, b: -(-a // b), max),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **config.compiler_options(),
    )


def _finish(writer: _Writer, suffix: str) -> Kernel:
    """The elementwise kernel that Inductor generates after a product that splits K."""
    planes, *shape = (dim.value for dim in writer.tensors[f"sums{suffix}"].shape)
    count = math.prod(shape)
    indices = [f"(i // {math.prod(shape[a + 1 :])} % {size})" for a, size in enumerate(shape)]
    sums = writer.pointer(f"sums{suffix}")
    total = " + ".join(f"tl.load({sums} + {plane * count} + i, mask)" for plane in range(planes))
    result = writer.epilogue("total", indices, "mask", suffix)
    lines = [
        f"i = tl.program_id(0) * {_FINISH_BLOCK} + tl.arange(0, {_FINISH_BLOCK})",
        f"mask = i < {count}",
        f"total = {total}",
        f"tl.store({writer.pointer(f'out{suffix}')} + i, {result}, mask)",
    ]
    grid = (-(-count // _FINISH_BLOCK), 1, 1)
    return writer.kernel("\n".join(lines), grid, num_warps=_FINISH_WARPS, num_stages=1)


class _Writer:
    """Collects a kernel's arguments as its body names them. Each dynamic size is one."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        real_tensors: Mapping[str, Tensor],
        chip: Chip,
        marked: Set[str],  # the tensors that the compiler is told are small, if they are
    ) -> None:
        self.tensors, self.chip = tensors, chip
        self._real_tensors, self._marked = real_tensors, marked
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

    def epilogue(self, value: str, indices: Sequence[str], mask: str, suffix: str = "") -> str:
        for operator, name in (("*", "scale_a"), ("*", "scale_b"), ("+", "bias")):
            if name + suffix in self.tensors:
                loaded = f"tl.load({self.address(name + suffix, indices)}, {mask})"
                value += f" {operator} {loaded}.to(tl.float32)"
        return value

    def kernel(self, body: str, grid: tuple[int, int, int], **options: int) -> Kernel:
        real = {pointer: self._real_tensors[name] for name, pointer in self._pointers.items()}
        bits = index_bits(real.values())
        signature = {pointer: f"*{STORAGE[t.dtype].triton}" for pointer, t in real.items()}
        signature |= dict.fromkeys(self._size_args, f"i{bits}")
        small = [pointer for pointer, t in real.items() if t.span * t.item_bytes <= _INT32_MAX]
        spec = KernelSpec(
            source="import triton\nimport triton.language as tl\n\n\n"
            f"@triton.jit\ndef kernel({', '.join(signature)}):\n"
            + textwrap.indent(f"INDEX_DTYPE: tl.constexpr = tl.int{bits}\n{body}\n", "    "),
            signature=signature,
            aligned=[pointer for pointer, tensor in real.items() if tensor.aligned],
            within_2gib=[
                pointer
                for name, pointer in self._pointers.items()
                if name in self._marked and pointer in small
            ],
            options=options,
            backend=self.chip.backend,
            arch=self.chip.arch,
            wave_size=self.chip.wave_size,
        )
        return Kernel(spec, grid, tuple(self._pointers), tuple(self._size_args.values()))
