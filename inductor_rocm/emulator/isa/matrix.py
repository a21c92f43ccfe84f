"""Matrix instructions, D = A @ B + C: WMMA on RDNA and MFMA on CDNA.

All share one scheme for spreading matrices over a wave. In A and B, consecutive lanes hold
consecutive rows of A or columns of B, then further blocks if the instruction multiplies several
small matrices, then further slices of K. Which k a register holds does not matter, since A and B
agree. In C and D, consecutive lanes hold consecutive columns, and each lane has runs of `height`
rows, the runs being dealt out to the groups of lanes in turn.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..errors import UnsupportedInstruction, WrongLaneLayout
from ..memory import Array, first_lane
from ..waves import Waves
from .formats import F32, FORMATS, Format, float8
from .instruction import Decoder, Instruction, Kind, Operand, Step
from .operands import Reader, Writer, interleave, reader, words_reader

_XF32 = replace(F32, widen=lambda raw: (raw & 0xFFFFE000).view(np.float32))  # 10 bits of mantissa

# For each value of `blgp`, the lane from which each lane takes its part of B.
_B_LANES: dict[int, Callable[[Array], Array]] = {
    1: lambda lane: lane % 32,
    2: lambda lane: lane % 32 + 32,
    3: lambda lane: (lane + 16) % 64,
    **{4 + row: functools.partial(lambda row, lane: lane % 16 + 16 * row, row) for row in range(4)},
}


@dataclass(frozen=True)
class Layout:
    """Where the elements of square result matrices lie."""

    size: int  # rows, and columns
    blocks: int  # independent products
    height: int
    lanes: int

    def factor(self, values: Array) -> Array:
        """From (waves, lanes, values in a lane) to (waves, blocks, row or column, k)."""
        waves, _, count = values.shape
        sliced = values.reshape(waves, -1, self.blocks, self.size, count)
        return sliced.transpose(0, 2, 3, 1, 4).reshape(waves, self.blocks, self.size, -1)

    def scatter(self, product: Array) -> Array:
        """From (waves, blocks, rows, columns) to (values in a lane, waves, lanes)."""
        waves, size, height = len(product), self.size, self.height
        side_by_side = max(1, self.lanes * height // size**2)  # blocks that share a register
        groups = self.lanes // side_by_side // size
        runs = size // (groups * height)
        split = product.reshape(waves, -1, side_by_side, runs, groups, height, size)
        return split.transpose(1, 3, 5, 0, 2, 4, 6).reshape(-1, waves, self.lanes)


def _factor_reader(operand: Operand, element: Format, words: Reader | None = None) -> Reader:
    """Reads A or B as (waves, lanes, values in a lane), as floats in which products are exact."""
    read = words or words_reader(operand)
    dtype = np.float64 if element.bits == 64 else np.float32
    return lambda waves: element.decode(interleave(read(waves)).view(element.storage)).astype(
        dtype, copy=False
    )


def _repeated_words(name: str, operand: Operand) -> Reader:
    """Reads the first 16 lanes of a gfx11 operand, having checked that the others repeat them."""
    read = words_reader(operand)

    def read_checked(waves: Waves) -> Array:
        rows = read(waves).reshape(operand.count, waves.count, -1, 16)
        differs = rows[:, :, 1:] != rows[:, :, :1]
        if differs.any():
            lanes = differs.any(axis=0).reshape(waves.count, -1)
            if waves.active is not None:
                lanes &= waves.active
            if lanes.any():
                wave, lane = first_lane(lanes)
                raise WrongLaneLayout(
                    f"lane {lane + 16} of matrix {name} differs from lane {lane % 16}: this "
                    "architecture needs A and B repeated in both halves of the wave",
                    (wave, lane + 16),
                )
        return rows[:, :, 0]

    return read_checked


def _accumulator(operand: Operand, format_: Format, half: int | None) -> tuple[Reader, Writer]:
    """Accesses C or D as (values in a lane, waves, lanes).

    16-bit values take one `half` of each register, or without it are packed in pairs.
    """
    per_word = 32 // format_.bits if half is None else 1

    def fields(waves: Waves) -> Array:
        """A view of the registers as (register, field, waves, lanes)."""
        words = words_reader(operand)(waves)
        if format_.bits == 64:
            return words.reshape(-1, 2, *waves.shape)
        parts = words[..., None].view(format_.storage).transpose(0, 3, 1, 2)
        return parts if half is None else parts[:, half : half + 1]

    def read(waves: Waves) -> Array:
        if format_.bits == 64:
            return interleave(fields(waves).swapaxes(0, 1)).view(np.float64)[..., 0]
        return format_.decode(fields(waves).reshape(operand.count * per_word, *waves.shape))

    def write(waves: Waves, values: Array) -> None:
        raw, destination = format_.encode(values), fields(waves)
        if format_.bits == 64:
            raw = np.ascontiguousarray(raw)[..., None].view(np.uint32).transpose(0, 3, 1, 2)
        # Matrix instructions ignore EXEC.
        where = True if waves.active is None else waves.active
        np.copyto(destination, raw.reshape(destination.shape), where=where)

    return (reader(operand, format_) if operand.kind is Kind.CONSTANT else read), write


def _multiply(
    instruction: Instruction, layout: Layout, a: Reader, b: Reader, result: Format, half: int | None
) -> Step:
    d, _, _, c = instruction.operands
    read_c, write_d = _accumulator(c, result, half)[0], _accumulator(d, result, half)[1]
    saturate = not result.is_float and instruction.take_flag("clamp")

    def step(waves: Waves) -> None:
        product = layout.scatter(layout.factor(a(waves)) @ layout.factor(b(waves)).swapaxes(2, 3))
        if not result.is_float:
            product = product.astype(np.int64)
        total = product + read_c(waves)
        write_d(waves, np.clip(total, -(2**31), 2**31 - 1) if saturate else total)

    return step


def _elements(instruction: Instruction, names: str) -> list[Format]:
    """The formats of A and B, from the end of an opcode."""
    if names == "iu8":
        return [
            FORMATS["i8" if signed else "u8"] for signed in instruction.take_list("neg_lo", 2)[:2]
        ]
    fnuz = instruction.context.target.fnuz_fp8
    if names == "f8f6f4":
        codes = [instruction.take_int(modifier) for modifier in ("cbsz", "blgp")]
        if max(codes) > 1:
            raise UnsupportedInstruction("6-bit and 4-bit floats are not emulated")
        return [float8(("fp8", "bf8")[code], fnuz) for code in codes]
    if re.fullmatch("(fp8|bf8)_(fp8|bf8)", names):
        return [float8(name, fnuz) for name in names.split("_")]
    return [_XF32 if names == "xf32" else FORMATS[names.removesuffix("_1k")]] * 2


def _wmma(result_name: str, factor_names: str, instruction: Instruction) -> Step:
    _, a, b, _ = instruction.expect(4)
    lanes, result = instruction.context.wave_size, FORMATS[result_name]
    a_format, b_format = _elements(instruction, factor_names)
    if instruction.context.target.wmma_repeats_operands:
        layout = Layout(16, 1, height=1, lanes=lanes)
        read_a = _factor_reader(a, a_format, _repeated_words("A", a))
        read_b = _factor_reader(b, b_format, _repeated_words("B", b))
        half = instruction.take_list("op_sel", 3)[2] if result.bits == 16 else None
        return _multiply(instruction, layout, read_a, read_b, result, half)
    if lanes != 32:
        raise UnsupportedInstruction("this architecture's WMMA is only emulated in wave32")
    read_a, read_b = _factor_reader(a, a_format), _factor_reader(b, b_format)
    return _multiply(instruction, Layout(16, 1, 8, lanes), read_a, read_b, result, None)


def _mfma(
    result_name: str, size: int, blocks: int, factor_names: str, instruction: Instruction
) -> Step:
    _, a, b, _ = instruction.expect(4)
    result = FORMATS[result_name]
    a_format, b_format = _elements(instruction, factor_names)
    read_a, read_b = _factor_reader(a, a_format), _factor_reader(b, b_format)
    if result.bits == 64:  # here `cbsz` and `blgp` would mean something else
        return _multiply(instruction, Layout(size, blocks, 1, 64), read_a, read_b, result, None)
    lane = np.arange(64)
    # Each group of 2**cbsz blocks shares the A of its block number `abid`.
    sharing, chosen = size << instruction.take_int("cbsz"), instruction.take_int("abid")
    if sharing > size:
        read_a = _from_lanes(read_a, lane // sharing * sharing + chosen * size + lane % size)
    if pattern := instruction.take_int("blgp"):
        read_b = _from_lanes(read_b, _B_LANES[pattern](lane))
    return _multiply(instruction, Layout(size, blocks, 4, 64), read_a, read_b, result, None)


def _from_lanes(read: Reader, lanes: Array) -> Reader:
    return lambda waves: read(waves)[:, lanes]


_FLOAT8_PAIRS = ("fp8_fp8", "fp8_bf8", "bf8_fp8", "bf8_bf8")
# The result's format, and those of A and B. All are 16x16x16.
_WMMA = [
    *(("f32", factors) for factors in ("f16", "bf16", *_FLOAT8_PAIRS)),
    *(("f16", "f16"), ("bf16", "bf16"), ("i32", "iu8")),
]
# For each format of A and B: the result's, and the shapes as (M and N, K, blocks).
_SHAPES_16_BIT = [(32, 8, 1), (16, 16, 1), (32, 4, 2), (16, 4, 4), (4, 4, 16)]
_SHAPES_8_BIT = [(32, 16, 1), (16, 32, 1)]
_MFMA = {
    "f64": ("f64", [(16, 4, 1)]),
    "f32": ("f32", [(32, 2, 1), (16, 4, 1), (32, 1, 2), (16, 1, 4), (4, 1, 16)]),
    "xf32": ("f32", [(32, 4, 1), (16, 8, 1)]),
    "f16": ("f32", _SHAPES_16_BIT + _SHAPES_8_BIT),
    "bf16": ("f32", _SHAPES_16_BIT + _SHAPES_8_BIT),
    "bf16_1k": ("f32", _SHAPES_16_BIT),
    "i8": ("i32", [*_SHAPES_16_BIT, *_SHAPES_8_BIT, (32, 32, 1), (16, 64, 1)]),
    "f8f6f4": ("f32", [(32, 64, 1), (16, 128, 1)]),
    **dict.fromkeys(_FLOAT8_PAIRS, ("f32", _SHAPES_8_BIT)),
}
# CDNA1's bf16 instructions, which CDNA2 kept, have half the K of its fp16 ones.
_CDNA1_BF16 = [(size, k // 2, blocks) for size, k, blocks in _SHAPES_16_BIT]


def _decoders() -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {
        f"v_wmma_{result}_16x16x16_{factors}": functools.partial(_wmma, result, factors)
        for result, factors in _WMMA
    }
    for factors, (result, shapes) in _MFMA.items():
        for size, k, blocks in shapes:
            stem = f"v_mfma_{result}_{size}x{size}x{k}"
            decoder = functools.partial(_mfma, result, size, blocks, factors)
            decoders[f"{stem}_{blocks}b_{factors}" if blocks > 1 else f"{stem}_{factors}"] = decoder
            decoders[stem + factors] = decoder  # as spelled before CDNA3
    for size, k, blocks in _CDNA1_BF16:
        decoder = functools.partial(_mfma, "f32", size, blocks, "bf16")
        decoders[f"v_mfma_f32_{size}x{size}x{k}bf16"] = decoder
    return decoders


DECODERS = _decoders()
