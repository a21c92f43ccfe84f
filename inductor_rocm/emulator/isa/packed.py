"""Vector instructions whose modifiers choose the operation or the formats of its operands.

These are packed math (VOP3P), mixed precision, 8-bit and 4-bit floats and three-input logic.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from ..memory import Array
from ..waves import MODE, Waves
from . import numerics, vector
from .alu import Op
from .control import SATURATE_FP8
from .formats import F32, FORMATS, U16, U32, Format, float8, join_halves, split_halves
from .instruction import Decoder, Instruction, Kind, Operand, Step
from .operands import reader, writer

_PACKED = [
    *(f"{name}_f32" for name in ("add", "mul", "fma")),
    *(f"{name}_f16" for name in ("add", "mul", "fma", "fmac", "min", "max", "min_num", "max_num")),
    *(f"{name}_f16" for name in ("minimum", "maximum", "minimum3", "maximum3")),
    *(f"{name}_{sign}16" for name in ("add", "sub", "mad", "min", "max") for sign in "iu"),
    *("mul_lo_u16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"),
]
_FLOAT4 = np.outer([1.0, -1.0], [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


def _element(operand: Operand, bits: int, high: int, negate: int = 0) -> Operand:
    """One of the two values in a packed operand: half a register, or one of a pair."""
    operand = replace(operand, negate=operand.negate ^ bool(negate))
    if bits == 16:
        return replace(operand, half=high)
    if operand.kind is Kind.CONSTANT and high:
        value = operand.value
        return replace(operand, value=value >> 32 if isinstance(value, int) else 0)
    return operand.word(high)


def _packed(op: Op, instruction: Instruction) -> Step:
    """Applies `op` twice. For each result, modifiers say which half of each source feeds it."""
    (result,), sources = op.match_operands(instruction)
    assert result.format is not None
    bits, count = result.format.bits, len(sources)
    selects = instruction.take_list("op_sel", count), instruction.take_list("op_sel_hi", count, 1)
    negates = instruction.take_list("neg_lo", count), instruction.take_list("neg_hi", count)
    function = op.with_output_modifiers(instruction, result.format)
    low_reads, high_reads = (
        [
            reader(_element(source.operand, bits, select, negate), source.format or U32)
            for source, select, negate in zip(sources, selects[half], negates[half], strict=True)
        ]
        for half in (0, 1)
    )
    write_low, write_high = (
        writer(_element(result.operand, bits, h), result.format) for h in (0, 1)
    )

    def step(waves: Waves) -> None:
        low = function(*[read(waves) for read in low_reads])
        high = function(*[read(waves) for read in high_reads])
        write_low(waves, low)
        write_high(waves, high)

    return step


def _packed_move(instruction: Instruction) -> Step:
    result, *sources = instruction.expect(3)
    selects = instruction.take_list("op_sel", 2)
    instruction.take_list("op_sel_hi", 2)  # has no effect on this instruction
    low, high = (reader(_element(s, 32, h), U32) for s, h in zip(sources, selects, strict=True))
    write = writer(result, FORMATS["u64"])
    return lambda waves: write(waves, numerics.wide(high(waves)) << 32 | low(waves))


def _mixed_fma(half: int | None, instruction: Instruction) -> Step:
    """`op_sel_hi` marks the sources that are fp16. The result is fp32, or goes to `half`."""
    result, *sources = instruction.expect(4)
    narrow, high = instruction.take_list("op_sel_hi", 3), instruction.take_list("op_sel", 3)
    instruction.operands = [
        replace(result, half=half),
        *(replace(s, half=h) if n else s for s, n, h in zip(sources, narrow, high, strict=True)),
    ]
    formats = " ".join("f16" if n else "f32" for n in narrow)
    signature = f"{'f32' if half is None else 'f16'} <- {formats}"
    return Op(signature, lambda a, b, c: numerics.fma(a, b, c).astype(np.float32)).decode(
        instruction
    )


def _mixed_sign_dot(instruction: Instruction) -> Step:
    a_signed, b_signed, _ = instruction.take_list("neg_lo", 3)
    op = vector.dot4(bool(a_signed), bool(b_signed))
    return replace(op, signature="i32 <- u32 u32 i32").decode(instruction)


def _truth_table(type_: str, instruction: Instruction) -> Step:
    """`v_bitop3`: any function of three bits, as the sum of the rows for which it is true."""
    table = instruction.take_int("bitop3")
    rows = [row for row in range(8) if table >> row & 1]

    def run(a: Array, b: Array, c: Array) -> Array:
        x, y, z = (~a, a), (~b, b), (~c, c)
        terms = (x[row >> 2] & y[row >> 1 & 1] & z[row & 1] for row in rows)
        return functools.reduce(np.bitwise_or, terms, np.zeros((1, 1), a.dtype))

    return Op(f"{type_} <- {type_} {type_} {type_}", run).decode(instruction)


def _power_of_two(scale: Array) -> Array:
    """CDNA4's scaled conversions use only the exponent of their scale."""
    return (scale.view(np.uint32) & 0x7F800000).view(np.float32)


