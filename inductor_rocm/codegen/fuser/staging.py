"""A template's prologue: every workgroup computes a few rows for itself, into LDS."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from inductor_rocm.codegen.fuser import reductions
from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.fuser.evaluation import evaluate
from inductor_rocm.codegen.fuser.ir import Buffer, Graph, Op, Program, Store, Unsupported, Value
from inductor_rocm.codegen.fuser.layouts import Reduction
from inductor_rocm.codegen.fuser.ops import Ops
from inductor_rocm.codegen.fuser.passes import ReductionWriter
from inductor_rocm.codegen.fuser.sections import Section, sections
from inductor_rocm.heuristics.gemm.projection import holds_rows, norm_chunks
from inductor_rocm.support.quantities import power_of_two

_STAGED = "staged"
_WIDTH = 8  # elements of a vector, and of the gap after each run
_MOST_LOADED_BYTES = 16  # for each element; every workgroup loads them again


@dataclass(frozen=True)
class Staging:
    """The operand of a template that a prologue makes. Its length is a multiple of 8."""

    RUN: ClassVar[int] = 64

    operand: str
    rows: int
    length: int

    @property
    def pitch(self) -> int:
        """Each row starts one vector further along the banks."""
        padded = self.length + self.length // self.RUN * _WIDTH
        return -(-padded // self.RUN) * self.RUN + _WIDTH


def staged(program: Program, staging: Staging, name: str, *, is_stored: bool) -> Program:
    """Send the rows that go to the buffer `name` into LDS. One workgroup does the other stores."""
    graph, sizes = program.graph, (program.x_size, program.r_size)
    if [size and size.is_constant and size.hint for size in sizes] != [
        staging.rows,
        staging.length,
    ]:
        raise Unsupported("the kernel does not reduce along the template's rows")
    loaded = sum(v.dtype.itemsize for v in program.values if v.op is Op.LOAD and v.per_element)
    if loaded > _MOST_LOADED_BYTES or any(store.is_atomic for store in program.stores):
        raise Unsupported("the kernel does too much to be repeated in every workgroup")
    stores = [store for store in program.stores if store.buffer.name == name]
    x, r = np.indices((staging.rows, staging.length), sparse=True)
    places = [evaluate(store.index, {"x": x, "r": r}) for store in stores if not store.mask]
    if len(places) != 1 or not np.array_equal(places[0], x * staging.length + r):
        raise Unsupported("the kernel does not store whole rows")

    (store,), ops = stores, Ops(graph)
    owns_row, is_first = (
        graph.make(Op.CALL, torch.bool, detail=f) for f in ("owns_row", "is_first")
    )
    others = [
        dataclasses.replace(each, mask=ops("logical_and", is_first, each.mask or True))
        for each in program.stores
        if each is not store or is_stored
    ]
    buffer = dataclasses.replace(store.buffer, name=_STAGED, is_aligned=True, is_declared=True)
    own = Store(buffer, _place(program, staging), store.value, owns_row, False, True)
    return dataclasses.replace(program, stores=[own, *others])


def _infix(graph: Graph, dtype: torch.dtype, a: Value | int, symbol: str, b: Value | int) -> Value:
    args = (each if isinstance(each, Value) else graph.constant(each, dtype) for each in (a, b))
    return graph.make(Op.INFIX, dtype, *args, detail=symbol)


def _place(program: Program, staging: Staging) -> Value:
    graph, dtype = program.graph, program.index_dtype
    x, r = (graph.make(Op.AXIS, dtype, detail=axis) for axis in "xr")
    infix = functools.partial(_infix, graph, dtype)
    gaps = infix(_WIDTH, "*", infix(r, "/", staging.RUN))
    return infix(infix(infix(staging.pitch, "*", x), "+", r), "+", gaps)


def usual_norm(staging: Staging, dtype: torch.dtype) -> Program:
    """An RMS norm of a sum, times a weight. In the tuner, it stands in for a model's norm.

    Its operand holds the rows, then as many residuals, and then the weight. With fewer loads it
    would take fewer registers and waits than a model's norm, and the wrong configs would win.
    """
    graph, size = Graph(), staging.rows * staging.length
    ops, (x, r) = Ops(graph), (graph.make(Op.AXIS, torch.int32, detail=axis) for axis in "xr")
    rows, length = (graph.constant(each, torch.int32) for each in (staging.rows, staging.length))
    buffer = Buffer(staging.operand, dtype, True, 2 * size + staging.length, is_declared=True)
    infix = functools.partial(_infix, graph, torch.int32)

    def loaded(index: Value, offset: int) -> Value:
        place = infix(index, "+", offset)
        return graph.cast(graph.make(Op.LOAD, dtype, place, detail=buffer), torch.float32)

    index = infix(infix(length, "*", x), "+", r)
    element = ops("add", loaded(index, 0), loaded(index, size))
    (total,) = reductions.reduce(graph, "sum", torch.float32, [ops("square", element)], r)
    normalised = ops("mul", element, ops("rsqrt", ops("truediv", total, length)))
    result = ops.converted(ops("mul", normalised, loaded(r, 2 * size)), dtype)
    store = Store(buffer, index, result, None, False, True)
    return staged(Program(graph, rows, length, [store], []), staging, buffer.name, is_stored=False)


def write_prologue(program: Program, threads: int, names: Names, code: Code) -> None:
    """Define `prologue(staged, meanwhile)`. It calls `meanwhile` once its loads are under way."""
    assert program.r_size is not None
    parts = threads // power_of_two(program.x_size.hint)
    chunks = norm_chunks(program.x_size.hint, program.r_size.hint, threads)
    loads = sum(value.op is Op.LOAD and value.per_element for value in program.values)
    layout = Reduction(
        threads=threads,
        width=_WIDTH,
        axis="r",
        parts=parts,
        chunks=chunks if holds_rows(chunks, loads) else None,
    )
    program = reductions.in_two_passes(program) if layout.chunks else program
    arguments = f"{cpp_type(program.stores[0].buffer.dtype)}* {_STAGED}, const auto& meanwhile"
    with code.block(f"const auto prologue = [&]({arguments}) INLINED"):
        _PrologueWriter(program, layout, names, code).write_all()
    code.lines[-1] += ";"


class _PrologueWriter(ReductionWriter):
    """Neighbouring threads take different rows. Those past the last row repeat it."""

    @property
    def _stride(self) -> int:
        return self._layout.threads // self._layout.parts

    def write_all(self) -> None:
        last, row = self._program.x_size.hint - 1, f"thread_id() % {self._stride}"
        self._let("x", f"minimum({row}, {last})")
        self._code.add(
            f"const int part = thread_id() / {self._stride};",
            f"const auto owns_row = []() INLINED {{ return {row} <= {last}; }};",
            "const auto is_first = [&]() INLINED { return owns_row() && group_id() == 0; };",
        )
        resident = self._layout.chunks is not None
        everything = sections(self._program, resident=resident, loads_first=resident)
        self._loads = everything[1] if resident else None
        self._code.add(*["meanwhile();"] * (not resident))
        self._write_sections(everything)

    def _pass(self, section: Section) -> None:
        super()._pass(section)
        self._code.add(*["meanwhile();"] * (section is self._loads))

    def _only_chunk(self, section: Section, tail: str) -> None:
        """A branch would draw the row's loads into it, and so behind the template's."""
        if section.stores:
            super()._only_chunk(section, tail)
            return
        with self._code.block(""):
            self._let("r", f"minimum({self._start('part')}, {self._length.hint - _WIDTH})")
            self._section(section, counts_if=f"{self._start('part')} < {tail}")
