"""The GEMM template as a kernel of its own, outside any graph.

The tuner builds candidates in other processes and may time them on a smaller problem, so it renders
the template itself. The hooks here stand in for Inductor's, and produce the same main loop.
"""

from __future__ import annotations

import functools
import textwrap
from dataclasses import dataclass
from typing import Any

import jinja2

from inductor_rocm.autotune.problem import Dim, GemmProblem, span
from inductor_rocm.compat.triton_build import KernelSpec
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.templates import gemm, triton_source

_TRITON_TYPES = {"fp16": "fp16", "bf16": "bf16", "tf32": "fp32", "fp32": "fp32"}
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Candidate:
    """One config of the template, specialised for one problem."""

    config: GemmConfig
    spec: KernelSpec
    grid: tuple[int, int, int]
    size_args: tuple[int, ...]  # passed after the tensors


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
    tensors = problem.tensors()
    spans = {name: span(*tensor) for name, tensor in (stands_for or problem).tensors().items()}
    index_bits = 32 if max(spans.values()) <= _INT32_MAX else 64
    constants = gemm.constants(
        config,
        chip,
        rows=problem.m.value,
        batched=problem.batch is not None,
        dtype=problem.dtype,
        divides=lambda block, axis: getattr(problem, axis).is_multiple_of(block),
    )
    hooks = _Hooks(problem)
    body = _template().render(
        def_kernel=lambda *names: "",
        size=hooks.size,
        stride=hooks.stride,
        store_output=hooks.store_output,
        **constants,
    )
    signature = {
        **{f"{name}_ptr": f"*{_TRITON_TYPES[problem.dtype]}" for name in tensors},
        **dict.fromkeys(hooks.size_args, f"i{index_bits}"),
    }
    preamble = [
        *(f"{name}: tl.constexpr = {value}" for name, value in constants.items()),
        f"INDEX_DTYPE: tl.constexpr = tl.int{index_bits}",
        "A = a_ptr",
        "B = b_ptr",
    ]
    source = (
        "import triton\nimport triton.language as tl\n\n\n"
        f"@triton.jit\ndef kernel({', '.join(signature)}):\n"
        + textwrap.indent("\n".join(preamble), "    ")
        + f"{body}\n"
    )
    small = [name for name in tensors if spans[name] * problem.item_bytes <= _INT32_MAX]
    spec = KernelSpec(
        source=source,
        signature=signature,
        aligned=[f"{name}_ptr" for name, (_, operand) in tensors.items() if operand.aligned],
        within_2gib=[f"{name}_ptr" for name in small if pointer_ranges and chip.backend == "hip"],
        options={
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            **config.compiler_options(),
        },
        backend=chip.backend,
        arch=chip.arch,
        wave_size=chip.wave_size,
    )
    output_size = [dim.value for dim in tensors["out"][0]]
    grid = gemm.grid(output_size, constants, lambda a, b: -(-a // b), max)
    return Candidate(config, spec, grid, tuple(hooks.size_args.values()))


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Template(triton_source(gemm.NAME), undefined=jinja2.StrictUndefined)


class _Hooks:
    """What the template asks of Inductor. Each dynamic size becomes an argument, as there."""

    def __init__(self, problem: GemmProblem) -> None:
        self._tensors = problem.tensors()
        self.size_args: dict[str, int] = {}

    def size(self, name: str, axis: int) -> str:
        return self._expression(self._tensors[name.lower()][0][axis])

    def stride(self, name: str, axis: int) -> str:
        return self._expression(self._tensors[name.lower()][1].strides[axis])

    def store_output(self, indices: tuple[str, ...], value: str, mask: str, **_: Any) -> str:
        def address(name: str) -> str:
            terms = (f"{index} * {self.stride(name, axis)}" for axis, index in enumerate(indices))
            return f"{name}_ptr + ({' + '.join(terms)})"

        if "bias" in self._tensors:
            value += f" + tl.load({address('bias')}, {mask}).to(tl.float32)"
        return f"tl.store({address('out')}, {value}, {mask})"

    def _expression(self, dim: Dim) -> str:
        if dim.divisor is None:
            return str(dim.value)
        name = f"ks{len(self.size_args)}"
        self.size_args[name] = dim.value // dim.divisor
        return f"({dim.divisor} * {name})"
