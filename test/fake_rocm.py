"""Compile through the backend's device path on a machine that only claims to have AMD GPUs.

It runs as a process of its own, because Inductor reads the platform as it is imported. Tensors are
fake, so kernels are built but never launched. It prints what happened on each GPU as JSON.
"""

import contextlib
import json
import os
import re
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

# As HIP describes them: the arch with its features, the name, and workgroup processors on RDNA.
GPUS = [
    ("gfx1101", "AMD Radeon RX 7700 XT", 27, 32),
    ("gfx942:sramecc+:xnack-", "AMD Instinct MI300X", 304, 64),
    ("gfx1030", "AMD Radeon RX 6800", 30, 32),
    ("gfx1033", "AMD Custom GPU 0405", 4, 32),
    ("gfx1010:xnack-", "AMD Radeon RX 5700 XT", 20, 32),
]
current = 0
loaded = []
grids = []


def properties(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    arch, name, processors, wave_size = GPUS[current if index is None else index]
    number = arch.partition(":")[0].removeprefix("gfx")
    return types.SimpleNamespace(
        gcnArchName=arch,
        name=name,
        multi_processor_count=processors,
        warp_size=wave_size,
        major=int(number[:-2]),
        minor=int(number[-2]),
        total_memory=12 * 2**30,
        is_integrated=0,
        L2_cache_size=4 * 2**20,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        shared_memory_per_block=65536,
        shared_memory_per_multiprocessor=65536,
    )


def spills(binary):
    """As HIP reports them: words of scratch memory. The code object says, in MessagePack."""
    size = binary.partition(b".private_segment_fixed_size")[2]
    return (size[0] if size[0] < 0x80 else int.from_bytes(size[1 : size[0] - 0xCA], "big")) // 4


class Driver:
    """Enough of Triton's driver for a kernel to be loaded."""

    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 65536},
        load_binary=lambda name, binary, shared, device: (None, None, 0, spills(binary), 1024),
    )

    def launcher_cls(self, source, metadata):
        loaded.append(metadata)
        return lambda x, *rest: grids.append(x * metadata.num_warps * metadata.warp_size)

    def get_current_device(self):
        return current

    def get_current_target(self):
        return GPUTarget("hip", properties().gcnArchName.partition(":")[0], properties().warp_size)


