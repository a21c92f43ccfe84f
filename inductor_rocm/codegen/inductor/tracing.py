"""Read a fused group of Inductor's loops into the fuser's program. This changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.simd import CantSplit, SIMDKernel, SIMDScheduling
from torch._inductor.codegen.triton_utils import is_unaligned_buffer, should_unwrap_unspec_arg
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.utils import generate_assert
from torch._inductor.virtualized import V

from inductor_rocm.codegen.fuser import reductions
from inductor_rocm.codegen.fuser.dtypes import compute_type
from inductor_rocm.codegen.fuser.ir import (
    Buffer,
    Graph,
    Op,
    Program,
    Scalar,
    Store,
    Unsupported,
    Value,
)
from inductor_rocm.codegen.fuser.ops import Ops
from inductor_rocm.codegen.inductor.indexing import Indexer
from inductor_rocm.compat.ir import Expr, hint

_OVERSHOOT = 2**16  # more than a workgroup's last index can lie past the end


def trace(nodes: Sequence[Any], local: Set[str], reused: Mapping[str, str]) -> Program:
    """`local` buffers are never stored. `reused` maps an input to the output that overwrites it."""
    _, (x_size, r_size) = max(nodes, key=lambda node: node.is_reduction()).group
    dtype = index_dtype(nodes, x_size * r_size)
    graph = Graph()
    indexer = Indexer(graph, {"x": sympy.sympify(x_size), "r": sympy.sympify(r_size)}, dtype)
    tracer = Tracer(graph, indexer, local, reused)
    reduces = any(node.is_reduction() for node in nodes)
    for node in nodes:
        if node.is_template():
            tracer.take_result(node)
            continue
        per_element = reduces and (r_size == 1 or node.group[1] != (x_size, 1))
        try:
            variables = SIMDKernel.map_kernel_groups_to_node_sizes(
                [x_size, r_size if per_element else sympy.S.One],
                node.get_ranges(),
                lambda x, r: [indexer.split("x", x), indexer.split("r", r)],
            )
        except CantSplit as error:
            raise Unsupported("the fused loops do not split into rows and columns") from error
        tracer.run(node, variables, per_element)
    sizes = indexer.address(x_size), indexer.address(r_size) if reduces else None
    return Program(graph, *sizes, tracer.stores, tracer.checks)


def index_dtype(nodes: Sequence[Any], points: Expr) -> torch.dtype:
    """With dynamic sizes this adds a guard, so the graph is compiled again if they outgrow it."""
    names = {name for node in nodes for name in node.used_buffer_names() | node.get_buffer_names()}
    buffers = [V.graph.get_buffer(name) for name in sorted(names)]
    is_small = SIMDScheduling.can_use_32bit_indexing(points + _OVERSHOOT, buffers)
    return torch.int32 if is_small else torch.int64


class Tracer(DefaultHandler):
    """Inductor calls a method for each op in a loop's body. Those not named here are pointwise."""

    def __init__(
        self, graph: Graph, indexer: Indexer, local: Set[str], reused: Mapping[str, str]
    ) -> None:
        self._graph, self._ops, self._indexer = graph, Ops(graph), indexer
        self._local, self._reused = local, reused
        self.stores: list[Store] = []
        self.checks: list[Value] = []
        self._buffers: dict[str, Buffer] = {}
        self._written: dict[str, Value | None] = {}  # None after an atomic addition
        self._mask: Value | None = None
        self._result: str | None = None
        self._node: Any = None  # whose body is running

    def take_result(self, template: Any) -> None:
        """Begin an epilogue with the element that its template computed."""
        self._node, self._per_element = template, False
        self._result = name = template.node.get_name()
        (x,) = self._indexer.split("x", [template.group[1][0]])
        self.store(name, x, self._graph.make(Op.RESULT, template.node.get_dtype()))

    def run(self, node: Any, variables: Sequence[Sequence[Expr]], per_element: bool) -> None:
        self._node, self._per_element = node, per_element
        with V.set_ops_handler(self), V.graph.set_current_device(node.get_device()):
            node._body(*variables)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        return self._ops(name, *args, **kwargs)

    def index_expr(self, expr: Expr, dtype: torch.dtype) -> Value:
        return self._ops("to_dtype", self._indexer.number(expr), dtype)

    value_expr = index_expr

    def masked(self, mask: Value, body: Callable[[], Value | None], other: float) -> Value | None:
        with self.under(self._graph.cast(mask, torch.bool)):
            result = body()
        return result and self._ops(
            "where", mask, result, self._graph.constant(other, result.dtype)
        )

    @contextlib.contextmanager
    def under(self, mask: Value) -> Iterator[None]:
        outer = self._mask
        self._mask = self._ops("logical_and", outer, mask) if outer else mask
        yield
        self._mask = outer

    def load(self, name: str, index: Expr) -> Value:
        if name == self._result and self._indexer.address(index) is not self._indexer.axis("x"):
            raise Unsupported("the epilogue reads the result in another order")
        if name in self._written:
            value = self._written[name]
            if value is None or self._indexer.is_indirect(index):
                raise Unsupported("the kernel reads what its other threads write")
            return value
        dtype = compute_type(V.graph.get_dtype(name))
        if should_unwrap_unspec_arg(name):  # a CPU scalar, which the module passes by value
            passed = dtype if dtype.itemsize >= 4 else torch.int32
            return self._graph.cast(self._graph.make(Op.SCALAR, passed, detail=Scalar(name)), dtype)
        buffer, args = self._buffer(name), filter(None, [self._indexer.address(index), self._mask])
        return self._graph.cast(
            self._graph.make(Op.LOAD, buffer.dtype, *args, detail=buffer), dtype
        )

    def load_seed(self, name: str, offset: int) -> Value:
        return self.load(name, offset)

    def store(self, name: str, index: Expr, value: Value, mode: str | None = None) -> None:
        if mode not in (None, "atomic_add"):
            raise Unsupported(f"the fuser has no store mode {mode!r}")
        self._store(name, index, value, is_atomic=mode is not None, per_element=self._per_element)

    def store_reduction(self, name: str, index: Expr, value: Value) -> None:
        self._store(name, index, value, is_atomic=False, per_element=False)

    def _store(
        self, name: str, index: Expr, value: Value, *, is_atomic: bool, per_element: bool
    ) -> None:
        held = None if is_atomic else self._ops("to_dtype", value, V.graph.get_dtype(name))
        for alias in (name, *self._node.get_output(name).get_mutations()):
            self._written[alias] = held
        if name not in self._local:
            buffer, address = self._buffer(name), self._indexer.address(index)
            stored = self._ops.converted(value, buffer.dtype)
            self.stores.append(Store(buffer, address, stored, self._mask, is_atomic, per_element))

    def _buffer(self, name: str) -> Buffer:
        name = V.graph.scheduler.mutation_real_name.get(name, name)
        name = self._reused.get(name, name)
        if name not in self._buffers:
            dtype, node = V.graph.get_dtype(name), V.graph.get_buffer(name)
            is_aligned = not is_unaligned_buffer(TensorArg(name, name, dtype))
            is_tensor = isinstance(node, ir.IRNode) and node.has_tensor_output()
            elements = hint(node.get_numel()) if is_tensor else 1
            self._buffers[name] = Buffer(name, dtype, is_aligned, elements)
        return self._buffers[name]

    def reduction(
        self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any
    ) -> Any:
        inputs = value if isinstance(value, tuple | list) else [value]
        accumulator = reductions.reduction_type(reduction_type, dtype, src_dtype)
        position = self._indexer.axis("r")
        results = reductions.reduce(self._graph, reduction_type, accumulator, inputs, position)
        return tuple(results) if results[1:] else results[0]

    def indirect_indexing(
        self, x: Value, size: Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        limit = self._indexer.address(size)
        index = self._graph.cast(x, torch.int64 if x.dtype.itemsize > 4 else limit.dtype)
        if wrap_neg:
            index = self._ops(
                "where", self._ops("lt", index, 0), self._ops("add", index, limit), index
            )
        if generate_assert(check):
            index = self._in_bounds(index, limit, lower=True, upper=True)
        return self._indexer.bind(index)

    def check_bounds(self, expr: Expr, size: Expr, lower: bool, upper: bool) -> None:
        if lower or upper:
            index, limit = self._indexer.number(expr), self._indexer.address(size)
            self._in_bounds(index, limit, lower=lower, upper=upper)

    def _in_bounds(self, index: Value, limit: Value, *, lower: bool, upper: bool) -> Value:
        tests = [self._ops("ge", index, 0)] * lower + [self._ops("lt", index, limit)] * upper
        holds = tests[0] if len(tests) == 1 else self._ops("logical_and", *tests)
        size = f" for size {limit.hint}" if limit.is_constant else ""
        return self._check(holds, index, f"index out of bounds{size}")

    def device_assert_async(self, cond: Value, msg: str) -> Value:
        true = self._graph.constant(True, torch.bool)  # Inductor stores this in a dummy buffer
        return self._check(self._graph.cast(cond, torch.bool), true, msg)

    def _check(self, holds: Value, result: Value, message: str) -> Value:
        if self._mask:
            holds = self._ops("logical_or", self._ops("logical_not", self._mask), holds)
        self.checks.append(self._graph.make(Op.CHECK, result.dtype, holds, result, detail=message))
        return self.checks[-1]
