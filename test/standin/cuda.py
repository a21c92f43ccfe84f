"""`torch.cuda` as ROCm's PyTorch has it, calling the stand-in. Its tensors are the CPU's."""

import contextlib
import ctypes
import itertools
import threading
import types
from ctypes import byref, c_uint64

import torch

from standin.device import NOT_READY

_handles = itertools.count(1)


class Cuda:
    """Each public method takes the place of `torch.cuda`'s function of that name."""

    def __init__(self, library, device):
        self._library, self._device, self._thread = library, device, threading.local()
        library.hipGetErrorString.restype = ctypes.c_char_p

    def _call(self, name, *arguments):
        words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if getattr(self._library, name)(*words):
            self.check_last_error()

    def check_last_error(self):
        """PyTorch does this after it launches any kernel of its own."""
        if status := self._library.hipGetLastError():
            raise RuntimeError(f"HIP error: {self._library.hipGetErrorString(status).decode()}")

    def _index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    # Cards

    def _lazy_init(self):
        pass

    def is_initialized(self):
        return True

    def device_count(self):
        return len(self._device.cards)

    def current_device(self):
        return self._device.thread.device

    def set_device(self, device):
        self._call("hipSetDevice", self._index(device))

    def exchange_device(self, device):
        before = self.current_device()
        self.set_device(device)
        return before

    @contextlib.contextmanager
    def device(self, device):
        before = self.exchange_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_arch_list(self):
        return [card.target.arch for card in self._device.cards]

    def get_device_capability(self, device=None):
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def get_device_properties(self, device=None):
        card = self._device.cards[self._index(device)]
        target, chip = card.target, card.target.chip
        return types.SimpleNamespace(
            name=f"AMD {'Instinct' if chip.matrix_unit == 'mfma' else 'Radeon'} {card.product}",
            gcnArchName=card.arch_name,
            major=int(chip.arch[3:-2]),
            minor=int(chip.arch[-2]),
            multi_processor_count=target.processors,
            warp_size=chip.wave_size,
            total_memory=self._device.memory.total,
            is_integrated=0,
            L2_cache_size=target.l2_bytes,
            regs_per_multiprocessor=65536,
            max_threads_per_multi_processor=2048,
            shared_memory_per_block=chip.lds_per_workgroup,
        )

    # Memory. Nothing is cached, so all that is reserved is in use.

    def mem_get_info(self, device=None):
        free, total = c_uint64(), c_uint64()
        self._call("hipMemGetInfo", byref(free), byref(total))
        return free.value, total.value

    def memory_reserved(self, device=None):
        return self._device.memory.used

    def memory_stats(self, device=None):
        return {f"{k}_bytes.all.current": self.memory_reserved() for k in ("reserved", "active")}

    def get_per_process_memory_fraction(self, device=None):
        return 1.0

    def empty_cache(self):
        pass

    # Streams

    def Stream(self, handle=None):
        handle = next(_handles) if handle is None else handle
        return types.SimpleNamespace(
            cuda_stream=handle, synchronize=lambda: self._call("hipStreamSynchronize", handle)
        )

    def raw_stream(self, device=None):
        return getattr(self._thread, "stream", 0)

    def current_stream(self, device=None):
        return self.Stream(self.raw_stream())

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.raw_stream(), stream.cuda_stream
        try:
            yield
        finally:
            self._thread.stream = before

    def synchronize(self, device=None):
        self.current_stream().synchronize()

    def _sleep(self, ticks):
        self._device.spin(ticks * 1e-9)
        self.check_last_error()

    def Event(self, enable_timing=False):
        handle = next(_handles)

        def query():
            if (status := self._library.hipEventQuery(c_uint64(handle))) not in (0, NOT_READY):
                self.check_last_error()
            return not status

        def elapsed_time(end):
            milliseconds = ctypes.c_float()
            self._call("hipEventElapsedTime", byref(milliseconds), handle, end.handle)
            return milliseconds.value

        return types.SimpleNamespace(
            handle=handle,
            record=lambda: self._call("hipEventRecord", handle, self.raw_stream()),
            synchronize=self.synchronize,
            query=query,
            elapsed_time=elapsed_time,
        )

    # Capture

    def is_current_stream_capturing(self):
        return self.raw_stream() in self._device.captures

    def CUDAGraph(self):
        handle = c_uint64()
        return types.SimpleNamespace(
            handle=handle, replay=lambda: self._call("hipGraphLaunch", handle, self.raw_stream())
        )

    @contextlib.contextmanager
    def graph(self, graph, stream=None):
        """Only kernels and GEMMs are captured. Any other op of ATen's runs at once."""
        stream = stream or self.Stream()
        with self.stream(stream):
            self._call("hipStreamBeginCapture", stream.cuda_stream)
            try:
                yield
            finally:
                self._call("hipStreamEndCapture", stream.cuda_stream, byref(graph.handle))
