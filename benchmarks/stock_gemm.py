"""Build the GEMM candidates that the installed Inductor offers an AMD chip. Needs no GPU.

    python benchmarks/stock_gemm.py gfx1100

It prints JSON, for the other benchmarks. Inductor reads the platform as it is imported, so this
runs as a process of its own, which claims to have the chip in the way that the tests do.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

SIZE = 4096


def stock_kernels(arch: str) -> list[dict[str, Any]]:
    """Return the name, resources, assembly and build time of each candidate for `F.linear`."""
    command = [sys.executable, __file__, arch]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


class _Collected(BaseException):
    """Ends the compile once Inductor has named its candidates."""


def _candidates(arch: str) -> list[Any]:
    sys.path.append(str(Path(__file__).parents[1] / "test"))
    import fake_rocm
    import torch

    from inductor_rocm.heuristics.targets import find_target

    target = find_target(arch)
    chip = target.chip
    fake_rocm.GPUS[:] = [
        (arch, target.product, target.cus // chip.cus_per_processor, chip.wave_size)
    ]
    properties = fake_rocm.properties()
    properties.shared_memory_per_block = chip.lds_per_workgroup
    properties.shared_memory_per_multiprocessor = chip.lds_per_cu
    fake_rocm.properties = lambda device=None: properties
    fake_rocm.pretend()

    from torch._inductor import select_algorithm
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    found = []

    def collect(choices: list[Any]) -> list[Any]:
        found.extend(c for c in choices if isinstance(c, select_algorithm.TritonTemplateCaller))
        raise _Collected

    select_algorithm.add_preprocessing_fn(collect)
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(SIZE, SIZE, device="cuda:0", dtype=torch.half) for _ in "ab"]
        module = make_fx(lambda a, b: (torch.mm(a, b.t()),))(*inputs)
    settings = {"max_autotune_gemm": True, "shape_padding": False, "fx_graph_cache": False}
    with contextlib.suppress(_Collected):
        compile_fx(module, inputs, config_patches=settings)
    return found


def _build(candidate: Any) -> dict[str, Any]:
    import triton

    from inductor_rocm.compat.triton_build import resources

    built = {}
    compile_kernel = triton.compile

    def record(*args: Any, **kwargs: Any) -> None:
        start = time.process_time()
        binary = compile_kernel(*args, **kwargs)
        built.update(
            vars(resources(binary)),
            seconds=time.process_time() - start,
            num_warps=binary.metadata.num_warps,
            assembly=binary.asm["amdgcn"],
        )
        raise _Collected  # there is no GPU to load it on

    with mock.patch.object(triton, "compile", record), contextlib.suppress(_Collected):
        candidate.precompile()
    values = dict(setting.split("=") for setting in candidate.description.split(", "))
    name = "{BLOCK_M}x{BLOCK_N}x{BLOCK_K} w{num_warps} s{num_stages}".format(**values)
    return {"name": name, **built}


if __name__ == "__main__":
    print(json.dumps([_build(candidate) for candidate in _candidates(sys.argv[1])]))
