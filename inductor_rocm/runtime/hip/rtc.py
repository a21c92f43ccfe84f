"""Build with the vendor's run-time compiler. hipRTC's interface is a copy of NVRTC's."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inductor_rocm.errors import BuildFailed, MissingDependency
from inductor_rocm.runtime.hip.binary import (
    AMD_FLAGS,
    NVIDIA_FLAGS,
    Binary,
    amd_binary,
    build_failed,
)
from inductor_rocm.runtime.hip.libraries import companion, load_library


class _RuntimeCompiler:
    name: str
    # It opens these by a bare name, which finds a wheel's copy only once that is loaded.
    companions: tuple[str, ...]

    def __init__(self, library: ctypes.CDLL, companions: Sequence[str] | None = None) -> None:
        if companions is None:
            found = (companion(name, Path(library._name)) for name in self.companions)
            companions = _load_all([str(path) for path in found if path])
        self._library, self._companions = library, tuple(companions)
        self._function("GetErrorString").restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker without PyTorch could not find the libraries by itself."""
        return _reopen, (type(self), self._library._name, self._companions)

    @functools.cached_property
    def identity(self) -> str:
        # hipRTC gives one version for many releases, so its files count too.
        paths = map(Path, map(os.path.realpath, (self._library._name, *self._companions)))
        files = [(path.name, path.stat().st_size if path.exists() else None) for path in paths]
        return f"{self.name} {self.version} {files}"

    def _build(self, path: Path, arch: str, flags: Sequence[str], *outputs: str) -> list[bytes]:
        """Return each of the program's outputs, such as "Code" and "ProgramLog"."""
        program = ctypes.c_void_p()
        name = path.name.encode()
        self._call("CreateProgram", ctypes.byref(program), path.read_bytes(), name, 0, None, None)
        try:
            options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
            if status := self._function("CompileProgram")(program, len(flags), options):
                log = _text(self._output(program, "ProgramLog")) or self._describe(status)
                raise build_failed(self.name, path, arch, log)
            return [self._output(program, output) for output in outputs]
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"Get{what}", program, content)
        return content.raw[: size.value]

    def _function(self, name: str) -> Any:
        return getattr(self._library, self.name.lower() + name)

    def _call(self, name: str, *args: Any) -> None:
        if status := self._function(name)(*args):
            raise BuildFailed(f"{self.name.lower()}{name} failed: {self._describe(status)}")

    def _describe(self, status: int) -> str:
        return self._function("GetErrorString")(status).decode()


class HipRtc(_RuntimeCompiler):
    name = "hipRTC"
    companions = ("amd_comgr", "hiprtc-builtins")

    def compile(self, path: Path, arch: str) -> Binary:
        (code,) = self._build(path, arch, [f"--offload-arch={arch}", *AMD_FLAGS], "Code")
        return amd_binary(code)


class Nvrtc(_RuntimeCompiler):
    name = "NVRTC"
    companions = ("nvrtc-builtins",)

    def compile(self, path: Path, arch: str) -> Binary:
        flags = [f"--gpu-architecture={arch}", "--ptxas-options=--verbose", *NVIDIA_FLAGS]
        if self.version >= (12, 9):
            flags.append("--no-cache")  # a hit would skip ptxas, whose log has the figures
        code, ptx, log = self._build(path, arch, flags, "CUBIN", "PTX", "ProgramLog")

        def figure(unit: str) -> int:
            return max(map(int, re.findall(rf"(\d+) {unit}", _text(log))), default=0)

        return Binary(
            code=code,
            assembly=_text(ptx),
            vgprs=figure("registers"),
            spills=figure("bytes spill stores") // 4,
            lds_bytes=figure("bytes smem"),
        )


@functools.cache
def _reopen(
    kind: type[_RuntimeCompiler], path: str, companions: tuple[str, ...]
) -> _RuntimeCompiler:
    _load_all(companions)
    try:
        return kind(ctypes.CDLL(path), companions)
    except OSError as error:
        raise MissingDependency(f"a build process cannot load {kind.name}: {error}") from None


def _load_all(paths: Sequence[str]) -> list[str]:
    """Return those that loaded. Their symbols stay local, as Triton has an LLVM of its own."""
    loaded = []
    for path in paths:
        with contextlib.suppress(OSError):  # the compiler will say so, if it needs this one
            ctypes.CDLL(path)
            loaded.append(path)
    return loaded


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")


@functools.cache
def find_rtc(backend: str) -> HipRtc | Nvrtc:
    """The compiler that came with PyTorch, for a chip's `backend`: "hip" or "cuda"."""
    fix = "It comes with PyTorch, so reinstall that"
    if backend == "hip":
        fix += ", or set ROCM_PATH to a ROCm installation."
        return HipRtc(load_library("hiprtc", beside="amdhip64", fix=fix))
    return Nvrtc(load_library("nvrtc", beside="cudart", fix=f"{fix}."))
