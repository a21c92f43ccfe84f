"""Make this process's PyTorch pass for ROCm's, and its CPU tensors for the current card's."""

import contextlib
import ctypes
import json
import os
import sys
import types
from pathlib import Path

import torch

from standin.cuda import Cuda
from standin.device import Card, Device
from standin.installation import LAYOUTS

rocm = types.SimpleNamespace()  # its `device`, `cuda` and `libraries`, once it is installed


def install(*, compiles):
    """Call this before Inductor is imported. A process that never `compiles` is spared that."""
    assert "torch._inductor.config" not in sys.modules
    torch.version.hip, torch.version.cuda = "7.2.0", None
    root = Path(os.environ["STANDIN_LAYOUT"])
    folder, names = LAYOUTS[root.name]
    names = [name for name in names if (root / folder / name).exists()]  # all but a real hipRTC
    loaded = {name.partition(".")[0]: ctypes.CDLL(str(root / folder / name)) for name in names}
    hip = loaded["libamdhip64"]
    ctypes.CDLL(str(root / "torch/lib/libtorch_hip.so")).standin_take_allocations()

    rocm.device = Device(hip, [Card(**card) for card in json.loads(os.environ["STANDIN_CARDS"])])
    rocm.device.memory.total = rocm.device.card.target.memory_bytes
    rocm.cuda = cuda = Cuda(hip, rocm.device)
    for name in vars(Cuda):
        if not name.startswith("__") and hasattr(torch.cuda, name):
            setattr(torch.cuda, name, getattr(cuda, name))
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = (
        cuda.current_device,
        cuda.raw_stream,
    )
    _install_libraries()
    if compiles:
        _install_compilers()
        _adapt_backend()


def _install_libraries():
    from inductor_rocm.tuning.vendor import call
    from standin.libraries import PREFER_HIPBLASLT, Libraries

    if all(card.target.arch in PREFER_HIPBLASLT for card in rocm.device.cards):
        call.prefer("hipblaslt")
    rocm.libraries = Libraries(rocm.device, rocm.cuda)


def _install_compilers():
    """Triton's own driver for AMD launches the kernels, and Inductor's own loader builds them."""
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
    from torch._inductor.runtime import triton_helpers
    from triton.backends.amd.driver import HIPDriver

    triton.runtime.driver.set_active(HIPDriver())
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    cuda = rocm.cuda
    for name in ("current_device", "exchange_device", "get_device_properties", "synchronize"):
        setattr(CudaInterface, name, staticmethod(getattr(cuda, name)))
    CudaInterface.maybe_exchange_device = staticmethod(cuda.exchange_device)
    CudaInterface.get_raw_stream = staticmethod(cuda.raw_stream)
    CpuDeviceOpOverrides.import_get_raw_stream_as = lambda self, name: (
        f"from torch._C import _cuda_getCurrentRawStream as {name}"
    )


def _adapt_backend():
    """All that the backend does differently here, where no tensor is on a `cuda` device."""
    from inductor_rocm import backend
    from inductor_rocm.compat import gpu, settings, virtual
    from inductor_rocm.runtime import memory
    from inductor_rocm.runtime.devices import device_target
    from inductor_rocm.runtime.gpu import GpuRuntime
    from inductor_rocm.tools.doctor import facts
    from inductor_rocm.tuning.vendor import probe, probe_worker

    host, allocate, flush_bytes = torch.device("cpu"), gpu.unpooled_bytes, memory.flush_bytes
    GpuRuntime.of = classmethod(lambda cls, _: cls(host, device_target(torch.device("cuda"))))
    GpuRuntime.tracing = lambda self: virtual.virtual_tracing(self.target)
    GpuRuntime.lowering = lambda self: virtual.virtual_device(self.target, loader=__name__)
    GpuRuntime.inductor_options = lambda _: (
        settings.virtual_device() | {"autotune_local_cache": True}
    )
    backend.gpu_runtimes = lambda devices, arch: [GpuRuntime.of(host)]
    gpu.unpooled_bytes = lambda count, device: allocate(count, host)
    memory.flush_bytes = lambda target: flush_bytes(target) // 256  # the host would take too long
    probe.COMMAND = command(probe_worker.__name__)
    facts._COMMAND = command(facts.answers.__name__)


def command(module):
    """Run a module in a process that has the stand-in too."""
    return [sys.executable, "-m", "standin", module]


def Loader(arch):
    """A generated module of the virtual device asks for this and the next."""
    from torch._inductor.async_compile import AsyncCompile

    return AsyncCompile()


def poisoned_empty(*layout):
    from inductor_rocm.runtime import emulated_kernels

    return emulated_kernels.poisoned_empty(*layout)


class _OnTheHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


@contextlib.contextmanager
def naming_cuda():
    """Let code ask for tensors on `cuda` by name. No compile can take place in this block."""
    torch.cuda.is_available = lambda: True
    with _OnTheHost():
        yield
