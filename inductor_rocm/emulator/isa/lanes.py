"""Instructions that move values between lanes, or between a lane and a scalar register."""

from __future__ import annotations

import functools
import re

import numpy as np

from ..errors import UnsupportedInstruction
from ..memory import Array
from ..waves import Waves
from .formats import U32
from .instruction import Decoder, Instruction, Step
from .numerics import wide
from .operands import reader, writer


def _gather(waves: Waves, values: Array, lanes: Array) -> Array:
    """For each wave, its `values` in the given lanes."""
    if len(lanes) == 1:
        return waves.spread(values).take(lanes[0], axis=1)
    starts = np.arange(0, waves.count * waves.lanes, waves.lanes)[:, None]
    return waves.spread(values).take(lanes + starts)


def _gather_enabled(waves: Waves, values: Array, lanes: Array) -> Array:
    """As `_gather`, but a lane that EXEC disables gives zero."""
    return _gather(waves, values if waves.mask is None else values * waves.mask, lanes)


def _read_first_lane(instruction: Instruction) -> Step:
    result, source = instruction.expect(2)
    read, write = reader(source, U32), writer(result, U32)

    def step(waves: Waves) -> None:
        if waves.mask is None:
            write(waves, read(waves)[:, :1])
        else:
            write(waves, _gather(waves, read(waves), waves.mask.argmax(axis=1)[:, None]))

    return step


def _read_lane(instruction: Instruction) -> Step:
    result, source, lane = instruction.expect(3)
    read, which, write = reader(source, U32), reader(lane, U32), writer(result, U32)
    return lambda waves: write(waves, _gather(waves, read(waves), which(waves) % waves.lanes))


def _write_lane(instruction: Instruction) -> Step:
    """Ignores EXEC, which is what lets the compiler spill scalar registers into lanes."""
    result, source, lane = instruction.expect(3)
    read, which, register = reader(source, U32), reader(lane, U32), reader(result, U32)

    def step(waves: Waves) -> None:
        chosen = waves.lane_ids == which(waves) % waves.lanes
        where = chosen if waves.active is None else chosen & waves.active
        np.copyto(register(waves), read(waves), where=where)

    return step


def _permute_rows(cross: bool, per_lane: bool, instruction: Instruction) -> Step:
    """`v_permlane16` reads within each row of 16 lanes, and `v_permlanex16` from its neighbour."""
    result, source, *selectors = instruction.expect(3 if per_lane else 4)
    fetch_inactive, zero_fill, *_ = instruction.take_list("op_sel", 2)
    read, old, write = reader(source, U32), reader(result, U32), writer(result, U32)
    selects = [reader(selector, U32) for selector in selectors]

    def step(waves: Waves) -> None:
        lane, select = waves.lane_ids, selects[0](waves)
        if not per_lane:
            select = ((wide(selects[1](waves)) << 32 | select) >> lane % 16 * 4).astype(np.uint32)
        lanes = (lane // 16 ^ cross) * 16 + select % 16
        values = _gather(waves, read(waves), lanes)
        if waves.mask is not None and not fetch_inactive:
            missing = 0 if zero_fill else old(waves)
            values = np.where(_gather(waves, waves.mask, lanes), values, missing)
        write(waves, values)

    return step


def _swap_halves(instruction: Instruction) -> Step:
    """`v_permlane64`, which does nothing in wave32."""
    result, source = instruction.expect(2)
    read, write = reader(source, U32), writer(result, U32)
    if instruction.context.wave_size == 32:
        return lambda waves: None
    return lambda waves: write(waves, _gather(waves, read(waves), waves.lane_ids ^ 32))


def _swap_rows(size: int, instruction: Instruction) -> Step:
    """Swaps the odd rows of the first register with the even rows of the second."""
    operands = instruction.expect(2)
    read_first, read_second = (reader(operand, U32) for operand in operands)
    write_first, write_second = (writer(operand, U32) for operand in operands)
    gather = _gather if instruction.take_int("fi") else _gather_enabled
    instruction.take_flag("bound_ctrl")

    def step(waves: Waves) -> None:
        first, second = read_first(waves), read_second(waves)
        partner, odd = waves.lane_ids ^ size, waves.lane_ids & size != 0
        new_first = np.where(odd, gather(waves, second, partner), first)
        new_second = np.where(odd, second, gather(waves, first, partner))
        write_first(waves, new_first)
        write_second(waves, new_second)

    return step


def _permute(backward: bool, instruction: Instruction) -> Step:
    """Each lane names, by a byte address, the lane that it reads (backward) or writes."""
    result, address, source = instruction.expect(3)
    offset = instruction.take_int("offset")
    where, read, write = reader(address, U32), reader(source, U32), writer(result, U32)

    def pull(waves: Waves) -> None:
        lanes = (where(waves) + offset) >> 2 & waves.lanes - 1
        write(waves, _gather_enabled(waves, read(waves), lanes))

    def push(waves: Waves) -> None:
        lanes = (where(waves) + offset) >> 2 & waves.lanes - 1
        senders = np.nonzero(np.ones(waves.shape, bool) if waves.mask is None else waves.mask)
        received = np.zeros(waves.shape, np.uint32)
        received[senders[0], lanes[senders]] = read(waves)[senders]
        write(waves, received)

    return pull if backward else push


def _swizzle_pattern(text: str, lane: Array) -> Array:
    """The source lanes of a pattern, which the assembler prints by name where it has one."""
    if text.isdigit() and (bits := int(text)) < 0xC000:
        if bits & 0x8000:
            return lane & ~3 | bits >> lane % 4 * 2 & 3
        return (lane & (bits & 31 | 32) | bits >> 5 & 31) ^ bits >> 10 & 31
    match re.findall(r"\w+", text)[1:]:
        case ["QUAD_PERM", *sources]:
            return lane & ~3 | np.array(sources, int)[lane % 4]
        case ["SWAP", size]:
            return lane ^ int(size)
        case ["REVERSE", size]:
            return lane ^ int(size) - 1
        case ["BROADCAST", size, source]:
            return lane & -int(size) | int(source)
        case ["BITMASK_PERM", pattern]:
            # For each bit of the lane's number: clear it, set it, preserve it or invert it.
            keep, flip = (
                int("".join(str(int(letter in letters)) for letter in pattern), 2)
                for letters in ("pi", "1i")
            )
            return lane & (keep | 32) ^ flip
    raise UnsupportedInstruction(f"unknown swizzle pattern {text}")


def _swizzle(instruction: Instruction) -> Step:
    result, source = instruction.expect(2)
    lane = np.arange(instruction.context.wave_size)[None]
    lanes = _swizzle_pattern(instruction.modifiers.pop("offset", "0"), lane)
    read, write = reader(source, U32), writer(result, U32)
    return lambda waves: write(waves, _gather_enabled(waves, read(waves), lanes))


DECODERS: dict[str, Decoder] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_b32": functools.partial(_permute_rows, False, False),
    "v_permlanex16_b32": functools.partial(_permute_rows, True, False),
    "v_permlane16_var_b32": functools.partial(_permute_rows, False, True),
    "v_permlanex16_var_b32": functools.partial(_permute_rows, True, True),
    "v_permlane64_b32": _swap_halves,
    "v_permlane16_swap_b32": functools.partial(_swap_rows, 16),
    "v_permlane32_swap_b32": functools.partial(_swap_rows, 32),
    "ds_bpermute_b32": functools.partial(_permute, True),
    "ds_permute_b32": functools.partial(_permute, False),
    "ds_swizzle_b32": _swizzle,
}
