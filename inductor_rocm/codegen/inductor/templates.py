"""HIP templates in Inductor's graph. Its scheduler fuses their epilogues as it does Triton's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.utils import get_free_symbols
from torch._inductor.virtualized import V

from inductor_rocm.codegen.fuser.ir import Program
from inductor_rocm.codegen.inductor.indexing import in_python, plain_size
from inductor_rocm.codegen.inductor.tracing import trace
from inductor_rocm.codegen.template import HipTemplate, Pairing, fused_source
from inductor_rocm.compat.ir import Expr, Node
from inductor_rocm.runtime.hip.source import KernelSource

# For a template that hands over pairs: each form of it, and its grid, that has that pairing, and a
# prologue or none. They come fastest first, and only while they are fast enough.
Variants = Callable[[Pairing, bool], Iterator[tuple[HipTemplate, Sequence[Expr]]]]


def template_call(
    template: HipTemplate,
    *,
    operands: Mapping[str, Node],
    scalars: Mapping[str, Expr],
    grid: Sequence[Expr],
    size: Sequence[Expr],
    dtype: torch.dtype,
) -> Node:
    """Add one instance of a template to the graph. `operands` are in memory."""
    layout = ir.FixedLayout(next(iter(operands.values())).get_device(), dtype, list(size))
    instance = _Instance(layout, list(operands.values()), None)
    instance.template, instance.scalars, instance.grid = template, scalars, grid
    instance.operands = dict(zip(operands, instance.inputs, strict=True))
    nothing = ir.NoneLayout(device=layout.device)
    instance.written = [ir.MutationOutput(nothing, operands[x], instance) for x in template.writes]
    return ir.TensorBox.create(instance)


def offer_variants(result: Node, variants: Variants) -> None:
    """Have `absorbing.py`, and not Inductor, choose what is fused into the template of `result`."""
    result.data.data.variants, result.data.data.takes_epilogue = variants, False


class _Instance(ir.TemplateBuffer):
    template: HipTemplate
    operands: Mapping[str, Node]
    scalars: Mapping[str, Expr]
    grid: Sequence[Expr]
    written: Sequence[Any] = ()
    variants: Variants | None = None
    epilogue: Program | None = None  # these two are set along with a variant
    prologue: Program | None = None

    def get_outputs(self) -> list[Any]:
        return [self, *self.written]

    def get_allowed_prologue_inps(self) -> Any:
        return set()

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        symbols = super().get_free_symbol_uses(unbacked_only)
        sizes = [*self.get_size(), *self.grid, *self.scalars.values()]
        sizes += [operand.get_layout().offset for operand in self.operands.values()]
        for size in sizes:
            symbols |= get_free_symbols(plain_size(size), unbacked_only)
        return symbols


def is_hip_template(node: Any) -> bool:
    """Whether a node of the scheduler's is one, perhaps with an epilogue."""
    return isinstance(node.get_template_node(), _Instance)


def render(nodes: Sequence[Any], local: Set[str]) -> tuple[KernelSource, list[str]]:
    """Return the kernel for a template and its epilogue, and the arguments of its `run`."""
    instance = nodes[0].node
    epilogue = instance.epilogue or trace(nodes, local, {})
    return render_variant(instance, instance.template, instance.grid, epilogue, instance.prologue)


def render_variant(
    instance: Any,
    template: HipTemplate,
    workgroups: Sequence[Expr],
    epilogue: Program,
    prologue: Program | None,
) -> tuple[KernelSource, list[str]]:
    staged = template.staging and template.staging.operand
    operands = {name: node for name, node in instance.operands.items() if name != staged}
    dtypes = {name: _pointed_at(operand.get_dtype()) for name, operand in operands.items()}
    names, dtype = list(instance.scalars), instance.get_dtype()
    source, fused = fused_source(template, dtypes, names, dtype, epilogue, prologue)
    grid = "({}, {}, {})".format(*map(in_python, workgroups))
    scalars = map(in_python, instance.scalars.values())
    return source, [grid, *map(_pointer, operands.values()), *fused, *scalars]


def _pointed_at(dtype: torch.dtype) -> torch.dtype:
    """C++ has no type for the small floats."""
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def _pointer(operand: Node) -> str:
    name = V.graph.scheduler.mutation_real_name.get(operand.get_name(), operand.get_name())
    offset = in_python(operand.get_layout().offset)
    return name if offset == "0" else f"reinterpret_tensor({name}, (1,), (1,), {offset})"
