"""HIP's runtime over the emulator: cards, modules, launches, streams, capture and a false clock."""

import ctypes
import dataclasses
import threading
import traceback
from ctypes import c_float, c_int, c_size_t, c_uint64

import numpy as np

from inductor_rocm import emulator
from inductor_rocm.heuristics.targets import find_target
from standin import code_objects

INVALID_VALUE, INVALID_CONFIGURATION, INVALID_DEVICE, NO_BINARY = 1, 9, 101, 209
ILLEGAL_STATE, NOT_FOUND, NOT_READY, LAUNCH_FAILURE, NOT_SUPPORTED = 401, 500, 600, 719, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
_HOST_NATIVE_ATOMICS, _RELAXED = 15, 2
# So long that the tuner is content with its fewest rounds, as each one is emulated.
LAUNCH_SECONDS, _INSTRUCTION_SECONDS = 0.01, 1e-7


@dataclasses.dataclass
class Card:
    product: str
    has_atomics: bool = True

    @property
    def target(self):
        return find_target(self.product)

    @property
    def arch_name(self):
        return self.target.arch + ":sramecc+:xnack-" * self.target.arch.startswith("gfx9")


class Memory(ctypes.Structure):
    """As amdhip64.cpp has it. The cards share it, since a CPU tensor belongs to none of them."""

    _fields_ = tuple(
        (n, c_size_t) for n in ("total", "used", "peak", "refusals", "hidden", "holds")
    )


class _Thread(threading.local):
    device = 0
    capture_mode = 0


