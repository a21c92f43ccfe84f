"""What the runtime and the hardware set up before a kernel's first instruction.

The reference is the "AMDHSA" chapter of LLVM's AMDGPU user guide.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .errors import InvalidLaunch
from .hostcall import Hostcall
from .memory import (
    ADD_THREAD_ID,
    Array,
    Buffer,
    GlobalMemory,
    Pointer,
    Segment,
    Slot,
    aperture,
    base_address,
)
from .program import Program
from .races import RaceCheckedLds
from .waves import EXEC, TTMP, Waves

Argument: TypeAlias = Pointer | int | bytes | np.generic | tuple[Pointer | int, ...] | None
Dim3: TypeAlias = tuple[int, int, int]

# The user SGPRs that a kernel may ask for, in the order they are loaded: name, words, value.
_USER_SGPRS = (
    ("private_segment_buffer", 4, ADD_THREAD_ID << 96 | 0xFFFFFFFF << 64),
    ("dispatch_ptr", 2, base_address(Slot.DISPATCH_PACKET)),
    ("queue_ptr", 2, 0),
    ("kernarg_segment_ptr", 2, base_address(Slot.KERNARG)),
    ("dispatch_id", 2, 0),
    ("flat_scratch_init", 2, 0),
    ("private_segment_size", 1, 0),
)
_KERNARG_PADDING = 64  # the compiler rounds its scalar loads of arguments up to as much as this


class Dispatch:
    """One launch: its memory, and the initial state of any run of its workgroups."""

    def __init__(
        self, program: Program, grid: Dim3, block: Dim3, args: Sequence[Argument], lds_bytes: int
    ) -> None:
        kernel = self._kernel = program.descriptor
        self.program = program
        self.grid, self.block = grid, block
        self.workgroups = math.prod(grid)
        self.waves_per_group = -(-math.prod(block) // kernel.wave_size)
        self.lds_bytes = kernel.static_lds_bytes + lds_bytes
        self._check_limits()

        self.memory = GlobalMemory()
        self._hostcall = Hostcall(self.memory)
        self._kernarg = self._pack_arguments(args)
        for slot, data in (
            (Slot.KERNARG, self._kernarg),
            (Slot.DISPATCH_PACKET, self._dispatch_packet()),
            (Slot.CONSTANTS, bytes(program.assembly.constants)),
        ):
            self.memory.place(slot, Buffer(slot.name.lower(), np.frombuffer(data, np.uint8)))

    def workgroup_ids(self, numbers: Array) -> tuple[Array, ...]:
        """The x, y and z of workgroups that are numbered with x running fastest."""
        return np.unravel_index(numbers, self.grid, order="F")

    def start(self, workgroups: range, check_barriers: bool) -> Waves:
        """The waves of `workgroups`, about to execute their first instruction."""
        kernel = self._kernel
        shape = (len(workgroups) * self.waves_per_group, kernel.wave_size)
        group, wave = np.divmod(np.arange(shape[0])[:, None], self.waves_per_group)
        if check_barriers:
            lds: Segment = RaceCheckedLds(self.lds_bytes, group)
        else:
            lds = Segment("LDS", self.lds_bytes, group)
        threads = np.arange(math.prod(shape)).reshape(shape)
        scratch = Segment("scratch", kernel.scratch_bytes, threads)
        waves = Waves(
            shape, self.program.vector_registers, self.memory, lds, scratch, self._hostcall
        )
        self._set_scalars(waves, self.workgroup_ids(group + workgroups.start), wave)
        self._set_threads(waves, wave * kernel.wave_size + waves.lane_ids)
        return waves

    def _check_limits(self) -> None:
        kernel = self._kernel
        if min(self.grid) < 0 or min(self.block) < 1:
            raise InvalidLaunch(f"cannot launch grid {self.grid} of blocks {self.block}")
        if math.prod(self.block) > kernel.max_threads:
            raise InvalidLaunch(
                f"kernel {kernel.name} was built for at most {kernel.max_threads} threads in a "
                f"workgroup, not {self.block}"
            )
        if not kernel.static_lds_bytes <= self.lds_bytes <= kernel.target.max_lds_bytes:
            raise InvalidLaunch(
                f"kernel {kernel.name} asks for {self.lds_bytes} bytes of LDS, and {kernel.arch} "
                f"has {kernel.target.max_lds_bytes}"
            )

    def _pack_arguments(self, args: Sequence[Argument]) -> bytes:
        kernel = self._kernel
        explicit = [parameter for parameter in kernel.parameters if not parameter.hidden]
        if len(args) != len(explicit):
            raise InvalidLaunch(
                f"kernel {kernel.name} takes {len(explicit)} arguments, but got {len(args)}"
            )
        values = dict(zip(explicit, args, strict=True))
        hidden = self._hidden_arguments()
        segment = bytearray(kernel.kernarg_bytes + _KERNARG_PADDING)
        for index, parameter in enumerate(kernel.parameters):
            value = hidden.get(parameter.kind, 0) if parameter.hidden else values[parameter]
            packed = self._pack(value, parameter.size)
            if packed is None or len(packed) != parameter.size:
                raise InvalidLaunch(
                    f"argument {index} of kernel {kernel.name} takes {parameter.size} bytes, and "
                    f"{value!r} does not fit: pass a Pointer, None, an int in range, or bytes or a "
                    "numpy scalar of that size"
                )
            segment[parameter.offset : parameter.offset + parameter.size] = packed
        return bytes(segment)

    def _pack(self, value: Argument, size: int) -> bytes | None:
        if isinstance(value, tuple):  # a field that does not fit leaves the struct too short
            return b"".join(self._pack(field, 8) or b"" for field in value)
        if value is None:
            return bytes(8)
        if isinstance(value, Pointer):
            return struct.pack("<q", self.memory.address_of(value))
        if isinstance(value, np.generic):
            return value.tobytes()
        if isinstance(value, bytes):
            return value
        limit = 256**size
        if isinstance(value, int) and -limit // 2 <= value < limit:
            return (value % limit).to_bytes(size, "little")
        return None

    def _hidden_arguments(self) -> dict[str, int]:
        """Those that are not zero."""
        values = {
            "hidden_grid_dims": 3,
            "hidden_hostcall_buffer": self._hostcall.address,
            "hidden_dynamic_lds_size": self.lds_bytes - self._kernel.static_lds_bytes,
            "hidden_shared_base": aperture(Slot.LDS) >> 32,
            "hidden_private_base": aperture(Slot.SCRATCH) >> 32,
        }
        for axis, groups, threads in zip("xyz", self.grid, self.block, strict=True):
            values[f"hidden_block_count_{axis}"] = groups
            values[f"hidden_group_size_{axis}"] = threads
        return values

    def _dispatch_packet(self) -> bytes:
        """An `hsa_kernel_dispatch_packet_t`, which counts the grid in threads."""
        threads = [
            groups * size % 2**32 for groups, size in zip(self.grid, self.block, strict=True)
        ]
        sizes = (self._kernel.scratch_bytes, self.lds_bytes)
        return struct.pack("<2xH3H2x3I2I32x", 3, *self.block, *threads, *sizes)

    def _set_scalars(self, waves: Waves, ids: tuple[Array, ...], wave: Array) -> None:
        directives = self._kernel.directives
        user = b"".join(
            value.to_bytes(4 * words, "little")
            for name, words, value in _USER_SGPRS
            if directives.get(f"user_sgpr_{name}")
        )
        preloaded = self._kernarg[4 * directives.get("user_sgpr_kernarg_preload_offset", 0) :]
        user += preloaded[: 4 * directives.get("user_sgpr_kernarg_preload_length", 0)]
        waves.sgpr[: len(user) // 4] = np.frombuffer(user, np.uint32)[:, None, None]

        if self._kernel.target.ids_in_trap_registers:
            x, y, z = ids
            waves.sgpr[TTMP + 7 : TTMP + 10] = z << 16 | y, wave << 25, x
            return
        system = {
            **{f"workgroup_id_{axis}": id_ for axis, id_ in zip("xyz", ids, strict=True)},
            "workgroup_info": (wave == 0) << 31 | self.waves_per_group,
            "private_segment_wavefront_offset": 0,
        }
        register = directives.get("user_sgpr_count", len(user) // 4)
        for name, value in system.items():
            if directives.get(f"system_sgpr_{name}", name == "workgroup_id_x"):
                waves.sgpr[register] = value
                register += 1

    def _set_threads(self, waves: Waves, thread: Array) -> None:
        width, height, depth = self.block
        axes = 1 + self._kernel.directives.get("system_vgpr_workitem_id", 0)
        ids = [thread % width]
        if axes > 1:
            ids += [thread // width % height, thread // (width * height)][: axes - 1]
        if self._kernel.target.packed_thread_ids:
            waves.vgpr[0] = sum(id_ << 10 * axis for axis, id_ in enumerate(ids))
        else:
            waves.vgpr[:axes] = ids
        waves.write_lane_mask(EXEC, thread < width * height * depth)
