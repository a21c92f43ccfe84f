"""A hand-written HIP kernel, into which the fuser writes whatever is done with each result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.dtypes import cpp_type, parameter_type
from inductor_rocm.codegen.fuser.generate import headers, kernel_text
from inductor_rocm.codegen.fuser.ir import Buffer, Graph, Op, Program, Scalar, Store
from inductor_rocm.codegen.fuser.lanes import VECTOR_BYTES, Lanes
from inductor_rocm.codegen.fuser.sections import sections
from inductor_rocm.codegen.fuser.staging import Staging, usual_norm, write_prologue
from inductor_rocm.codegen.fuser.statements import SectionWriter
from inductor_rocm.runtime.hip.source import KernelSource


class Pairing(NamedTuple):
    """In each `period` of a matrix's columns, the first `distance` have partners that far on."""

    period: int = 2
    distance: int = 1

    @property
    def granule(self) -> int:
        """Tiles that divide it can take turns, so that partners lie in neighbouring tiles."""
        return 0 if self.distance == 1 else math.gcd(self.distance, self.period // 2)


@dataclass(frozen=True, kw_only=True)
class HipTemplate:
    """`body` is the kernel's code, and computes a contiguous output of some type `T`.

    It sees each operand as a pointer, each scalar as an `index_t`, and a constant `WIDTH`. It hands
    over each element once, by `emit(index_t x, const Vector<T, WIDTH>& result)`. `x` is the flat
    index of the first, and a multiple of `WIDTH`. Any thread may call that, also in a branch.

    If it `hands_pairs`, `result` is one element and its partner. With `staging`, it gets that
    operand from `prologue(T* staged, meanwhile)`, which all its threads must call.
    """

    name: str  # this and `config` are for the report
    config: Mapping[str, int]
    threads: int
    headers: Sequence[str]  # in `templates`
    max_width: int  # a power of two that divides the output's last axis
    body: str
    dynamic_lds_bytes: int = 0
    writes: Sequence[str] = ()  # the operands that it fills by itself
    has_few_sums: bool = False  # so few for each lane that an epilogue is most unlikely to spill
    hands_pairs: bool = False
    staging: Staging | None = None


def template_source(
    template: HipTemplate,
    operands: Mapping[str, torch.dtype],
    scalars: Sequence[str],
    dtype: torch.dtype,
    index_bits: int,
) -> KernelSource:
    """The kernel with nothing fused. It takes the operands, the output, and then the scalars."""
    graph, index_dtype = Graph(), torch.int64 if index_bits == 64 else torch.int32
    x, result = graph.make(Op.AXIS, index_dtype, detail="x"), graph.make(Op.RESULT, dtype)
    store = Store(Buffer("out", dtype, True, 0), x, result, None, False, False)
    size = graph.make(Op.SCALAR, index_dtype, detail=Scalar("size"))
    program = Program(graph, size, None, [store], [])
    staging = template.staging
    prologue = usual_norm(staging, operands[staging.operand]) if staging else None
    return fused_source(template, operands, scalars, dtype, program, prologue)[0]


def fused_source(
    template: HipTemplate,
    operands: Mapping[str, torch.dtype],
    scalars: Sequence[str],
    dtype: torch.dtype,
    epilogue: Program,
    prologue: Program | None = None,
) -> tuple[KernelSource, list[str]]:
    """Return the kernel, and the arguments that go between the operands and the scalars.

    Its name does not depend on the graph, so a build that was made to try it is found again.
    """
    width = min(template.max_width, VECTOR_BYTES // dtype.itemsize)
    programs = [epilogue, *filter(None, [prologue])]
    names, body = Names(*programs), Code()
    body.add(
        f"using index_t = {cpp_type(epilogue.index_dtype)};", f"constexpr int WIDTH = {width};"
    )
    (section,) = sections(epilogue, resident=False)
    count = 2 if template.hands_pairs else "WIDTH"
    arguments = f"index_t x, const Vector<{cpp_type(dtype)}, {count}>& result"
    with body.block(f"const auto emit = [&]({arguments}) INLINED"):
        SectionWriter(section, Lanes(epilogue, "x", width), names, {}).write(body)
    body.lines[-1] += ";"
    if prologue:
        write_prologue(prologue, template.threads, names, body)
    body.add("", *template.body.strip("\n").splitlines())

    fused = list(names.parameters())
    parameters = [
        (
            name,
            f"{'const ' * (name not in template.writes)}{cpp_type(kind)}* __restrict__",
            "*" + parameter_type(kind),
        )
        for name, kind in operands.items()
    ]
    parameters += [parameter[:3] for parameter in fused]
    index_types = cpp_type(epilogue.index_dtype), parameter_type(epilogue.index_dtype)
    parameters += [(name, *index_types) for name in scalars]

    name = f"hip_{template.name}"
    includes = [*(header for each in programs for header in headers(each)), *template.headers]
    declarations = [f"{kind} {parameter}" for parameter, kind, _ in parameters]
    source = KernelSource(
        name=name,
        parameters={parameter: kind for parameter, _, kind in parameters},
        threads=template.threads,
        text=kernel_text(name, template.threads, includes, declarations, body),
        dynamic_lds_bytes=template.dynamic_lds_bytes,
        template=template.name,
        config=dict(template.config),
    )
    return source, [argument for *_, argument in fused]
