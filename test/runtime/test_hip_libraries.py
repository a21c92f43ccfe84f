"""hipRTC is found where AMD's wheels keep it, by this process and by a build worker."""

import subprocess
import sys
from pathlib import Path

import pytest
import triton
from harness import python

from inductor_rocm.runtime.hip import libraries

# Like the real one, it opens the compiler by a bare name and only when it needs it.
HIPRTC = """
#ifdef _WIN32
__declspec(dllimport) void* LoadLibraryA(const char* name);
#define dlopen(name, flags) LoadLibraryA(name)
#else
#include <dlfcn.h>
#endif
int hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0, !dlopen(COMGR, 1); }
const char* hiprtcGetErrorString(int status) { return "no comgr"; }
"""
FINDS = """
import ctypes, functools, sys
for path in sys.argv[1:]:  # as importing torch does
    ctypes.CDLL(path)
from inductor_rocm.runtime.build_pool import BuildPool
from inductor_rocm.runtime.hip.rtc import find_rtc
compiler = find_rtc("hip")
assert BuildPool().run(functools.partial(getattr, compiler, "identity"), 60) == compiler.identity
print(compiler.identity)
"""


def test_a_worker_finds_what_torch_has_loaded(tmp_path):
    if sys.platform == "win32":
        folder = tmp_path / "_rocm_sdk_core" / "bin"
        comgr, hip, hiprtc = "amd_comgr0702.dll", "amdhip64_7.dll", "hiprtc0702.dll"
        wanted, link = comgr, []
        compiler = [Path(triton.__file__).parent / "runtime" / "tcc" / "tcc.exe", "-rdynamic"]
    else:
        folder = tmp_path / "torch" / "lib"
        comgr, hip, hiprtc = "libamd_comgr.so", "libamdhip64.so", "libhiprtc.so"
        wanted, link = f"{comgr}.3", [f"-Wl,-soname,{comgr}.3"]
        compiler = ["cc", "-fPIC"]
    folder.mkdir(parents=True)
    for name, text, flags in ((comgr, "int x;", link), (hip, "int x;", []), (hiprtc, HIPRTC, [])):
        (folder / "source.c").write_text(f'#define COMGR "{wanted}"\n{text}')
        command = [*compiler, "-shared", "source.c", *flags, "-o", name]
        subprocess.run(command, cwd=folder, check=True)
    identity = python("-c", FINDS, folder / comgr, folder / hip).stdout
    assert hiprtc in identity
    assert comgr in identity


@pytest.mark.parametrize(
    ("name", "found", "others"),
    [
        ("hiprtc", "hiprtc0702.dll", "hiprtc-builtins0702.dll hiprtc.lib"),
        ("hiprtc", "libhiprtc.so.7", "libhiprtc-builtins.so.7"),
        ("amd_comgr", "amd_comgr_3.dll", "amd_comgr_3.pdb"),
        ("cuda", "nvcuda.dll", "cudart64_13.dll libcudart.so"),
    ],
)
def test_a_library_is_told_from_its_neighbours(name, found, others, tmp_path):
    for file in (found, *others.split()):
        (tmp_path / file).touch()
    assert libraries._in_folder(name, tmp_path) == [tmp_path / found]
