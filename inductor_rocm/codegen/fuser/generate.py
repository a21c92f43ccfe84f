"""From a program to a kernel's source and the call that launches it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.ir import Op, Program, Unsupported
from inductor_rocm.codegen.fuser.layouts import Flat, Layout, Reduction, choose_layout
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
        """Its source under that name, unless it has been given one."""
        if self.source.name != _UNNAMED:
            return self.source
        text = self.source.text.replace(_UNNAMED, name, 1)
        return dataclasses.replace(self.source, name=name, text=text)


def generate(program: Program, target: Target) -> Generated:
    program, layout = choose_layout(program, target)
    program = with_shortcuts(program)
    names, body = Names(program), Code()
    workgroups = _write(program, layout, names, body)
    return _generated([program], layout, names, body, workgroups)


def side_by_side(programs: Sequence[Program], target: Target) -> Generated:
    """One kernel for several small programs. None of them may depend on another."""
    chosen, layouts = zip(*(choose_layout(each, target) for each in programs), strict=True)
    programs, threads = [*map(with_shortcuts, chosen)], max(each.threads for each in layouts)
    names, body, first = Names(*programs), Code(), 0
    for program, layout in zip(programs, layouts, strict=True):
        shares_a_row = isinstance(layout, Reduction) and (
            layout.axis == "x" or layout.parts > target.chip.wave_size
        )
        if not program.x_size.is_constant or (shares_a_row and layout.threads != threads):
            raise Unsupported("the kernels need workgroups of different sizes or numbers")
        own = Code()
        count = int(_write(program, dataclasses.replace(layout, threads=threads), names, own))
        with body.block(f"if (const int own = group_id() - {first}; own >= 0 && own < {count})"):
            body.add("const auto group_id = [&]() INLINED { return own; };", *own.lines)
        first += count
    return _generated(programs, Flat(threads=threads, width=1, chunks=1), names, body, str(first))


def _write(program: Program, layout: Layout, names: Names, body: Code) -> str:
    """Return the number of workgroups, as Python."""
    if isinstance(layout, Reduction):
        return ReductionWriter(program, layout, names, body).write()
    return PointwiseWriter(program, names, body).write(layout)


def _generated(
    programs: Sequence[Program], layout: Layout, names: Names, body: Code, workgroups: str
) -> Generated:
    parameters = list(names.parameters())
    declarations = [f"{kind} {name}" for name, kind, _, _ in parameters]
    includes = [header for program in programs for header in headers(program)]
    source = KernelSource(
        name=_UNNAMED,
        parameters={name: kind for name, _, kind, _ in parameters},
        threads=layout.threads,
        text=kernel_text(_UNNAMED, _bounds(layout), includes, declarations, body),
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
