"""Write the C++ class through which a HIP kernel reads one packed matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.heuristics.gemm.hip import CHUNK
from inductor_rocm.ops.gemm.packed import addresses
from inductor_rocm.ops.gemm.packed.arithmetic import FLOAT, Arithmetic, Factors
from inductor_rocm.ops.gemm.packed.recipe import (
    E2M1,
    Apply,
    Code,
    Constant,
    Expr,
    Field,
    Position,
    Recipe,
    positions,
)
from inductor_rocm.ops.gemm.packed.units import Unit
from inductor_rocm.tuning.dtypes import NAMES

TEMPLATE = "gemm/packed/decoder.hip.jinja"

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {"floordiv": "floor_div", "mod": "floor_mod", "shl": "shifted_left", "index": "checked"}
_MOST_TABLE_BYTES = 2048  # in LDS


@functools.lru_cache(maxsize=256)
def decoder(
    recipe: Recipe, unit: Unit, dtype: torch.dtype, names: Sequence[str], aligned: Sequence[bool]
) -> str:
    """Define the class `Weights`, and its instance `weights`. `names` are those of the pointers."""
    return _Writer(recipe, unit, dtype).text(names, aligned)


class _Writer:
    """Its expressions are about the weight at depth `i` and column `j` of `unit`."""

    def __init__(self, recipe: Recipe, unit: Unit, dtype: torch.dtype) -> None:
        self._recipe, self._unit, self._dtype = recipe, unit, dtype
        self._arithmetic = Arithmetic(recipe, dtype)
        self._tables: dict[int, int] = {}  # the words of each tensor that is kept in LDS
        self._places = {field: f"place{number}" for number, field in enumerate(unit.places)}
        is_large = max(tensor.nbytes for tensor in recipe.tensors) >= 2**31
        self._offset_type = "uint64_t" if is_large else "uint32_t"

    def text(self, names: Sequence[str], aligned: Sequence[bool]) -> str:
        unit, factors = self._unit, self._arithmetic.factors
        group = unit.group(p for each in factors.shared for p in positions(each))
        if group < CHUNK:
            factors, group = Factors(self._arithmetic.weight), len(unit.depths)
        number, gain, bias = self._number(factors.number)
        shared = {name: x and self._expr(x) for name, x in factors._asdict().items() if name != "number"}
        sources = [
            {
                "tensor": source.tensor,
                "address": self._address(source.position, "k", "n"),
                "across": "0",
                "runs": source.runs,
                "most_aligned": 16 if aligned[source.tensor] else self._recipe.tensors[source.tensor].dtype.itemsize,
            }
            for source in unit.sources
        ]
        return templates.parsed(templates.text(TEMPLATE)).render(
            recipe=self._recipe,
            unit=unit,
            group=group,
            names=names,
            offset_type=self._offset_type,
            first_k=addresses.total(addresses.digits(unit.numbering, "number", "/")),
            sources=sources,
            places={name: unit.places[field].ravel() for field, name in self._places.items()},
            tables=self._tables,
            number=number,
            gain=gain,
            bias=bias,
            shared=shared,
        )

    def _number(self, expr: Expr) -> tuple[str, str, str]:
        """The quickest way to a float, and the gain and the bias that make that the number."""
        match expr:
            case Apply("cast", (Code() as code,)) if self._is_in_a_byte(code):
                if code.width < 8 and self._dtype != FLOAT:
                    return f"biased_float({self._byte(code)})", "1", "BYTE_BIAS"
                return f"exact_float({self._byte(code)})", "1", "0"
            case Apply("cast", (Apply("view", (Code() as code,), dtype),)) if dtype == E2M1:
                places = self._unit.places.get(code.fields[0])
                if len(code.fields) == 1 and not code.flipped and places is not None and not (places % 4).any():
                    return f"e2m1_in_word(unit.words, {self._places[code.fields[0]]}(i, j))", "E2M1_GAIN", "0"
                if self._is_in_a_byte(code):
                    return f"shrunk_e2m1({self._byte(code)})", "E2M1_GAIN", "0"
        return self._expr(expr), "1", "0"

    def _is_in_a_byte(self, code: Code) -> bool:
        return code.width <= 8 and all(field in self._places for field in code.fields)

    def _byte(self, code: Code, shift: int = 0) -> str:
        """Move the code to its byte of a word, and with it the codes in the other three bytes."""
        first, parts, at = f"{self._places[code.fields[0]]}(i, j)", [], shift
        for field in code.fields:
            parts.append(f"in_byte<{field.width}, {at}>(unit.words, {self._places[field]}(i, j), {first})")
            at += field.width
        word = " | ".join(parts)
        if code.flipped:
            word = f"({word}) ^ {(code.flipped << shift) * 0x01010101:#x}u"
        return f"Byte({word}, {first})"

    def _expr(self, expr: Expr) -> str:
        match expr:
            case Constant(value, dtype):
                return _constant(value, dtype)
            case Position(offset, down, across):
                terms = [*addresses.digits(down, "int64_t(row)", "/"), *addresses.digits(across, "int64_t(column)", "/")]
                return f"int64_t({addresses.total(terms, offset)})"
            case Code():
                return self._code(expr)
            case Apply("cast", (Apply("view", (bits,), dtype),)) if dtype.itemsize == 1:
                is_packed = isinstance(bits, Code) and self._is_in_a_byte(bits)
                byte = self._byte(bits) if is_packed else f"Byte({self._expr(bits)}, 0)"  # type: ignore[arg-type]
                if dtype == E2M1:
                    return f"(shrunk_e2m1({byte}) * E2M1_GAIN)"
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
        return f"({args[0]} {_SIGNS[op]} {args[1]})" if op in _SIGNS else f"{_FUNCTIONS[op]}({', '.join(args)})"

    def _code(self, code: Code) -> str:
        kind, parts, at = cpp_type(code.dtype), [], 0
        for field in code.fields:
            parts.append(f"as_unsigned({kind}({self._field(field)})){f' << {at}' * bool(at)}")
            at += field.width
        flipped = f" ^ {code.flipped % 2**64:#x}u" * bool(code.flipped)
        return f"{kind}(({' | '.join(parts)}){flipped})"

    def _field(self, field: Field) -> str:
        if field in self._places:
            return f"bits<{field.width}>(unit.words, {self._places[field]}(i, j))"
        address, stored = self._address(field.position, "row", "column"), self._recipe.tensors[field.tensor]
        memory, moves = f"tensor{field.tensor}", []
        for index, step in field.moves:
            is_own = not self._recipe.is_shared(index)
            if is_own and stored.nbytes <= _MOST_TABLE_BYTES and stored.dtype.itemsize > 1:
                memory, self._tables[field.tensor] = f"table{field.tensor}", stored.nbytes
            shift = step.bit_length() - 1
            fits = isinstance(index, Code) and self._is_in_a_byte(index) and index.width + shift <= 8
            if is_own and fits and step == 1 << shift:
                moves.append((f"{self._byte(index, shift)}.value()", 1))  # type: ignore[arg-type]
            else:
                moves.append((f"Offset({self._expr(index)})", step))
        alignment = math.gcd(stored.dtype.itemsize, *(r // 8 for r in self._recipe.remainders(field.position, 64)))
        start = f"{memory} + Offset({address.words} + {addresses.total(moves)})"
        return f"read_bits<{field.width}, {alignment}>({start}, {address.bits})"

    @staticmethod
    def _address(position: Position, row: str, column: str) -> addresses.Address:
        down = addresses.digits(position.k, f"Offset({row})", "/")
        across = addresses.digits(position.n, f"Offset({column})", "/")
        return addresses.in_words(across + down, position.offset, 8)


def _constant(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"{cpp_type(dtype)}({int(value) % 2**64:#x}ull)" if value < 0 else f"{cpp_type(dtype)}({int(value)})"
    if math.isfinite(value):
        return f"{float(value)!r}f"
    return "not_a_number()" if math.isnan(value) else f"{'-' * (value < 0)}infinity()"
