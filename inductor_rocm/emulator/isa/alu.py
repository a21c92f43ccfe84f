"""Binds a row of an arithmetic table to an instruction's operands and modifiers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UnsupportedInstruction
from ..memory import Array
from ..waves import Waves
from . import dpp, sdwa
from .formats import FORMATS, Format
from .instruction import NAMED_OPERANDS, Instruction, Kind, Operand, Step
from .operands import Reader, Writer, lane_mask_reader, lane_mask_writer, reader, writer

Function = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    """An operation on each lane, or on each wave if its operands are scalar.

    `signature` reads like "u32 mask <- u32 u32": the results, then the sources, in the order of the
    assembly text. Each is a key of `FORMATS`, or `mask` for a scalar with a bit for each lane. One
    that the text leaves out says what it is after an `@`: a register such as `mask@vcc` or
    `u32@scc`, `@dst` or `@src` for the old value of the first or second operand, or `@lane` for
    the lane's number.
    """

    signature: str
    function: Function
    saturates: bool = False  # `clamp` is allowed on its integer result

    def decode(self, instruction: Instruction) -> Step:
        permutation = dpp.take_permutation(instruction)
        function, reads, write = self.bind(instruction)
        if permutation:
            return dpp.step(permutation, function, reads, write)
        # Spelled out for the usual numbers of sources, as this is the emulator's innermost call.
        if len(reads) == 2:
            a, b = reads
            return lambda waves: write(waves, function(a(waves), b(waves)))
        if len(reads) == 3:
            a, b, c = reads
            return lambda waves: write(waves, function(a(waves), b(waves), c(waves)))
        return lambda waves: write(waves, function(*[read(waves) for read in reads]))

    def bind(self, instruction: Instruction) -> tuple[Function, list[Reader], Writer]:
        """The function with its output modifiers, a reader for each source, and a writer."""
        results, sources = self.match_operands(instruction)
        _apply_op_sel(instruction, results, sources)
        reads = [_reader(instruction, source, n) for n, source in enumerate(sources)]
        writes = [_writer(instruction, result, len(sources)) for result in results]
        function = self.with_output_modifiers(instruction, results[0].format)
        if len(writes) == 1:
            return function, reads, writes[0]

        def write_all(waves: Waves, values: Any) -> None:
            for write, value in zip(writes, values, strict=True):
                write(waves, value)

        return function, reads, write_all

    def match_operands(self, instruction: Instruction) -> tuple[list[Port], list[Port]]:
        """The results and the sources."""
        results, sources = (side.split() for side in self.signature.split("<-"))
        written = instruction.expect(sum("@" not in term for term in results + sources))
        remaining = iter(written)

        def port(term: str) -> Port:
            name, _, implied = term.partition("@")
            if not implied:
                operand = next(remaining)
            elif implied in ("dst", "src"):
                operand = written[implied == "src"]
            else:
                operand = _LANE_NUMBER if implied == "lane" else NAMED_OPERANDS[implied]
            return Port(None if name == "mask" else FORMATS[name], operand)

        return [port(term) for term in results], [port(term) for term in sources]

    def with_output_modifiers(self, instruction: Instruction, result: Format | None) -> Function:
        """Takes `clamp`, `mul:2` and the like, if they make sense for this result."""
        function = self.function
        if result is None or not instruction.modifiers:
            return function
        if result.is_float:
            scale = instruction.take_int("mul", 1) / instruction.take_int("div", 1)
            if scale != 1:
                function = _then(function, lambda value: value * scale)
            if instruction.take_flag("clamp"):
                function = _then(function, lambda value: np.fmin(np.fmax(value, 0), 1))
        elif self.saturates and instruction.take_flag("clamp"):
            limits = np.iinfo(result.dtype)  # type: ignore[type-var]
            return lambda *values: np.clip(
                self.function(*(value.astype(np.int64) for value in values)), limits.min, limits.max
            )
        return function


@dataclass
class Port:
    """An operand in its role. Lane masks have no format."""

    format: Format | None
    operand: Operand


_LANE_NUMBER = Operand(Kind.NAME, name="the lane's number")


def table(rows: Mapping[str, Op]) -> dict[str, Op]:
    """Expands rows whose key lists several names, which generations gave to the same operation."""
    return {name: op for names, op in rows.items() for name in names.split()}


def dual(x_op: Op, x: Instruction, y_op: Op, y: Instruction) -> Step:
    """A VOPD pair, in which both halves read their sources before either writes."""
    if x.operands[0] not in y.operands[1:]:
        first, second = x_op.decode(x), y_op.decode(y)

        def in_order(waves: Waves) -> None:
            first(waves)
            second(waves)

        return in_order

    first = x_op.decode(x)
    function, reads, write = y_op.bind(y)

    def together(waves: Waves) -> None:
        result = function(*[read(waves) for read in reads]).copy()
        first(waves)
        write(waves, result)

    return together


def _then(function: Function, modifier: Callable[[Array], Array]) -> Function:
    return lambda *values: modifier(function(*values))


def _apply_op_sel(instruction: Instruction, results: list[Port], sources: list[Port]) -> None:
    """`op_sel` picks the high half of 16-bit operands: first of each source, last of the result."""
    if "op_sel" not in instruction.modifiers:
        return
    selects = instruction.take_list("op_sel", len(sources))
    ports = sources + results[:1] * (len(selects) - len(sources))
    for port, high in zip(ports, selects, strict=True):
        if high and (port.format is None or port.format.bits != 16):
            raise UnsupportedInstruction("op_sel picks half of an operand that is not 16-bit")
        if high:
            port.operand = replace(port.operand, half=1)


def _reader(instruction: Instruction, source: Port, position: int) -> Reader:
    if source.operand is _LANE_NUMBER:
        return lambda waves: waves.lane_ids
    if source.format is None:
        return lane_mask_reader(source.operand, instruction.context.wave_size)
    if f"src{position}_sel" in instruction.modifiers:
        return sdwa.field_reader(instruction, position, source.operand, source.format)
    return reader(source.operand, source.format)


def _writer(instruction: Instruction, result: Port, sources: int) -> Writer:
    if result.format is None:
        return lane_mask_writer(result.operand)
    if "dst_sel" in instruction.modifiers:
        return sdwa.field_writer(instruction, result.operand, result.format)
    is_old = sources < 3 or "_legacy_" in instruction.opcode
    zeroes = instruction.context.target.zeroes_high_half and is_old
    # The signed saturating forms came with op_sel, and like all such keep the other half.
    keeps = instruction.opcode in ("v_add_i16", "v_sub_i16")
    return writer(result.operand, result.format, zero_high_half=zeroes and not keeps)
