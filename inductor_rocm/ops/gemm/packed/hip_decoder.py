"""Write the C++ class through which a HIP kernel reads one packed matrix."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.heuristics.gemm.hip import CHUNK
from inductor_rocm.ops.gemm.packed import addresses
from inductor_rocm.ops.gemm.packed.arithmetic import FLOAT, Arithmetic, Factors
from inductor_rocm.ops.gemm.packed.layouts import locate
from inductor_rocm.ops.gemm.packed.recipe import (
    E2M1,
    Apply,
    Code,
    Constant,
    Expr,
    Field,
    Position,
    Recipe,
    indices_in,
    parts,
    positions,
)
from inductor_rocm.ops.gemm.packed.units import Pick, Source, Unit
from inductor_rocm.tuning.dtypes import NAMES
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES

TEMPLATE = "gemm/packed/decoder.hip.jinja"

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {
    "floordiv": "floor_div",
    "mod": "floor_mod",
    "shl": "shifted_left",
    "index": "wrapped",
}
_MANTISSA_BITS = {torch.float16: 8, torch.bfloat16: 7}  # that a byte can fill
_MOST_TABLE_BYTES = 2048  # in LDS


class Decoder(NamedTuple):
    """Matrices with equal decoders differ only in their addresses and their numbers of columns."""

    template: str
    has_tables: bool  # in LDS, which it fills from one matrix's tensors

    def text(self, columns: int, pointers: Iterable[str]) -> str:
        """Define the class `Weights`, and its instance `weights`."""
        casts = ", ".join(f"(const uint8_t*){each}" for each in pointers)
        return string.Template(self.template).substitute(columns=columns, pointers=casts)


@functools.lru_cache(maxsize=256)
def decoder(recipe: Recipe, unit: Unit, dtype: torch.dtype, aligned: Sequence[bool]) -> Decoder:
    return _Writer(recipe, unit, dtype, aligned).decoder()


@functools.lru_cache(maxsize=256)
def has_pairs(recipe: Recipe, unit: Unit, dtype: torch.dtype) -> bool:
    """Whether the class has the method `pair`."""
    factors = _grouping(Arithmetic(recipe, dtype), unit).factors
    code, _ = paired_code(factors.number, dtype)
    if code is None or not all(field in unit.places for field in code.fields):
        return False
    places = unit.places[code.fields[0]]
    fill_words = not (places[::2] % 32).any() and (places[1::2] == places[::2] + 16).all()
    return code.width <= 8 or bool(fill_words)


def paired_code(number: Expr, dtype: torch.dtype) -> tuple[Code | None, bool]:
    """The code of a small integer, a 4-bit float or a `dtype`, and whether it is the second."""
    match number:
        case Apply("cast", (Apply("view", (Code((_,), 0) as code,), kind),)) if kind == dtype:
            return code if dtype in _MANTISSA_BITS else None, False
        case Apply("cast", (Code() as code,)) if code.width <= _MANTISSA_BITS.get(dtype, 0):
            return code, False
        case Apply("cast", (Apply("view", (Code() as code,), kind),)) if kind == E2M1:
            return code if dtype in _MANTISSA_BITS else None, True
    return None, False


class _Grouping(NamedTuple):
    factors: Factors
    size: int  # the unit's depths in a row that share all factors but the first
    indices: Sequence[Field] = ()  # they share them only where each of these is the same for all


def _grouping(arithmetic: Arithmetic, unit: Unit) -> _Grouping:
    """GPTQ names the group of each k in `g_idx`, but in most files neighbours have the same."""
    factors = arithmetic.factors
    every = [part for each in factors.shared for part in parts(each)]
    if (size := unit.group(p for each in factors.shared for p in positions(each))) >= CHUNK:
        return _Grouping(factors, size)
    checked = (parts(x) for each in factors.shared for x in indices_in(each))
    fields = (field for each in checked for x in each if isinstance(x, Code) for field in x.fields)
    indices = [field for field in dict.fromkeys(fields) if field in unit.places]
    others = [
        f.position for x in every if isinstance(x, Code) for f in x.fields if f not in indices
    ]
    if (size := unit.group([*others, *(x for x in every if isinstance(x, Position))])) >= CHUNK:
        return _Grouping(factors, size, indices)
    return _Grouping(Factors(arithmetic.weight), len(unit.depths))


class _Writer:
    """Its expressions are about the weight at depth `i` and column `j` of `unit`."""

    def __init__(
        self, recipe: Recipe, unit: Unit, dtype: torch.dtype, aligned: Sequence[bool]
    ) -> None:
        self._recipe, self._unit, self._dtype, self._aligned = recipe, unit, dtype, aligned
        self._arithmetic = Arithmetic(recipe, dtype)
        self._tables: dict[int, int] = {}  # the words of each tensor that is kept in LDS
        self._places = {field: f"place{number}" for number, field in enumerate(unit.places)}
        is_large = max(tensor.nbytes for tensor in recipe.tensors) >= 2**31
        self._offset_type = "uint64_t" if is_large else "uint32_t"

    def decoder(self) -> Decoder:
        unit = self._unit
        factors, group, indices = _grouping(self._arithmetic, unit)
        number, gain, bias = self._number(factors.number)
        shared = {
            name: x and self._expr(x) for name, x in factors._asdict().items() if name != "number"
        }
        sources = [*map(self._source, unit.sources)]
        template = templates.parsed(templates.text(TEMPLATE)).render(
            recipe=self._recipe,
            unit=unit,
            group=group,
            checks=[
                ", ".join(map(self._expr, each.args))
                for each in indices_in(self._arithmetic.weight)
            ],
            indices=[self._field(field) for field in indices],
            offset_type=self._offset_type,
            first_k=addresses.total(addresses.digits(unit.numbering, "number", "/")),
            sources=sources,
            places={name: unit.places[field].ravel() for field, name in self._places.items()},
            tables=self._tables,
            picks=[self._pick(pick) for pick in unit.picks],
            pair=self._pair(factors.number),
            number=number,
            gain=gain,
            bias=bias,
            shared=shared,
        )
        return Decoder(template, bool(self._tables))

    def _source(self, source: Source) -> dict[str, Any]:
        """The part of an address that is a multiple of the column gives a lane constant offsets."""
        position, alignment = source.position, self._alignment(source.tensor)
        is_linear = [(below, size) for below, size, _ in position.n] == [(1, None)]
        step = position.n[0].stride if is_linear else 0
        step = 0 if step % 8 or step < 0 else step // 8
        return {
            "tensor": source.tensor,
            "step": step,
            "address": self._address(replace(position, n=()) if step else position, "k", "n"),
            "runs": source.runs,
            "most_aligned": alignment,
            "column_alignment": math.gcd(step, alignment),
        }

    def _pick(self, pick: Pick) -> tuple[int, int, str]:
        at = addresses.total(
            addresses.digits(pick.position.k, "uint32_t(k)", "/"), pick.position.offset
        )
        return (
            pick.word,
            sum(1 << word for word in pick.choices),
            f"unit.words + {pick.first}, {at}",
        )

    def _pair(self, number: Expr) -> dict[str, Any] | None:
        """How to make two numbers at once in the matmul's own type, if there is a quick way."""
        code, is_e2m1 = paired_code(number, self._dtype)
        if code is None or not has_pairs(self._recipe, self._unit, self._dtype):
            return None
        if code.width == 16:
            text = f"unit.words[{self._places[code.fields[0]]}(i, j) / 32]"
            return {"partner": 1, "gain": 1, "bias": 0, "text": text, "is_stored": True}
        places = np.stack([self._unit.places[field] for field in code.fields])

        def share_a_word(partner: int) -> bool:
            low, high = np.moveaxis(
                places.reshape(len(places), -1, 2, partner, self._unit.width), 2, 0
            )
            apart = high - low
            return bool(((apart == apart[0]) & (apart % 8 == 0) & (low // 32 == high // 32)).all())

        partner = next(filter(share_a_word, (1, 2, 4)), None)
        low, high = self._byte(code), self._byte(code).replace("(i, j)", f"(i + {partner or 1}, j)")
        kind = cpp_type(self._dtype)
        if not is_e2m1:
            text = f"biased_pair<{kind}, {str(bool(partner)).lower()}>({low}, {high})"
            return {
                "partner": partner or 1,
                "gain": 1,
                "bias": f"pair_bias<{kind}>()",
                "text": text,
            }
        if not partner:
            first, second = (f"{kind}(number(unit, {i}, j) * GAIN).bits" for i in ("i", "i + 1"))
            return {
                "partner": 1,
                "gain": 1,
                "bias": 0,
                "text": f"{first} | uint32_t({second}) << 16",
            }
        gain = "SHRUNK_E2M1" if self._dtype == torch.half else 1
        return {
            "partner": partner,
            "gain": gain,
            "bias": 0,
            "text": f"e2m1_pair<{kind}>({low}, {high})",
        }

    def _number(self, expr: Expr) -> tuple[str, str, str]:
        """The quickest way to a float, and the gain and the bias that make that the number."""
        match expr:
            case Apply("cast", (Code() as code,)) if self._is_in_a_byte(code):
                if code.width < 8 and self._dtype != FLOAT:
                    return f"biased_float({self._byte(code)})", "1", "BYTE_BIAS"
                return f"exact_float({self._byte(code)})", "1", "0"
            case Apply("cast", (Apply("view", (Code() as code,), dtype),)) if dtype == E2M1:
                places = self._unit.places.get(code.fields[0])
                if (
                    len(code.fields) == 1
                    and not code.flipped
                    and places is not None
                    and not (places % 4).any()
                ):
                    return (
                        f"e2m1_in_word(unit.words, {self._places[code.fields[0]]}(i, j))",
                        "E2M1_GAIN",
                        "0",
                    )
                if self._is_in_a_byte(code):
                    return f"e2m1_in_byte({self._byte(code)})", "E2M1_GAIN", "0"
        return self._expr(expr), "1", "0"

    def _is_in_a_byte(self, code: Code) -> bool:
        return code.width <= 8 and all(field in self._places for field in code.fields)

    def _byte(self, code: Code, shift: int = 0) -> str:
        """Move the code to its byte of a word, and with it the codes in the other three bytes."""
        first, moved, at = f"{self._places[code.fields[0]]}(i, j)", [], shift
        for field in code.fields:
            moved.append(
                f"in_byte<{field.width}, {at}>(unit.words, {self._places[field]}(i, j), {first})"
            )
            at += field.width
        word = " | ".join(moved)
        if code.flipped:
            word = f"({word}) ^ {(code.flipped << shift) * 0x01010101:#x}u"
        return f"Byte({word}, {first})"

    def _expr(self, expr: Expr) -> str:
        match expr:
            case Constant(value, dtype):
                return _constant(value, dtype)
            case Position(offset, down, across):
                terms = [
                    *addresses.digits(down, "int64_t(row)", "/"),
                    *addresses.digits(across, "int64_t(column)", "/"),
                ]
                return f"int64_t({addresses.total(terms, offset)})"
            case Code():
                return self._code(expr)
            case Apply("cast", (Code() as code,)) if expr.dtype == FLOAT and self._is_in_a_byte(
                code
            ):
                return f"exact_float({self._byte(code)})"
            case Apply("cast", (Code() as code,)) if expr.dtype == FLOAT and code.width <= 8:
                return f"exact_float(Byte({self._code(code)}, 0))"
            case Apply("cast", (Apply("view", (bits,), dtype),)) if dtype.itemsize == 1:
                is_packed = isinstance(bits, Code) and self._is_in_a_byte(bits)
                byte = self._byte(bits) if is_packed else f"Byte({self._expr(bits)}, 0)"  # type: ignore[arg-type]
                if dtype == E2M1:
                    return f"(e2m1_in_byte({byte}) * E2M1_GAIN)"
                return f"from_fp8<Fp8::{NAMES[dtype].upper()}>({byte})"
        op, kind, args = expr.op, cpp_type(expr.dtype), [*map(self._expr, expr.args)]
        if op == "cast":
            return f"{kind}({args[0]})"
        if op == "view":
            return f"bit_cast<{kind}>(uint{8 * expr.dtype.itemsize}_t({args[0]}))"
        if op == "where":
            return "({} ? {} : {})".format(*args)
        if op in ("floordiv", "mod") and self._arithmetic.bounds(expr.args[0])[0] >= 0:
            return f"{kind}(as_unsigned({args[0]}) {'%' if op == 'mod' else '/'} {args[1]})"
        if op in ("add", "sub", "mul") and expr.dtype != FLOAT:
            return f"wrapping_{op}({args[0]}, {args[1]})"
        return (
            f"({args[0]} {_SIGNS[op]} {args[1]})"
            if op in _SIGNS
            else f"{_FUNCTIONS[op]}({', '.join(args)})"
        )

    def _code(self, code: Code) -> str:
        kind, moved, at = cpp_type(code.dtype), [], 0
        for field in code.fields:
            moved.append(f"as_unsigned({kind}({self._field(field)})){f' << {at}' * bool(at)}")
            at += field.width
        flipped = f" ^ {code.flipped % 2**64:#x}u" * bool(code.flipped)
        return f"{kind}(({' | '.join(moved)}){flipped})"

    def _field(self, field: Field) -> str:
        if field in self._places:
            return f"bits<{field.width}>(unit.words, {self._places[field]}(i, j))"
        address, stored = (
            self._address(field.position, "row", "column"),
            self._recipe.tensors[field.tensor],
        )
        memory, moves = f"tensor{field.tensor}", []
        for index, step in field.moves:
            is_own = not self._recipe.is_shared(index)
            if is_own and stored.nbytes <= _MOST_TABLE_BYTES and stored.dtype.itemsize > 1:
                memory, self._tables[field.tensor] = f"table{field.tensor}", stored.nbytes
            shift = step.bit_length() - 1
            fits = (
                isinstance(index, Code) and self._is_in_a_byte(index) and index.width + shift <= 8
            )
            if is_own and fits and step == 1 << shift:
                moves.append((f"{self._byte(index, shift)}.value()", 1))  # type: ignore[arg-type]
            else:
                moves.append((f"Offset({self._expr(index)})", step))
        # Columns that share the index share one load, from the first of them on.
        across = self._across(field)
        if across is not None:
            address = self._address(field.position, "row", "unit.n")
        remainders = self._recipe.remainders(field.position, 64)
        alignment = math.gcd(stored.dtype.itemsize, *(each // 8 for each in remainders))
        start = (
            f"{memory} + Offset({address.words} + {addresses.total(moves)} + ({address.bits}) / 8)"
        )
        if across is None:
            length = -(-field.width // 8)
            return (
                f"read_bits<{field.width}, {length}, {alignment}>({start}, ({address.bits}) % 8, 0)"
            )
        steps = [8 * step for _, step in field.moves] + [digit.stride for digit in field.position.k]
        firsts = locate(field.position.n, np.arange(0, self._recipe.n, self._unit.width)).tolist()
        alignment = (
            math.gcd(8 * self._alignment(field.tensor), field.position.offset, *steps, *firsts) // 8
        )
        length, at = -(-(across * (self._unit.width - 1) + field.width) // 8), f"j * {across}"
        return f"read_bits<{field.width}, {length}, {alignment}>({start}, 0, {at})"

    def _across(self, field: Field) -> int | None:
        """The bits from one of the unit's columns to the next, if one aligned load has them all."""
        width, position = self._unit.width, field.position
        if width == 1 or any(each.n for index, _ in field.moves for each in positions(index)):
            return None
        places = locate(position.n, np.arange(self._recipe.n)).reshape(-1, width)
        step = int(places[0, 1])
        is_whole = not any(
            self._recipe.remainders(replace(position, n=()), 8) | {*places[:, 0] % 8}
        )
        return (
            step
            if is_whole and 0 < step <= field.width and (np.diff(places) == step).all()
            else None
        )

    def _alignment(self, tensor: int) -> int:
        return (
            ALIGNMENT_BYTES
            if self._aligned[tensor]
            else self._recipe.tensors[tensor].dtype.itemsize
        )

    @staticmethod
    def _address(position: Position, row: str, column: str) -> addresses.Address:
        down = addresses.digits(position.k, f"Offset({row})", "/")
        across = addresses.digits(position.n, f"Offset({column})", "/")
        return addresses.in_words(across + down, position.offset, 8)


def _constant(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return (
            f"{cpp_type(dtype)}({int(value) % 2**64:#x}ull)"
            if value < 0
            else f"{cpp_type(dtype)}({int(value)})"
        )
    if math.isfinite(value):
        return f"{float(value)!r}f"
    return "not_a_number()" if math.isnan(value) else f"{'-' * (value < 0)}infinity()"
