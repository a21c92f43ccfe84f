"""Building and launching any kernel, with no fuser."""

import ctypes
import dataclasses
import os
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import DEVICE, FAMILIES, needs_clang, needs_gpu, on, runtime_of
from hip_helpers import assert_same

from inductor_rocm.emulator import MissingBarrier
from inductor_rocm.errors import BuildFailed, LaunchFailed, MissingDependency
from inductor_rocm.runtime.hip import clang, kernel
from inductor_rocm.runtime.hip.binary import Binary
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.runtime.hip.driver import HipDriver
from inductor_rocm.runtime.hip.libraries import load_library
from inductor_rocm.runtime.hip.source import KernelSource

pytestmark = pytest.mark.usefixtures("strict_hip")


# It has every kind of parameter, all three axes of the grid, and both kinds of LDS.
REVERSE = KernelSource(
    name="reverse",
    parameters={"scale": "fp32", "x": "*fp16", "a": "i32", "b": "i64", "c": "fp64", "y": "*fp64"},
    threads=128,
    dynamic_lds_bytes=512,
    text="""\
#include "core.h"
namespace inductor_rocm {
KERNEL(128) reverse(float scale, const half* x, int a, int64_t b, double c, double* y) {
  SHARED float fixed[128];
  extern SHARED float dynamic[];
  const int row = 128 * ((group_id_z() * 3 + group_id_y()) * 2 + group_id());
  fixed[thread_id()] = x[row + thread_id()];
  dynamic[thread_id()] = scale;
  barrier();
  y[row + thread_id()] = fixed[127 - thread_id()] * dynamic[127 - thread_id()] + c + (a + b);
}
}
""",
)
GRID = (2, 3, 4)


def load(source, arch):
    runtime = runtime_of(arch)
    return runtime.load_hip(arch=runtime.target.arch, **dataclasses.asdict(source))


def operands():
    x = torch.randn(24, 128, device=DEVICE).half()
    expected = x.flip(1).double() * 0.5 + 0.1 + (2**40 - 7)
    return (0.5, x, -7, 2**40, 0.1, torch.zeros_like(expected)), expected


@on(*FAMILIES)
def test_a_kernel_gets_its_arguments_grid_and_lds(arch):
    reverse, (args, expected) = load(REVERSE, arch), operands()
    reverse.run((2, 0, 4), *args)
    assert not args[-1].any()
    reverse.run(GRID, *args)
    assert_same(args[-1], expected)
    assert (reverse.binary.lds_bytes, reverse.binary.spills) == (512, 0)
    assert 0 < reverse.binary.vgprs <= 32
    assert reverse.binary.code.startswith(b"\x7fELF")


@needs_clang
def test_the_barrier_check_sees_hip_kernels():
    racy = dataclasses.replace(REVERSE, text=REVERSE.text.replace("barrier();", ""))
    with pytest.raises(MissingBarrier):
        load(racy, "gfx1100").run(GRID, *operands()[0])


@on("gfx1100")
def test_a_failed_build_gives_the_log_and_the_path(arch):
    with pytest.raises(BuildFailed, match=r"(?s)error.*no_such_name") as caught:
        load(
            dataclasses.replace(REVERSE, text=REVERSE.text.replace("= scale", "= no_such_name")),
            arch,
        )
    path = next(word for word in str(caught.value).split() if word.endswith(".hip"))
    assert "no_such_name" in Path(path).read_text()


@needs_clang
def test_spills_are_counted(tmp_path):
    text = """\
#include "core.h"
namespace inductor_rocm {
KERNEL(1024) hoard(volatile float* x) {
  float held[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) held[i] = x[thread_id()];
#pragma unroll
  for (int i = 0; i < 300; ++i) x[thread_id()] = held[i];
}
}
"""
    source = KernelSource(name="hoard", parameters={"x": "*fp32"}, threads=1024, text=text)
    binary = HipSpec(source, "gfx942", clang.find_clang(), tmp_path).build()
    assert binary.spills > 127  # which takes more than a byte in the code object's notes
    assert f".vgpr_spill_count: {binary.spills}\n" in binary.assembly
    assert f".vgpr_count:     {binary.vgprs}\n" in binary.assembly


