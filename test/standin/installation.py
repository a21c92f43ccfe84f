"""Build the stand-in's libraries, and lay them out as PyTorch's wheels for ROCm do."""

import shutil
import subprocess
from pathlib import Path

import torch
import triton

_SOURCES = Path(__file__).parent
_SONAMES = {
    "amd_comgr": "libamd_comgr.so.3",
    "amdhip64": "libamdhip64.so.7",
    "hiprtc": "libhiprtc.so.7",
    "torch_hip": "libtorch_hip.so",
}
# Each layout's folder, and the libraries that importing torch loads from it, in order.
LAYOUTS = {
    # The files have lost their versions, though hipRTC still asks for libamd_comgr.so.3.
    "classic": ("torch/lib", ["libamd_comgr.so", "libamdhip64.so"]),
    "therock": ("_rocm_sdk_core/lib", [_SONAMES[n] for n in ("amd_comgr", "amdhip64", "hiprtc")]),
}


def build(root, *, with_hiprtc=True):
    """Make a folder in `root` for each layout."""
    built = root / "built"
    built.mkdir(parents=True)
    torch_folder = Path(torch.__file__).parent
    hip_headers = Path(triton.__file__).parent / "backends" / "amd" / "include"

    def link(compiler, source, *arguments):
        soname = _SONAMES[Path(source).stem]
        flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{soname}", "-Wl,-rpath,$ORIGIN"]
        command = [compiler, _SOURCES / source, *flags, *arguments, "-o", soname]
        subprocess.run(command, cwd=built, check=True)

    link("cc", "amd_comgr.c")
    link("cc", "hiprtc.c", _SONAMES["amd_comgr"])
    link("c++", "amdhip64.cpp", "-std=c++17", f"-I{hip_headers}")
    c10 = [f"-I{torch_folder / 'include'}", torch_folder / "lib" / "libc10.so"]
    link("c++", "torch_hip.cpp", "-std=c++20", *c10, _SONAMES["amdhip64"])

    for layout, (folder, _) in LAYOUTS.items():
        for name, soname in _SONAMES.items():
            place = root / layout / ("torch/lib" if name == "torch_hip" else folder)
            place.mkdir(parents=True, exist_ok=True)
            if with_hiprtc or name != "hiprtc":
                shutil.copy(
                    built / soname, place / (f"lib{name}.so" if layout == "classic" else soname)
                )