def _from_float8(name: str, instruction: Instruction) -> Step:
    element = float8(name, instruction.context.target.fnuz_fp8)
    low, high = instruction.take_list("op_sel", 2)
    shift = 8 * (instruction.take_int("byte_sel") or 2 * low + high)
    op = Op("f32 <- u32", lambda word: element.decode((word >> shift).astype(np.uint8)))
    return op.decode(instruction)


def _pair_from_float8(name: str, result: Format, scaled: bool, instruction: Instruction) -> Step:
    element = float8(name, instruction.context.target.fnuz_fp8)
    shift = 16 * instruction.take_list("op_sel", 1)[0]

    def run(word: Array, scale: Array | None = None) -> Array:
        low, high = (element.decode((word >> shift + k).astype(np.uint8)) for k in (0, 8))
        if scale is not None:
            low, high = low * _power_of_two(scale), high * _power_of_two(scale)
        if result is F32:
            return numerics.wide(F32.encode(high)) << 32 | F32.encode(low)
        return join_halves(low, high, result)

    return Op(f"u{2 * result.bits} <- u32{' f32' * scaled}", run).decode(instruction)


def _pair_from_float4(instruction: Instruction) -> Step:
    """`op_sel` numbers the byte that has the two values."""
    low, high = instruction.take_list("op_sel", 2)[:2]
    shift = 8 * (low + 2 * high)

    def run(word: Array, scale: Array) -> Array:
        first, second = (_FLOAT4[word >> shift + k & 15] * _power_of_two(scale) for k in (0, 4))
        return numerics.wide(F32.encode(second)) << 32 | F32.encode(first)

    return Op("u64 <- u32 f32", run).decode(instruction)


def _pair_to_float8(name: str, source: Format, scaled: bool, instruction: Instruction) -> Step:
    element = float8(name, instruction.context.target.fnuz_fp8)
    every_value = element.decode(np.arange(256))
    largest = every_value[np.isfinite(every_value)].max()
    result, *sources = instruction.expect(2 + (source is F32) + scaled)
    high = instruction.take_list("op_sel", 1)[-1] or result.half
    write = writer(replace(result, half=high), U16)
    scale = reader(sources.pop() if scaled else Operand(Kind.CONSTANT, value=1.0), F32)
    reads = [reader(operand, F32 if source is F32 else U32) for operand in sources]

    def step(waves: Waves) -> None:
        values = [read(waves) for read in reads]
        saturate = waves.sgpr[MODE] & SATURATE_FP8 != 0
        codes = []
        for value in values if source is F32 else split_halves(values[0], source):
            value = value / _power_of_two(scale(waves))
            value = np.where(
                saturate & np.isfinite(value), np.clip(value, -largest, largest), value
            )
            codes.append(element.encode(value).astype(np.uint16))
        write(waves, codes[0] | codes[1] << 8)

    return step


def _float8_conversions(name: str) -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {
        f"v_cvt_f32_{name}": functools.partial(_from_float8, name),
        f"v_cvt_pk_f32_{name}": functools.partial(_pair_from_float8, name, F32, False),
        f"v_cvt_pk_{name}_f32": functools.partial(_pair_to_float8, name, F32, False),
    }
    for wide in "f32", "f16", "bf16":
        arguments = name, FORMATS[wide], True
        decoders[f"v_cvt_scalef32_pk_{wide}_{name}"] = functools.partial(
            _pair_from_float8, *arguments
        )
        decoders[f"v_cvt_scalef32_pk_{name}_{wide}"] = functools.partial(
            _pair_to_float8, *arguments
        )
    return decoders


DECODERS: dict[str, Decoder] = {
    **{f"v_pk_{name}": functools.partial(_packed, vector.OPS[f"v_{name}"]) for name in _PACKED},
    **_float8_conversions("fp8"),
    **_float8_conversions("bf8"),
    "v_cvt_scalef32_pk_f32_fp4": _pair_from_float4,
    "v_pk_mov_b32": _packed_move,
    "v_fma_mix_f32": functools.partial(_mixed_fma, None),
    "v_fma_mixlo_f16": functools.partial(_mixed_fma, 0),
    "v_fma_mixhi_f16": functools.partial(_mixed_fma, 1),
    "v_dot4_i32_iu8": _mixed_sign_dot,
    "v_bitop3_b32": functools.partial(_truth_table, "u32"),
    "v_bitop3_b16": functools.partial(_truth_table, "u16"),
}
