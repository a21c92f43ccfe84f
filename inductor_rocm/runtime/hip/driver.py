"""Load and launch code objects. HIP's module interface is a copy of CUDA's driver interface."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from inductor_rocm.errors import LaunchFailed
from inductor_rocm.runtime.hip.libraries import load_library

_RELAXED_CAPTURE = 2
_MAX_DYNAMIC_SHARED_BYTES = 8  # an attribute of a CUDA function
_HOST_NATIVE_ATOMICS = 15  # an attribute of a HIP device: whether its link has PCIe atomics


class Driver:
    """`launch` is the library's own function, as a call through Python would add to each launch."""

    launch: Any

    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._library, self._prefix = library, prefix

    def load(self, code: bytes, name: str, dynamic_lds_bytes: int) -> c_void_p:
        """Return a kernel's handle on the current device. It lasts as long as the process."""
        module, function, mode = c_void_p(), c_void_p(), c_int(_RELAXED_CAPTURE)
        # Loading allocates, which would otherwise spoil a graph that is being captured.
        self._call("ThreadExchangeStreamCaptureMode", name, byref(mode))
        try:
            self._call("ModuleLoadData", name, byref(module), code)
            self._call("ModuleGetFunction", name, byref(function), module, name.encode())
        finally:
            self._call("ThreadExchangeStreamCaptureMode", name, byref(mode))
        return function

    def enter_thread(self, device: int) -> None:
        """Make the calling thread ready to use its current device."""

    def can_print(self, device: int) -> bool:
        """Whether a kernel that is able to print may be launched there."""
        return True

    def forget_error(self) -> None:
        """Keep a call that failed on this thread from being reported again by PyTorch's next."""

    def failure(self, action: str, kernel: str, status: int) -> LaunchFailed:
        self.forget_error()
        return LaunchFailed(
            f"{action} failed for {kernel}: {self._describe(status)} (error {status}). A fault in "
            "an earlier kernel can show up here too; AMD_SERIALIZE_KERNEL=3, or on NVIDIA "
            "CUDA_LAUNCH_BLOCKING=1, reports it where it happens."
        )

    def _call(self, function: str, kernel: str, *args: Any) -> None:
        if status := getattr(self._library, self._prefix + function)(*args):
            raise self.failure(self._prefix + function, kernel, status)

    def _describe(self, status: int) -> str:
        raise NotImplementedError


class HipDriver(Driver):
    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, "hip")
        self.launch = library.hipModuleLaunchKernel
        library.hipGetErrorString.restype = c_char_p

    def can_print(self, device: int) -> bool:
        """HIP refuses such a kernel without PCIe atomics. On Windows, a failed assertion hangs."""
        has_atomics = c_int()
        if self._library.hipDeviceGetAttribute(byref(has_atomics), _HOST_NATIVE_ATOMICS, device):
            self.forget_error()
        return bool(has_atomics) and sys.platform != "win32"

    def forget_error(self) -> None:
        self._library.hipGetLastError()

    def _describe(self, status: int) -> str:
        return self._library.hipGetErrorString(status).decode()


class CudaDriver(Driver):
    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, "cu")
        self.launch = library.cuLaunchKernel

    def load(self, code: bytes, name: str, dynamic_lds_bytes: int) -> c_void_p:
        function = super().load(code, name, dynamic_lds_bytes)
        if dynamic_lds_bytes:
            self._call(
                "FuncSetAttribute", name, function, _MAX_DYNAMIC_SHARED_BYTES, dynamic_lds_bytes
            )
        return function

    def enter_thread(self, device: int) -> None:
        """A thread has no context until its first call to CUDA's runtime, which may be to come."""
        context, handle, subject = c_void_p(), c_int(), f"cuda:{device}"
        self._call("CtxGetCurrent", subject, byref(context))
        if not context:
            self._call("DeviceGet", subject, byref(handle), device)
            self._call("DevicePrimaryCtxRetain", subject, byref(context), handle)
            self._call("CtxSetCurrent", subject, context)

    def _describe(self, status: int) -> str:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()


@functools.cache
def find_driver(backend: str) -> Driver:
    fix = "Check that PyTorch can use the GPU."
    if backend == "hip":
        return HipDriver(load_library("amdhip64", beside="torch_hip", fix=fix))
    return CudaDriver(load_library("cuda", beside="cuda", fix=fix))
