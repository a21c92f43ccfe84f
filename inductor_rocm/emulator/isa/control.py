"""Branches, calls, barriers, traps, and the instructions that only concern timing."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable

import numpy as np

from ..assembly import CODE_ADDRESS
from ..errors import KernelTrap, UnsupportedInstruction
from ..memory import Array, first_lane
from ..waves import EXEC, MODE, SCC, VCC, Waves
from .formats import I64, U32
from .instruction import Decoder, Instruction, Kind, Step
from .operands import reader, writer

# Where the active waves go next: one place for all, or a place for each wave.
Jump = Callable[[Waves], int | Array]

ENDED = sys.maxsize  # the program counter of a wave that has finished

# Fields of the MODE register.
_ROUNDING = 0xF
SATURATE_FP8 = 1 << 23

# Every instruction completes before the next begins, and there are no caches.
NO_EFFECT = frozenset(
    {
        *("s_nop", "v_nop", "s_sleep", "s_clause", "s_delay_alu", "s_setprio", "s_denorm_mode"),
        *("s_inst_prefetch", "s_set_inst_prefetch_distance", "s_icache_inv"),
        *("s_waitcnt", "s_waitcnt_depctr", "s_waitcnt_vscnt", "s_waitcnt_vmcnt"),
        *("s_waitcnt_lgkmcnt", "s_waitcnt_expcnt", "s_wait_alu", "s_wait_idle"),
        *(f"s_wait_{name}cnt" for name in ("load", "store", "sample", "bvh", "exp", "ds", "km")),
        *("s_wait_loadcnt_dscnt", "s_wait_storecnt_dscnt"),
        *("s_dcache_inv", "s_dcache_wb", "s_gl1_inv", "global_inv", "global_wb", "global_wbinv"),
        *("buffer_inv", "buffer_invl2", "buffer_wbl2", "buffer_gl0_inv", "buffer_gl1_inv"),
        *("buffer_wbinvl1", "buffer_wbinvl1_vol"),
        # Of gfx12's split barrier, the wait does all the work.
        "s_barrier_signal",
    }
)
BARRIERS = frozenset({"s_barrier", "s_barrier_wait"})


def _label(instruction: Instruction) -> int:
    (operand,) = instruction.expect(1)
    if operand.name not in instruction.context.labels:
        raise UnsupportedInstruction(f"unknown label {operand.name or operand.value}")
    return instruction.context.labels[operand.name]


def _branch(instruction: Instruction) -> Jump:
    target = _label(instruction)
    return lambda waves: target


def _conditional_branch(register: int, if_zero: bool, instruction: Instruction) -> Jump:
    targets = _label(instruction), instruction.pc + 1
    when_zero, otherwise = targets if if_zero else reversed(targets)
    is_pair = register != SCC and instruction.context.wave_size == 64

    def jump(waves: Waves) -> int | Array:
        value = waves.sgpr[register]
        if is_pair:
            value = value | waves.sgpr[register + 1]
        active = waves.of_active(value)
        nonzero = np.count_nonzero(active)
        if nonzero in (0, active.size):
            return otherwise if nonzero else when_zero
        return np.where(value[:, 0], otherwise, when_zero)

    return jump


def _set_pc(instruction: Instruction) -> Jump:
    read = reader(instruction.operands[-1], I64)
    return lambda waves: read(waves)[:, 0] - CODE_ADDRESS


def _call(instruction: Instruction) -> Jump:
    destination = _set_pc(instruction)
    save = writer(instruction.expect(2)[0], I64)
    return_address = np.full((1, 1), CODE_ADDRESS + instruction.pc + 1)

    def jump(waves: Waves) -> int | Array:
        targets = destination(waves)
        save(waves, return_address)
        return targets

    return jump


def _trap(instruction: Instruction) -> Jump:
    def jump(waves: Waves) -> int:
        enabled = np.ones(waves.shape, bool) if waves.mask is None else waves.mask
        reason = waves.hostcall.last_message or "the kernel trapped"
        raise KernelTrap(reason, first_lane(enabled) if enabled.any() else None)

    return jump


def _get_pc(instruction: Instruction) -> Step:
    write = writer(instruction.expect(1)[0], I64)
    return lambda waves: write(waves, np.full((1, 1), CODE_ADDRESS))


def _send_message(instruction: Instruction) -> Step:
    (message,) = instruction.expect(1)
    if message.name == "sendmsg(MSG_DEALLOC_VGPRS)":
        return lambda waves: None
    if message.name == "sendmsg(MSG_INTERRUPT)":
        return lambda waves: waves.hostcall.serve()
    raise UnsupportedInstruction(f"unknown message {message.name or message.value}")


def _set_hardware_register(instruction: Instruction) -> Step:
    register, value = instruction.expect(2)
    match = re.fullmatch(r"hwreg\(HW_REG_(?:WAVE_)?(\w+)(?:, *(\d+), *(\d+))?\)", register.name)
    if match and match[1] in ("FLAT_SCR_LO", "FLAT_SCR_HI"):
        return lambda waves: None  # where scratch lies is the emulator's business
    if not match or match[1] != "MODE":
        raise UnsupportedInstruction("of the hardware registers, only MODE can be set")
    start, width = int(match[2] or 0), int(match[3] or 32)
    field = ((1 << width) - 1) << start
    read = reader(value, U32)

    def step(waves: Waves) -> None:
        mode = waves.sgpr[MODE] & (0xFFFFFFFF ^ field) | read(waves) << start & field
        if waves.of_active(mode & _ROUNDING).any():
            raise UnsupportedInstruction("only rounding to nearest even is emulated")
        waves.write_scalars(MODE, mode[None])

    return step


def _set_rounding(instruction: Instruction) -> Step:
    (mode,) = instruction.expect(1)
    if mode.kind is not Kind.CONSTANT or mode.value:
        raise UnsupportedInstruction("only rounding to nearest even is emulated")
    return lambda waves: None


JUMPS: dict[str, Callable[[Instruction], Jump]] = {
    "s_branch": _branch,
    "s_cbranch_scc0": functools.partial(_conditional_branch, SCC, True),
    "s_cbranch_scc1": functools.partial(_conditional_branch, SCC, False),
    "s_cbranch_vccz": functools.partial(_conditional_branch, VCC, True),
    "s_cbranch_vccnz": functools.partial(_conditional_branch, VCC, False),
    "s_cbranch_execz": functools.partial(_conditional_branch, EXEC, True),
    "s_cbranch_execnz": functools.partial(_conditional_branch, EXEC, False),
    "s_setpc_b64": _set_pc,
    "s_swappc_b64": _call,
    "s_endpgm": lambda instruction: lambda waves: ENDED,
    "s_trap": _trap,
    # On gfx11 these follow `s_trap`, to abort the queue by hand in case no handler took it.
    "s_sendmsg_rtn_b32": _trap,
    "s_sethalt": _trap,
}

DECODERS: dict[str, Decoder] = {
    "s_getpc_b64": _get_pc,
    "s_sendmsg": _send_message,
    "s_setreg_b32": _set_hardware_register,
    "s_setreg_imm32_b32": _set_hardware_register,
    "s_round_mode": _set_rounding,
}
