"""Write the Triton statements that read one tile of a packed matrix.

The tile is given an axis for each digit of k and of n. A field is loaded along only the axes on
which its word changes, and broadcasting does the rest. So each word is loaded once, in wide loads,
and the arithmetic of a scale is done once for its block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from inductor_rocm.compat.inductor_fixes.asserts import trap_unless
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.packed import addresses
from inductor_rocm.ops.gemm.packed.arithmetic import FLOAT, Arithmetic, Factors
from inductor_rocm.ops.gemm.packed.layouts import Digit, Layout, locate
from inductor_rocm.ops.gemm.packed.recipe import (
    E2M1,
    Apply,
    Code,
    Constant,
    Expr,
    Field,
    Position,
    Recipe,
    parts,
    positions,
)
from inductor_rocm.tuning.dtypes import NAMES, STORAGE

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"shl": "<<", "shr": ">>", "floordiv": "//", "mod": "%"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LONGEST_SUM = 32  # of neighbours along K, which one lane can be expected to hold
_ORIGINS = {"k": "first_k", "n": "first_col"}


class Axis(NamedTuple):
    side: str  # "k" or "n"
    step: int
    size: int


class _Named(NamedTuple):
    text: str
    axes: frozenset[Axis] = frozenset()  # along which it varies


class TileDecoder:
    """Its statements read the tile at `first_k` and `first_col`. Its variables end in `suffix`."""

    def __init__(
        self,
        recipe: Recipe,
        dtype: torch.dtype,
        chip: Chip,
        tile: tuple[int, int],
        pointers: Sequence[str],
        aligned: Sequence[bool],
        suffix: str = "",
    ) -> None:
        self._recipe, self._dtype, self._chip = recipe, dtype, chip
        self._pointers, self._aligned, self._suffix = pointers, aligned, suffix
        self._arithmetic = Arithmetic(recipe, dtype)
        self._tile = dict(zip("kn", tile, strict=True))
        self._lengths = {"k": recipe.k, "n": recipe.n}
        is_large = max(tensor.nbytes for tensor in recipe.tensors) >= 2**31
        self._offset_type = "tl.int64" if is_large else "tl.int32"
        codes = (each for each in parts(self._arithmetic.weight) if isinstance(each, Code))
        self._word_bits = {field: self._widest_word(field) for c in codes for field in c.fields}
        sides = "nk" if recipe.runs_along_k else "kn"
        self._axes = [axis for side in sides for axis in self._cut(side)]
        self._lines: list[str] = []
        self._names: dict[str, _Named] = {}

    def weights(self) -> list[str]:
        """Statements that leave the tile in `b`, as BLOCK_K x BLOCK_N numbers of the matmul's."""
        weights = self._zero_past_k(self._expr(self._arithmetic.weight), self._axes)
        whole = self._matrix(f"tl.broadcast_to({weights.text}, {self._shape()})")
        # The cast comes last, as Triton fails where it moves such a reshape into NVIDIA's LDS.
        return [*self._lines, f"b{self._suffix} = {whole}.to({_type(self._dtype)})"]

    def one_row(self) -> tuple[str, list[str], str]:
        """For a single row `a`: the shape of `sums`, statements that add to it, and its total."""
        factors = self._arithmetic.factors
        shared = [position for each in factors.shared for position in positions(each)]
        summed = [
            axis
            for axis in self._axes
            if axis.side == "k" and axis.step < _LONGEST_SUM
            if not any(axis in self._terms(position)[1] for position in shared)
        ]
        if not summed or factors.offset:  # sums that cancel would turn an infinity into NaN
            factors = Factors(self._arithmetic.weight)

        depths = self._shape([axis for axis in self._axes if axis.side == "n"])
        x = self._name(f"tl.reshape(a{self._suffix}, {depths}).to(tl.float32)").text
        own = Apply("sub", factors[:2], FLOAT) if factors.zero else factors.number  # type: ignore[arg-type]
        number = self._zero_past_k(self._expr(own), self._axes)
        term = self._name(self._summed(f"{x} * {number.text}", summed)).text
        term = f"{term} * {self._expr(factors.scale).text}" if factors.scale else term
        kept = [axis for axis in self._axes if axis not in summed]
        added = self._zero_past_k(self._name(term), kept).text
        sums = f"sums{self._suffix}"
        # Triton 3.6 sums wrongly along an axis that a reshape has joined, so the sums come first.
        columns = self._summed(sums, [axis for axis in kept if axis.side == "k"])
        result = f"tl.reshape({columns}, (1, {self._tile['n']}))"
        return self._shape(summed), [*self._lines, f"{sums} += {added}"], result

    def _summed(self, text: str, axes: Sequence[Axis]) -> str:
        for axis in axes:
            text = f"tl.sum({text}, {self._axes.index(axis)}, keep_dims=True)"
        return text

    # The tile's axes

    def _is_regular(self, side: str, digit: Digit) -> bool:
        """Whether a digit is its value at the tile's start, plus some bits of the offset in it."""
        length = self._tile[side]
        ends = [digit.below, *([digit.below * digit.size] if digit.size else [])]
        return all(end % length == 0 or length % end == 0 for end in ends)

    def _regular(self, side: str, position: Position) -> Layout:
        return tuple(d for d in getattr(position, side) if self._is_regular(side, d))

    def _steps(self, side: str) -> list[int]:
        return [2**power for power in range(self._tile[side].bit_length() - 1)]

    def _widest_word(self, field: Field) -> int | None:
        """The bits of the widest load in which the field has a constant place in every tile."""
        stored, position = self._recipe.tensors[field.tensor], field.position
        if any(self._regular(side, position) != getattr(position, side) for side in "kn"):
            return None
        layouts = {side: getattr(position, side) for side in "kn"}
        moves = [8 * step for _, step in field.moves]
        for side, layout in layouts.items():
            moves += [*locate(layout, np.arange(0, self._lengths[side], self._tile[side]))]
        inner = [locate(layouts[side], step) for side in "kn" for step in self._steps(side)]
        widest = 32 if field in self._recipe.own_fields else 8
        for bits in (64, 32, 16, 8):
            fits = stored.nbytes % (bits // 8) == 0 and field.width <= bits <= max(
                widest, field.width
            )
            is_aligned = self._aligned[field.tensor] or bits <= 8 * stored.dtype.itemsize
            inside, start = [step for step in inner if step % bits], position.offset % bits
            low, high = (start + sum(pick(step, 0) for step in inside) for pick in (min, max))
            stays = low >= 0 and high + field.width <= bits and not any(m % bits for m in moves)
            if fits and is_aligned and stays:
                return bits
        return None

    def _cut(self, side: str) -> list[Axis]:
        """Steps share an axis while every position goes on in a line, in the same word or not."""
        places = [(field.position, bits) for field, bits in self._word_bits.items()]
        places += [(position, None) for position in positions(self._arithmetic.weight)]

        def direction(step: int) -> object:
            moves = [(locate(self._regular(side, p), step), bits) for p, bits in places]
            is_near = side == "k" and step < _LONGEST_SUM
            return is_near, [(move / step, bool(bits and move % bits)) for move, bits in moves]

        runs = [list(steps) for _, steps in itertools.groupby(self._steps(side), direction)]
        return [Axis(side, steps[0], 2 ** len(steps)) for steps in reversed(runs)]

    def _shape(self, collapsed: Sequence[Axis] = ()) -> str:
        return str(tuple(1 if axis in collapsed else axis.size for axis in self._axes))

    def _matrix(self, text: str) -> str:
        depth = self._tile["k"]
        if self._recipe.runs_along_k:
            return f"tl.trans(tl.reshape({text}, ({self._tile['n']}, {depth})))"
        return f"tl.reshape({text}, ({depth}, {self._tile['n']}))"

    def _range(self, axis: Axis) -> str:
        index = ", ".join(":" if each == axis else "None" for each in self._axes)
        return self._name(f"tl.arange(0, {axis.size}).to({self._offset_type})[{index}]").text

    def _index(self, side: str, axes: Sequence[Axis]) -> str:
        terms = [(self._range(axis), axis.step) for axis in axes if axis.side == side]
        return self._name(addresses.total([(self._origin(side), 1), *terms])).text

    def _origin(self, side: str) -> str:
        return f"tl.cast({_ORIGINS[side]}, {self._offset_type})"

    def _terms(self, position: Position) -> tuple[addresses.Terms, dict[Axis, int]]:
        """Its terms that are not multiples of an axis, and the factor of each axis it varies on."""
        terms, factors = [], dict[Axis, int]()
        for side in "nk":
            regular, axes = self._regular(side, position), [a for a in self._axes if a.side == side]
            outer = tuple(d for d in regular if not d.size or d.below * d.size > self._tile[side])
            terms += addresses.digits(outer, self._origin(side), "//")
            factors |= {axis: move for axis in axes if (move := locate(regular, axis.step))}
            if others := tuple(d for d in getattr(position, side) if d not in regular):
                terms += addresses.digits(others, self._index(side, axes), "//")
                factors = dict.fromkeys(axes, 0) | factors
        return terms, factors

    def _inside(self, axes: Sequence[Axis], sides: str = "kn") -> str:
        """A mask of the places along these axes at which the matrix has a weight."""
        ragged = [side for side in sides if self._lengths[side] % self._tile[side]]
        varying = [side for side in ragged if any(axis.side == side for axis in axes)]
        return " & ".join(
            f"({self._index(side, axes)} < {self._lengths[side]})" for side in varying
        )

    def _zero_past_k(self, value: _Named, axes: Sequence[Axis]) -> _Named:
        mask = self._inside(axes, "k")
        return self._name(f"tl.where({mask}, {value.text}, 0.0)") if mask else value

    # Expressions

    def _name(self, text: str, *sources: _Named) -> _Named:
        if text not in self._names:
            name = f"t{len(self._names)}_{self._suffix}".rstrip("_")
            self._names[text] = _Named(name, frozenset().union(*(each.axes for each in sources)))
            self._lines.append(f"{name} = {text}")
        return self._names[text]

    def _expr(self, expr: Expr) -> _Named:
        match expr:
            case Constant(value, dtype):
                number = repr(value) if math.isfinite(value) else f"float('{value}')"
                return self._name(f"tl.full((), {number}, {_type(dtype)})")
            case Position():
                terms, factors = self._terms(expr)
                terms += [(self._range(axis), factor) for axis, factor in factors.items()]
                wide = [(f"tl.cast({text}, tl.int64)", factor) for text, factor in terms]
                text = f"tl.cast({addresses.total(wide, expr.offset)}, tl.int64)"
                return self._name(text, _Named("", frozenset(factors)))
            case Code(fields, flipped):
                read, kind = [*map(self._field, fields)], _type(expr.dtype)
                shifts = itertools.accumulate((field.width for field in fields), initial=0)
                texts = [
                    f"{x.text}.to({kind}){f' << {at}' * bool(at)}"
                    for x, at in zip(read, shifts, strict=False)
                ]
                code = self._name(" | ".join(texts), *read)
                mask = (flipped + 2**31) % 2**32 - 2**31 if expr.dtype == torch.int32 else flipped
                return self._name(f"{code.text} ^ {mask}", code) if flipped else code
            case Apply("cast", (Apply("view", (bits,), dtype),)) if dtype == E2M1:
                return self._e2m1(self._expr(bits))
        args = [*map(self._expr, expr.args)]
        return self._name(self._applied(expr, args), *args)

    def _applied(self, expr: Apply, operands: Sequence[_Named]) -> str:
        op, args = expr.op, [each.text for each in operands]
        if op == "cast":
            return f"{args[0]}.to({_type(expr.dtype)})"
        if op == "view":
            bits = f"{args[0]}.to(tl.int{8 * expr.dtype.itemsize})"
            return f"{bits}.to({_type(expr.dtype)}, bitcast=True)"
        if op == "where":
            return f"tl.where({', '.join(args)})"
        x, y = args
        if op == "index":
            index = self._name(f"tl.where({x} < 0, {x} + {y}, {x})").text
            is_valid = self._name(f"({index} >= 0) & ({index} < {y})").text
            inside = self._inside([*operands[0].axes])
            holds = f"{is_valid} | ~({inside})" if inside else is_valid
            self._lines.append(
                f'tl.device_assert({holds}, "an index of a packed weight is out of bounds")'
            )
            self._lines += trap_unless(holds) if self._chip.backend == "hip" else []
            return f"tl.where({is_valid}, {index}, 0)"
        if op in ("floordiv", "mod") and self._arithmetic.bounds(expr.args[0])[0] < 0:
            is_below = f"({x} % {y} < 0).to({_type(expr.dtype)})"  # Triton rounds towards zero
            return (
                f"{x} // {y} - {is_below}" if op == "floordiv" else f"{x} % {y} + {is_below} * {y}"
            )
        return f"{x} {_SIGNS[op]} {y}"

    def _e2m1(self, code: _Named) -> _Named:
        if self._chip.converts_fp4:
            instruction = '"v_cvt_scalef32_pk_f32_fp4 $0, $1, 1.0", "=v,v"'
            pair = f"tl.inline_asm_elementwise({instruction}, [{code.text}], tl.int64, True, 1)"
            return self._name(f"{pair}.to(tl.int32).to(tl.float32, bitcast=True)", code)
        # With its bits at the bottom of fp16's exponent, it is 2^14 times too small.
        bits = f"(({code.text} << 9 | {code.text} << 12) & 0x8E00).to(tl.int16)"
        return self._name(f"{bits}.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0", code)

    def _field(self, field: Field) -> _Named:
        terms, factors = self._terms(field.position)
        bits, offset = self._word_bits[field], field.position.offset
        moves = [(self._expr(index), step) for index, step in field.moves]
        terms += [(f"{index.text}.to({self._offset_type})", 8 * step) for index, step in moves]
        inside = {axis: move for axis, move in factors.items() if bits and move % bits}
        terms += [(self._range(a), move) for a, move in factors.items() if a not in inside]
        axes = [*{*factors} - {*inside}, *(axis for index, _ in moves for axis in index.axes)]
        mask = self._inside([axis for axis in self._axes if axis in axes])

        def load(width: int, index: str) -> str:
            pointer = f"{self._pointers[field.tensor]}.to(tl.pointer_type(tl.uint{width}))"
            return self._name(f"tl.load({pointer} + ({index}){f', {mask}, 0' * bool(mask)})").text

        if bits:
            whole = addresses.total(((text, step // bits) for text, step in terms), offset // bits)
            # A digit whose stride is less than a word adds up to whole words at a tile's start.
            if any(step % bits for _, step in terms):
                address = addresses.in_words(terms, offset, bits)
                whole = f"{address.words} + ({address.bits}) // {bits}"
            shift = addresses.total(((self._range(a), m) for a, m in inside.items()), offset % bits)
            word = load(bits, whole)
        else:
            address = addresses.in_words(terms, offset, 8)
            byte, shift = f"{address.words} + ({address.bits}) // 8", f"({address.bits}) % 8"
            count, kind = -(-field.width // 8), "tl.uint64" if field.width > 32 else "tl.uint32"
            word = " | ".join(
                f"{load(8, f'{byte} + {i}')}.to({kind}) << {8 * i}" for i in range(count)
            )
        if field.width <= 32 and field.width != bits:
            word = f"({word}).to(tl.int32)" + f" >> {shift}" * (shift != "0")
            word = f"({word}) & {2**field.width - 1}" if field.width < 32 else word
        return self._name(word, _Named("", frozenset([*axes, *inside])))


def _type(dtype: torch.dtype) -> str:
    if dtype.is_floating_point and dtype.itemsize == 1:
        return f"tl.float{STORAGE[NAMES[dtype]].triton.removeprefix('fp')}"
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"
