"""Build for an AMD chip with clang, which needs neither a GPU nor ROCm."""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from inductor_rocm.errors import MissingDependency
from inductor_rocm.runtime.hip.binary import AMD_FLAGS, Binary, amd_binary, build_failed
from inductor_rocm.runtime.hip.libraries import rocm_root

_DEVICE_LIBRARIES = ("ocml", "ockl")
_HIP = ("-x", "hip", "--offload-device-only", "-nogpuinc", "-nogpulib")
_HOST = "--target=x86_64-linux-gnu"  # the device libraries do not link with Windows' `wchar_t`
_TARGET = "--target=amdgcn-amd-amdhsa"


@dataclass(frozen=True)
class Clang:
    compiler: tuple[str, ...]
    linker: tuple[str, ...]
    bitcode: Path  # the folder of the device libraries

    @functools.cached_property
    def identity(self) -> str:
        files = [Path(self.compiler[0]), *(self.bitcode / f"{n}.bc" for n in _DEVICE_LIBRARIES)]
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]
        return f"clang {self.compiler[0]} {stamps}"

    def compile(self, path: Path, arch: str) -> Binary:
        """The code object is assembled from the text, so the emulator runs what a GPU would."""
        text = path.read_text(encoding="utf-8")
        libraries = [self.bitcode / f"{n}.bc" for n in _DEVICE_LIBRARIES if f"__{n}_" in text]
        flags = [*_HIP, _HOST, *AMD_FLAGS, f"--offload-arch={arch}"]
        for library in [*libraries, "controls.bc"]:
            flags += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
        with tempfile.TemporaryDirectory() as folder:

            def run(*command: str | Path) -> None:
                done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
                if done.returncode:
                    raise build_failed("clang", path, arch, done.stderr.decode(errors="replace"))

            Path(folder, "controls.ll").write_text(_library_controls(arch), encoding="utf-8")
            run(*self.compiler, _TARGET, "-nogpulib", "-emit-llvm", "-c", "controls.ll")
            run(*self.compiler, *flags, "-S", path, "-o", "kernel.s")
            run(*self.compiler, _TARGET, f"-mcpu={arch}", "-c", "kernel.s")
            run(*self.linker, "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco")
            assembly = Path(folder, "kernel.s").read_text(encoding="utf-8")
            return amd_binary(Path(folder, "kernel.hsaco").read_bytes(), assembly)


def _library_controls(arch: str) -> str:
    """The constants by which the device libraries choose their code. In C++ they would not fold."""
    major, minor, stepping = int(arch[3:-2]), int(arch[-2], 16), int(arch[-1], 16)
    controls = {
        "finite_only_opt": "i8 0",
        "unsafe_math_opt": "i8 0",
        "daz_opt": "i8 0",
        "correctly_rounded_sqrt32": "i8 1",
        "wavefrontsize64": f"i8 {int(major < 10)}",
        "ISA_version": f"i32 {1000 * major + 100 * minor + stepping}",
        "ABI_version": "i32 600",
    }
    return "".join(
        f"@__oclc_{name} = hidden addrspace(4) constant {value}\n"
        for name, value in controls.items()
    )


def find_clang() -> Clang:
    """The `ziglang` package's clang, which is the one that we test, or else a system ROCm's."""
    zig, triton = _package_folder("ziglang"), _package_folder("triton")
    if zig and triton:
        program = _program(zig, "zig")
        found = Clang((program, "clang"), (program, "ld.lld"), triton / "backends" / "amd" / "lib")
        if _is_complete(found):
            return found
    programs = rocm_root() / "llvm" / "bin"
    bitcode = rocm_root() / "amdgcn" / "bitcode"
    found = Clang((_program(programs, "clang"),), (_program(programs, "ld.lld"),), bitcode)
    if _is_complete(found):
        return found
    raise MissingDependency(
        "building HIP kernels without a GPU needs clang, and there is none. Run "
        "`pip install ziglang==0.17.1`, or set ROCM_PATH to a ROCm installation."
    )


def _program(folder: Path, name: str) -> str:
    """With the suffix that it has on Windows."""
    return str(folder / name) + (sysconfig.get_config_var("EXE") or "")


def _is_complete(clang: Clang) -> bool:
    runnable = all(os.access(command[0], os.X_OK) for command in (clang.compiler, clang.linker))
    return runnable and all((clang.bitcode / f"{name}.bc").is_file() for name in _DEVICE_LIBRARIES)


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None