class Device:
    """Each method with a name of HIP's serves that function, and returns its status or None."""

    def __init__(self, library, cards):
        self.cards, self.thread = cards, _Thread()
        self.memory = Memory.in_dll(library, "standin_memory")
        self.clock, self.is_busy = 0.0, False
        self.launches, self.timings = [], 0  # the kernels that ran, and the times that were read
        self.refuses = lambda kernel: False  # a launch that fails for a reason that we do not model
        self.trap = ""  # what the emulator said of the last kernel that it stopped
        self.captures = {}  # by stream: the work so far, or None once the capture is spoilt
        self._objects, self._events = [None], {}
        self._allocation = library.standin_allocation
        self._allocation.restype = c_size_t
        kind = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_uint64))
        self._handler = kind(self._serve)
        address = ctypes.cast(self._handler, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "standin_handler").value = address

    @property
    def card(self):
        return self.cards[self.thread.device]

    def _serve(self, name, arguments):
        method = getattr(self, name.decode())
        try:
            return method(*arguments[: method.__code__.co_argcount - 1]) or 0
        except Exception:  # ctypes would print it, and report success
            traceback.print_exc()
            return LAUNCH_FAILURE

    def _handle(self, thing):
        self._objects.append(thing)
        return len(self._objects) - 1

    # Cards

    def hipSetDevice(self, device):
        if _int(device) >= len(self.cards):
            return INVALID_DEVICE
        self.thread.device = _int(device)
        return None

    def hipGetDeviceProperties(self, device, arch, wave_size, processors, lds_bytes):
        card = self.cards[_int(device)]
        ctypes.memmove(arch, card.arch_name.encode(), len(card.arch_name))
        c_int.from_address(wave_size).value = card.target.chip.wave_size
        c_int.from_address(processors).value = card.target.processors
        c_size_t.from_address(lds_bytes).value = card.target.chip.lds_per_workgroup

    def hipDeviceGetAttribute(self, value, attribute, device):
        if _int(attribute) != _HOST_NATIVE_ATOMICS:
            return INVALID_VALUE
        c_int.from_address(value).value = self.cards[_int(device)].has_atomics
        return None

    def hipMemGetInfo(self, free, total):
        c_size_t.from_address(free).value = max(self.memory.total - self.memory.used, 0)
        c_size_t.from_address(total).value = self.memory.total

    # Modules

    def hipModuleLoadData(self, module, image):
        if self.captures and self.thread.capture_mode != _RELAXED:  # it allocates
            return self._spoil(*self.captures)
        return self.hipModuleLoadDataEx(module, image)

    def hipModuleLoadDataEx(self, module, image):
        program = emulator.Program.parse(code_objects.assembly_of(code_objects.read(image)))
        if program.descriptor.arch != self.card.target.arch:
            return NO_BINARY
        c_uint64.from_address(module).value = self._handle((program, self.thread.device))
        return None

    def hipModuleGetFunction(self, function, module, name):
        if self._objects[module][0].name != ctypes.string_at(name).decode():
            return NOT_FOUND
        c_uint64.from_address(function).value = module
        return None

    def hipFuncGetAttribute(self, value, attribute, function):
        kernel = self._objects[function][0].descriptor
        attributes = {0: kernel.max_threads, 3: kernel.scratch_bytes, 4: kernel.vgprs}
        c_int.from_address(value).value = attributes[_int(attribute)]

    # Launches

    def hipModuleLaunchCooperativeKernel(self):
        return NOT_SUPPORTED

    def hipModuleLaunchKernel(self, function, x, y, z, bx, by, bz, lds_bytes, stream, arguments):
        program, device = self._objects[function]
        grid, block = (tuple(map(_int, sizes)) for sizes in ((x, y, z), (bx, by, bz)))
        if device != self.thread.device:
            return INVALID_DEVICE
        if status := self._refusal(program.descriptor, grid, block, _int(lds_bytes)):
            return status
        values = self._arguments(program.descriptor, arguments)

        def run():
            self.launches.append(program.name)
            stats = emulator.launch(program, grid, block, values, _int(lds_bytes))
            self.clock += LAUNCH_SECONDS + stats.wave_instructions * _INSTRUCTION_SECONDS

        try:
            self.enqueue(stream, run)
        except emulator.KernelTrap as trap:
            self.trap = str(trap)
            return LAUNCH_FAILURE
        return None

    def _refusal(self, kernel, grid, block, lds_bytes):
        threads = [count * size for count, size in zip(grid, block, strict=True)]
        if 0 in threads or max(threads) >= 2**32 or np.prod(block) > 1024:
            return INVALID_CONFIGURATION
        if np.prod(block) > kernel.max_threads:
            return LAUNCH_FAILURE
        if lds_bytes > self.card.target.chip.lds_per_workgroup or self.refuses(kernel.name):
            return INVALID_VALUE
        can_print = any(each.kind == "hidden_hostcall_buffer" for each in kernel.parameters)
        return ILLEGAL_STATE if can_print and not self.card.has_atomics else None

    def _arguments(self, kernel, addresses):
        """Any eight bytes that point into an allocation are taken for a pointer."""
        buffers, base = {}, c_uint64()

        def word(raw):
            value = int.from_bytes(raw, "little")
            if not (size := self._allocation(c_uint64(value), ctypes.byref(base))):
                return value
            if base.value not in buffers:
                memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(base.value))
                buffers[base.value] = emulator.Buffer(hex(base.value), memory)
            return emulator.Pointer(buffers[base.value], value - base.value)

        values = []
        for index, parameter in enumerate(each for each in kernel.parameters if not each.hidden):
            address = c_uint64.from_address(addresses + 8 * index).value
            raw = ctypes.string_at(address, parameter.size)
            words = (word(raw[start : start + 8]) for start in range(0, len(raw), 8))
            values.append(raw if len(raw) < 8 else tuple(words))
        return values

    def enqueue(self, stream, work):
        """Work is done at once, unless the stream is being captured."""
        if stream not in self.captures:
            work()
        elif self.captures[stream] is not None:
            self.captures[stream].append(work)

    # Streams and events

    def spin(self, seconds):
        """Keep the stream busy until somebody waits for it."""
        self.clock, self.is_busy = self.clock + seconds, True

    def hipStreamSynchronize(self, stream):
        self.is_busy = False
        return self._spoil(stream) if stream in self.captures else None

    def hipEventRecord(self, event, stream):
        self._events[event] = None if stream in self.captures else self.clock

    def hipEventQuery(self, event):
        if self._events[event] is None:
            return self._spoil(*self.captures)
        return NOT_READY if self.is_busy else None

    def hipEventElapsedTime(self, milliseconds, start, end):
        if status := self.hipEventQuery(start) or self.hipEventQuery(end):
            return status
        self.timings += 1
        c_float.from_address(milliseconds).value = 1e3 * (self._events[end] - self._events[start])
        return None

    # Capture

    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode = c_int.from_address(mode)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def hipStreamBeginCapture(self, stream):
        if not stream:  # the default stream cannot be captured
            return CAPTURE_UNSUPPORTED
        self.captures[stream] = []
        self.memory.holds += 1
        return None

    def hipStreamEndCapture(self, stream, graph):
        work = self.captures.pop(stream)
        self.memory.holds -= 1
        if work is None:
            return CAPTURE_INVALIDATED
        c_uint64.from_address(graph).value = self._handle(work)
        return None

    def hipGraphLaunch(self, graph, stream):
        for work in self._objects[graph]:
            self.enqueue(stream, work)

    def _spoil(self, *streams):
        self.captures |= dict.fromkeys(streams)
        return CAPTURE_UNSUPPORTED


def _int(word):
    """The upper half of a 32-bit argument's register may hold anything."""
    return word & 0xFFFFFFFF