def test_the_cache_is_keyed_by_all_that_matters_and_survives_damage(tmp_path):
    binary = Binary(code=os.urandom(999), assembly="s_endpgm", vgprs=1, spills=2, lds_bytes=3)
    compiler = mock.Mock(identity="1", compile=mock.Mock(return_value=binary))

    def builds(source=REVERSE, arch="gfx942"):
        compiler.compile.reset_mock()
        assert HipSpec(source, arch, compiler, tmp_path).build() == binary
        return compiler.compile.call_count

    assert [builds(), builds()] == [1, 0]
    (stored,) = tmp_path.glob("*.zip")
    whole = stored.read_bytes()
    for damaged in (b"", whole[:-30], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        stored.write_bytes(damaged)
        assert [builds(), builds()] == [1, 0]
    assert builds(arch="gfx950")
    assert builds(dataclasses.replace(REVERSE, text=REVERSE.text + "\n"))
    with mock.patch("inductor_rocm.templates.text", lambda name: "// another release"):
        assert builds()
    compiler.identity = "2"
    assert builds()


@needs_clang
def test_a_system_rocm_serves_without_ziglang(tmp_path, monkeypatch):
    real = clang.find_clang()
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(MissingDependency, match="pip install ziglang"):
        clang.find_clang()

    (tmp_path / "llvm" / "bin").mkdir(parents=True)
    (tmp_path / "amdgcn").mkdir()
    (tmp_path / "amdgcn" / "bitcode").symlink_to(real.bitcode)
    for program, name in (real.compiler, real.linker):
        script = tmp_path / "llvm" / "bin" / name
        script.write_text(f'#!/bin/sh\nexec "{program}" {name} "$@"\n')
        script.chmod(0o755)
    found = clang.find_clang()
    assert found.identity != real.identity
    assert "s_barrier" in HipSpec(REVERSE, "gfx90a", found, tmp_path).build().assembly


def test_a_missing_library_is_named():
    with pytest.raises(MissingDependency, match=r"libno_such_library could not be loaded.*Fix it"):
        load_library("no_such_library", beside="c", fix="Fix it.")


class FakeHip:
    """HIP's module interface, behind real C calls."""

    def __init__(self):
        self.device, self.failing, self.loads, self.launches, self.mode = 0, None, [], [], 0
        pointer, number, text = ctypes.c_void_p, ctypes.c_uint, ctypes.c_char_p
        handle = ctypes.POINTER(pointer)
        signatures = {
            "ThreadExchangeStreamCaptureMode": [ctypes.POINTER(ctypes.c_int)],
            "ModuleLoadData": [handle, text],
            "ModuleGetFunction": [handle, pointer, text],
            "ModuleLaunchKernel": [pointer, *[number] * 7, pointer, handle, pointer],
        }
        for name, kinds in signatures.items():

            def call(*args, name=name):
                return 98 if name == self.failing else getattr(self, name)(*args) or 0

            setattr(self, f"hip{name}", ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(call))
        self.hipGetLastError = mock.Mock()
        self.hipGetErrorString = mock.Mock(return_value=b"invalid device function")

    def ThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.mode = self.mode, mode[0]

    def ModuleLoadData(self, module, code):
        self.loads.append((self.device, code, self.mode))
        module[0] = 2**40 + self.device

    def ModuleGetFunction(self, function, module, name):
        function[0] = module + 2**41 * (name == b"reverse")

    def ModuleLaunchKernel(self, *args):
        *scalars, addresses, extra = args
        raw = [ctypes.string_at(addresses[index], 8) for index in range(6)]
        values = [
            struct.unpack_from(kind, slot)[0] for kind, slot in zip("fPiqdP", raw, strict=True)
        ]
        self.launches.append((*scalars, values, extra))


@pytest.fixture
def hip(monkeypatch):
    fake = FakeHip()
    monkeypatch.setattr(kernel, "find_driver", lambda backend: HipDriver(fake))
    monkeypatch.setattr(kernel.gpu, "current_device", lambda: fake.device)
    monkeypatch.setattr(kernel.gpu, "current_stream", lambda device: 2**45 + device)
    binary = Binary(code=b"code", assembly="", vgprs=1, spills=0, lds_bytes=0)
    fake.kernel = kernel.GpuKernel(REVERSE, "gfx942", binary)
    return fake


def test_hip_gets_the_current_device_and_stream(hip):
    args, _ = operands()
    for hip.device, stream in ((0, None), (1, None), (0, 2**50)):
        hip.kernel.run(GRID, *args, stream=stream)
    values = [arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args]
    assert hip.launches == [
        (3 * 2**40 + device, *GRID, 128, 1, 1, 512, stream, values, None)
        for device, stream in ((0, 2**45), (1, 2**45 + 1), (0, 2**50))
    ]
    assert hip.loads == [(0, b"code", 2), (1, b"code", 2)]  # in the relaxed mode of capture
    assert hip.mode == 0


@pytest.mark.parametrize("function", ["ModuleLoadData", "ModuleGetFunction", "ModuleLaunchKernel"])
def test_each_of_hips_return_codes_is_checked(hip, function):
    hip.failing = function
    with pytest.raises(LaunchFailed, match=r"reverse: invalid device function \(error 98\)"):
        hip.kernel.run(GRID, *operands()[0])
    assert hip.mode == 0


@needs_gpu
def test_a_launch_is_captured_and_never_waits():
    reverse, (args, expected) = load(REVERSE, None), operands()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # this is also its first launch, which loads it
        reverse.run(GRID, *args)
    assert not args[-1].any()
    graph.replay()
    assert_same(args[-1], expected)

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)
        args[-1].zero_()
        reverse.run(GRID, *args)
    assert not stream.query()
    stream.synchronize()
    assert_same(args[-1], expected)


@needs_gpu
def test_a_new_thread_can_launch_and_a_bad_launch_raises():
    reverse, (args, expected) = load(REVERSE, None), operands()
    thread = threading.Thread(target=reverse.run, args=(GRID, *args))
    thread.start()
    thread.join()
    assert_same(args[-1], expected)
    with pytest.raises(LaunchFailed, match="reverse"):
        load(dataclasses.replace(REVERSE, threads=2048), None).run(GRID, *args)


@pytest.mark.parametrize("has_threads", [True, False], ids=["meanwhile", "after the main thread"])
def test_a_build_that_was_started_is_not_done_again(has_threads, tmp_path):
    binary = Binary(code=b"code", assembly="", vgprs=1, spills=0, lds_bytes=0)
    compiler = mock.Mock(identity="any")
    compiler.compile.side_effect = lambda *_: time.sleep(0.2) or binary
    spec = HipSpec(REVERSE, "gfx1100", compiler, tmp_path)
    with ThreadPoolExecutor(2) as threads:
        if not has_threads:
            threads.shutdown()
        spec.start(threads)
        spec.start(threads)
        assert spec.build() == binary
    assert compiler.compile.call_count == 1