def pretend():
    assert "torch._inductor.config" not in sys.modules
    torch.version.hip, torch.version.cuda = "7.2.0", None
    answers = {
        "_lazy_init": None,
        "device_count": len(GPUS),
        "is_current_stream_capturing": False,
        "mem_get_info": (2**20, 12 * 2**30),  # too little to time anything in
        "memory_stats": {},
        "get_per_process_memory_fraction": 1.0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    torch.cuda.current_device = lambda: current
    torch.cuda.get_device_properties = properties
    torch.cuda.get_device_capability = lambda d=None: (properties(d).major, properties(d).minor)
    triton.runtime.driver.set_active(Driver())

    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import scheduler
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.runtime import triton_helpers

    CudaInterface.get_device_properties = staticmethod(properties)
    CudaInterface.Worker.get_device_properties = staticmethod(properties)
    for name in ("current_device", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(lambda *args: current))
    scheduler.has_triton = lambda: True
    triton_helpers.set_driver_to_gpu = lambda: None
    joint_graph.lazy_init = lambda *args, **kwargs: None  # it traces with real GPU tensors


def product(a, b):
    return (torch.relu(torch.mm(a, b)),)


def convolutions(x, weight):
    """With the batch norm that PyTorch gives to MIOpen."""
    y, scale = torch.conv2d(x, weight, padding=1), weight.float().sum((1, 2, 3))
    y, *_ = torch.ops.aten.miopen_batch_norm(y, scale, scale, scale, scale.exp(), False, 0.1, 1e-5)
    return (torch.conv2d(y.relu(), weight, padding=1),)


def compile_on(index, function=product, shapes=((2048, 2048),) * 2, **options):
    global current
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from inductor_rocm.backend import compile_with
    from inductor_rocm.errors import InductorRocmError
    from inductor_rocm.options import parse_options
    from inductor_rocm.runtime.devices import device_target
    from inductor_rocm.runtime.emulated import compiler_knows
    from inductor_rocm.tools.explain.build import build_report

    current, graphs = index, []
    loaded.clear()
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(shape, device=f"cuda:{index}", dtype=torch.half) for shape in shapes]
        module = make_fx(function)(*inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            compile_with(parse_options(options), module, inputs, graphs.append)
        except InductorRocmError as error:
            return {"error": f"{type(error).__name__}: {error}"}
        except Exception:
            arch = properties().gcnArchName.partition(":")[0]
            if compiler_knows(arch, properties().warp_size):
                raise
            return {"error": f"stock Inductor cannot build for {arch}"}
    result = {
        "warnings": [str(w.message) for w in caught if "inductor_rocm" in w.category.__module__],
        "loaded": sorted({metadata.target.arch for metadata in loaded}),
    }
    if target := device_target(inputs[0].device):
        report = build_report(target, graphs, 0)
        instructions = "".join(kernel.assembly for kernel in report.kernels)
        result |= report.to_dict() | {"cus": target.cus}
        result["matrix"] = sorted(set(re.findall(r"v_(?:wmma|mfma)\w+", instructions)))
    return result


def generated(index, function, shapes, dtype, dynamic_rows=False):
    """Return the one kernel that Inductor generates for `function`, loaded and ready to run."""
    global current
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    from inductor_rocm.backend import compile_with
    from inductor_rocm.options import parse_options

    current, graphs, sizes = index, [], ShapeEnv()

    def dynamic(rows):
        symbol = sizes.create_symbol(rows, ConstantSource("rows"), DimDynamic.DUCK)
        return sizes.create_symintnode(symbol, hint=rows)

    with FakeTensorMode(shape_env=sizes):
        inputs = [
            torch.empty(dynamic(rows) if dynamic_rows else rows, *rest, device=index, dtype=dtype)
            for rows, *rest in shapes
        ]
        module = make_fx(function)(*inputs)
    compile_with(parse_options(), module, inputs, graphs.append)
    (kernel,) = [value for value in graphs[0].namespace.values() if hasattr(value, "launchers")]
    return kernel


def spills_of_what_is_timed(shape, count):
    def sums(*inputs):
        total = sum(inputs)
        return [(each * total).sum(-1) for each in inputs]

    kernel = generated(0, sums, [shape] * count, torch.float64)
    return [launcher.n_spills for launcher in kernel.launchers]


def threads_launched(row_counts):
    from inductor_rocm.compat import settings

    kernel = generated(1, lambda x: (x.amax(-1),), [(64, 512)], torch.half, dynamic_rows=True)
    with torch._inductor.config.patch(settings.dynamic_launcher()):
        for rows in row_counts:
            kernel.run(None, None, rows, 512, stream=0)
    return grids


def build_candidates(index):
    """Build what the tuner would time, in its own worker processes."""
    from inductor_rocm.ops.gemm.shapes import dense_problem
    from inductor_rocm.ops.gemm.task import GemmTask
    from inductor_rocm.runtime.gpu import GpuRuntime
    from inductor_rocm.tuning.builder import Builder

    problem = dense_problem((2048, 2048, 2048), "fp16", "rr", bias=False)
    task = GemmTask(problem, GpuRuntime.of(torch.device("cuda", index)))
    with Builder(2) as builder:
        builds = [builder.submit(task.candidate(each).spec) for each in task.triton_configs()[:3]]
        return [vars(build.result()) for build in builds]


@contextlib.contextmanager
def probing(faults):
    """There is room for a probe, whose process is a mock with `faults` planted."""
    from inductor_rocm.cache import probes
    from inductor_rocm.tuning.vendor import health, probe
    from inductor_rocm.tuning.vendor.prober import Prober

    script = Path(__file__).parent / "tuning" / "mock_probe.py"
    with (
        mock.patch.object(health, "_known", {}),
        mock.patch.object(probes, "save"),
        mock.patch.object(
            probe, "COMMAND", [sys.executable, script, os.devnull, json.dumps(faults)]
        ),
        mock.patch.object(Prober, "_excuse", return_value=None),
    ):
        yield


def probed(index, faults, *graph, tune="off", **options):
    with probing(faults):
        return compile_on(index, *graph, tune=tune, **options)


def main():
    pretend()
    from inductor_rocm.cache.store import Store
    from inductor_rocm.compat import settings

    ours = {"kernels": "triton", "tune": "off"}
    images = convolutions, [(1, 32, 64, 64), (32, 32, 3, 3)]
    results = {
        "radeon": compile_on(0, **ours),
        "instinct": compile_on(1, arch="MI325X", **ours),
        "rdna2": compile_on(2, **ours),
        "unlisted": compile_on(3, **ours),
        "unlisted again": compile_on(3, **ours),
        "unknown family": compile_on(4, **ours, **settings.recording()),
        "contradiction": compile_on(0, arch="gfx1100"),
        "unprobed": compile_on(0, tune="off"),
        "tuning off": probed(0, {}),
        "no memory": probed(1, {}, tune="quick"),
        "rocblas aborts": probed(0, {"rocblas": "aborts"}),
        "rocblas aborts on rdna2": probed(2, {"rocblas": "aborts"}),
        "hipblaslt asked for": probed(1, {}, blas="hipblaslt"),
        "hipblaslt asked for on rdna2": probed(2, {}, blas="hipblaslt"),
        "all spill": spills_of_what_is_timed((512, 4096), 12),
        "growing": threads_launched([64, 2**20, 2**26, 64]),
        "candidates": build_candidates(0),
        "keys": [vars(entry.key) for _, entry in Store().entries()],
        "conv templates": compile_on(0, *images, conv="templates", tune="off"),
        "conv without memory": probed(1, {}, *images, tune="quick"),
        "conv unprobed": compile_on(0, *images),
        "miopen aborts": probed(0, {"conv": "aborts"}, *images),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
