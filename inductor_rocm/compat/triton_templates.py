"""Put a Triton template into the graph that Inductor is lowering."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.dependencies import extract_read_writes
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import ModularIndexing

from inductor_rocm.compat.ir import Epilogue, Expr, Node
from inductor_rocm.templates import parsed

_SMALL_TENSOR = ["tt.pointer_range", 32]


class _TemplateKernel(TritonTemplateKernel):
    @property
    def index_dtype(self) -> str:
        # Before torch 2.12 this looks at the output alone, so a large operand's dynamic sizes and
        # strides would be passed as 32-bit integers.
        wide = "INDEX_DTYPE : tl.constexpr = tl.int64" in self.defines
        return "tl.int64" if wide else "tl.int32"

    def store(self, name: str, index: Expr, *args: Any, **kwargs: Any) -> None:
        """Inductor drops the mask at a constant address, so every lane would store there."""
        mask = self.template_mask if sympy.sympify(index).is_number else self._load_mask
        with mock.patch.object(self, "_load_mask", mask):
            super().store(name, index, *args, **kwargs)

    def jit_lines(self) -> str:
        """Do not tell the compiler that the operands named in `UNMARKED` are under 2 GiB."""
        lines = super().jit_lines()
        meta: Any = self.triton_meta
        before = repr(meta)
        operands = ast.literal_eval(self.meta.get("UNMARKED", "''")).split()
        buffers = {self.named_input_nodes[name].get_name() for name in operands}
        for index, buffer in enumerate(self.args.python_argdefs()[1]):
            attributes = meta["configs"][0].get((index,), [])
            if buffer in buffers and _SMALL_TENSOR in attributes:
                attributes.remove(_SMALL_TENSOR)
        return lines.replace(before, repr(meta))


class _Template(TritonTemplate):
    kernel_type = _TemplateKernel
    _template_from_string = staticmethod(parsed)  # the tuner has most likely parsed it


@functools.cache
def register(name: str, source: str, grid: Callable[..., Any]) -> TritonTemplate:
    """`grid(output_size, constants, cdiv, max)` gives the template's launch grid."""

    def symbolic_grid(*args: Any, cdiv: Any, max: Any) -> Any:
        *output_size, constants = args
        return grid(output_size, constants, cdiv, max)

    unique = f"rocm_{name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    return _Template(
        name=unique,
        grid=SymbolicGridFn(symbolic_grid),
        source=source,
        cache_codegen_enabled_for_template=True,
    )


@functools.cache
def passes_kpack() -> bool:
    """Whether a template's `kpack` reaches Triton. torch 2.11 drops it on the way."""
    return "backend_options" in inspect.getsource(CachingAutotuner._create_compile_options)


def are_small(buffer_names: Iterable[str]) -> bool:
    """Whether 32-bit indices reach all of each buffer."""
    buffers: Iterable[Any] = filter(None, map(V.graph.try_get_buffer, buffer_names))
    return all(
        SIMDScheduling.can_use_32bit_indexing(sympy.prod(buffer.get_size()), [buffer])
        for buffer in buffers
        if buffer.has_tensor_output()
    )


def computes_with_sizes(accesses: Any) -> bool:
    """Whether a dynamic number is used as a value. A template may get only 32 bits of it."""
    return any(each.index.free_symbols - {*each.var_names} for each in accesses.index_exprs)


class OwnEpilogue(NamedTuple):
    """Elementwise ops on a matrix that a template stores by itself, and not by `store_output`.

    The template gives Inductor's hook `modification` the `value`, its `row` and its `column`, and
    `value1` if there is a second matrix.
    """

    matrices: Sequence[Node]  # they stand for the values in `result`, and are never computed
    result: Node  # has yet to be computed, and has as many elements
    row_axes: int  # how many of its first axes make up the rows

    def suits_a_template(self) -> bool:
        """Inductor does not look into it for large tensors, or for numbers that depend on data."""
        accesses = extract_read_writes(self.result.make_loader(), self.result.get_size())
        waits = any(free_unbacked_symbols(read.index) for read in accesses.reads)
        is_small = are_small(read.name for read in accesses.reads)
        return is_small and not waits and not computes_with_sizes(accesses)

    def subgraph(self) -> Any:
        size, load = self.result.get_size(), self.result.make_loader()
        names = {each.get_name(): f"value{at or ''}" for at, each in enumerate(self.matrices)}

        class Substituting(V.WrapperHandler):  # type: ignore[name-defined]
            def load(self, buffer: str, index: Expr) -> Any:
                return self._inner.load(names.get(buffer, buffer), index)

        def element(_: Sequence[Expr]) -> Any:
            index: list[Expr] = []
            for axis, sizes in (("row", size[: self.row_axes]), ("column", size[self.row_axes :])):
                count = sympy.prod(sizes)
                flat = ops.indirect_indexing(ops.load(axis, sympy.S.Zero), count, check=False)
                steps = [sympy.prod(sizes[at + 1 :]) for at in range(len(sizes))]
                pairs = zip(steps, sizes, strict=True)
                index += [ModularIndexing(flat, *pair) if sizes[1:] else flat for pair in pairs]
            with V.set_ops_handler(Substituting(V.get_ops_handler())):
                return load(index)

        device, dtype = self.result.get_device(), self.result.get_dtype()
        data = ir.Pointwise(device=device, dtype=dtype, inner_fn=element, ranges=[])
        return ir.ComputedBuffer(name=None, layout=ir.FlexibleLayout(device, dtype, []), data=data)


class Tile(NamedTuple):
    """How an instance of one of our templates divides its work."""

    constants: Mapping[str, Any]
    num_warps: int


def template_call(
    template: TritonTemplate,
    *,
    operands: Sequence[Node],
    written: Sequence[Node],
    epilogue_operands: Sequence[Node],
    epilogue: Epilogue,
    own_epilogues: Sequence[OwnEpilogue],
    size: Sequence[Expr],
    dtype: torch.dtype,
    config: Any,
    constants: Mapping[str, Any],
    takes_epilogue: bool,
    epilogue_key: str | None = None,
) -> Node:
    """Add one instance of a template to the graph. Inductor may fuse more into its epilogue.

    Besides its output, it fills those of its operands that are `written`. With an `epilogue_key`,
    which tells one `epilogue` from another, equal layers share the text that is rendered here.
    """
    compiler_options = config.compiler_options()
    choice = template.generate(
        input_nodes=(*epilogue_operands, *operands),
        layout=ir.FixedLayout(operands[0].get_device(), dtype, list(size)),
        mutated_inputs=list(written) or None,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
        prefix_args=len(epilogue_operands),
        epilogue_fn=epilogue,
        epilogue_fn_hash=epilogue_key,
        generate_with_caching=True,
        subgraphs=[each.subgraph() for each in own_epilogues] or None,
        # torch 2.11 takes the AMD options from the constants, and later versions only from here.
        triton_meta={"backend_options": compiler_options} if compiler_options else None,
        **{**constants, **compiler_options},
    )
    result = choice.output_node()
    result.data.data.takes_epilogue = takes_epilogue
    result.data.data.tile = Tile(constants, config.num_warps)
    # Inductor looks only at the output for symbols. It would not compute in time, or at all, an
    # operand's offset that depends on data.
    layouts = [node.get_layout() for node in (*epilogue_operands, *operands)]
    result.data.data.subgraph_inps = [
        sympy.sympify(number)
        for layout in layouts
        for number in (*layout.size, *layout.stride, layout.offset)
    ]
    return result
