"""From a program to a kernel's source and the call that launches it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.ir import Op, Program
from inductor_rocm.codegen.fuser.layouts import Layout, Reduction, choose_layout
from inductor_rocm.codegen.fuser.passes import ReductionWriter
from inductor_rocm.codegen.fuser.pointwise import PointwiseWriter
from inductor_rocm.codegen.fuser.shortcuts import with_shortcuts
from inductor_rocm.heuristics.chips import MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.runtime.hip.source import KernelSource

_UNNAMED = "unnamed_kernel"


@dataclass(frozen=True)
class Generated:
    source: KernelSource
    category: str  # as Inductor names them: pointwise, a reduction, or a persistent reduction
    arguments: list[str]  # of `Kernel.run`, in Python

    def named(self, name: str) -> KernelSource:
        text = self.source.text.replace(_UNNAMED, name, 1)
        return dataclasses.replace(self.source, name=name, text=text)


def generate(program: Program, target: Target) -> Generated:
    program, layout = choose_layout(program, target)
    program = with_shortcuts(program)
    names, body = Names(program), Code()
    if isinstance(layout, Reduction):
        workgroups = ReductionWriter(program, layout, names, body).write()
    else:
        workgroups = PointwiseWriter(program, names, body).write(layout)
    parameters = list(names.parameters())

    declarations = [f"{kind} {name}" for name, kind, _, _ in parameters]
    source = KernelSource(
        name=_UNNAMED,
        parameters={name: kind for name, _, kind, _ in parameters},
        threads=layout.threads,
        text=kernel_text(_UNNAMED, _bounds(layout), headers(program), declarations, body),
        config={name: int(n) for name, n in vars(layout).items() if isinstance(n, int)},
    )
    arguments = [f"({workgroups}, 1, 1)", *(argument for *_, argument in parameters)]
    return Generated(source, _category(layout), arguments)


def kernel_text(
    name: str, threads: int | str, includes: Sequence[str], parameters: Sequence[str], body: Code
) -> str:
    code = Code()
    code.add(*(f'#include "{header}"' for header in dict.fromkeys(includes)))
    code.add("", "namespace inductor_rocm {", "", f"KERNEL({threads}) {name}(")
    with code.block(",\n".join(f"    {parameter}" for parameter in parameters) + ")"):
        code.add(*body.lines)
    code.add("", "}  // namespace inductor_rocm", "")
    return "\n".join(code.lines)


def _bounds(layout: Layout) -> int | str:
    """`KERNEL`'s arguments. A row is packed so that two workgroups can share a compute unit."""
    is_packed = isinstance(layout, Reduction) and layout.packed
    is_paired = is_packed and layout.threads < MAX_WORKGROUP_THREADS
    return f"{layout.threads}, 2" if is_paired else layout.threads


def _category(layout: Layout) -> str:
    if not isinstance(layout, Reduction):
        return "poi"
    return "red" if layout.chunks is None else "per"


def headers(program: Program) -> list[str]:
    values = program.values
    wanted = {
        "math.h": True,
        "reduce.h": program.r_size is not None,
        "random.h": any(v.op is Op.CALL and v.detail.startswith("random") for v in values),
        "check.h": any(value.op is Op.CHECK for value in values),
        "atomic.h": any(store.is_atomic for store in program.stores),
    }
    return [header for header, is_wanted in wanted.items() if is_wanted]
