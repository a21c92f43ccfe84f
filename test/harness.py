"""What the backend's tests share. They run on the GPU if there is one, and otherwise emulated."""

import contextlib
import copy
import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_rocm import emulator
from inductor_rocm.backend import compile_graph
from inductor_rocm.compat.compiled import template_name
from inductor_rocm.compat.inductor_fixes.asserts import have_messages
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.siblings import Group
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.emulated_kernels import EmulatedKernel
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.runtime.processes import python_environment
from inductor_rocm.testing.accuracy import accuracy
from inductor_rocm.tuning.plan import Plan

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
FAMILIES = ("gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950")
chosen_arch = None  # the conftest sets it from `--rocm-arch`

needs_clang = pytest.mark.skipif(
    ON_GPU, reason="builds with clang, which a GPU machine need not have"
)
needs_gpu = pytest.mark.rocm_requires("gpu")
needs_matrix_cores = pytest.mark.rocm_requires("matrix_cores")

if "inductor_rocm" not in torch.compiler.list_backends():  # a checkout has no entry point
    torch._dynamo.register_backend(compile_graph, name="inductor_rocm")


def on(*archs, sweep=()):
    """Parametrize `arch`: these chips emulated, or the chosen one, or None for the GPU."""
    if chosen_arch:
        archs, sweep = ([chosen_arch], ()) if archs else ((), [chosen_arch])
    wider = [pytest.param(arch, marks=pytest.mark.sweep) for arch in sweep]
    return pytest.mark.parametrize(
        "arch", [pytest.param(None, id="gpu")] if ON_GPU else [*archs, *wider]
    )


def runtime_of(arch):
    """The emulator for a chip's or a card's name, or the GPU for None."""
    return EmulatedRuntime.of(find_target(arch)) if arch else GpuRuntime.of(torch.device("cuda"))


def operands_of(task, scratch_bytes=0):
    plan = Plan(task.problem, task.arena_tensors(), scratch_bytes, flush_bytes=0)
    return task.operands_type(plan, torch.device(DEVICE))


def ours(model, arch, *, dynamic=None, fullgraph=True, **options):
    """Compile so that our template computes every product, whatever the library's speed."""
    options = {"arch": arch, "kernels": "triton", "tune": "off", **options}
    return torch.compile(
        model, backend="inductor_rocm", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def randn(*size, dtype=torch.float16):
    return torch.randn(size, device=DEVICE).to(dtype)


def strided(rng, size, dtype):
    """A view with its axes in any order, with gaps, steps, broadcast axes and an offset."""
    strides, extent = [0] * len(size), 1
    for axis in rng.sample(range(len(size)), len(size)):
        if rng.random() > 0.1:
            strides[axis] = extent * rng.choice([1, 1, 1, 2]) + rng.choice([0, 0, 3]) * (extent > 1)
            extent = strides[axis] * size[axis]
    offset = rng.choice([0, 0, 1, 8])
    values = randn(extent + offset, dtype=torch.float32)
    if dtype == torch.int8:
        values = (values * 64).clamp(-128, 127)
    return values.to(dtype).as_strided(size, strides, offset)


@contextlib.contextmanager
def forced(grouped=False, **settings):
    """Give every product a small config with these settings, and perhaps group all siblings."""
    usual = GemmConfig(block_m=32, block_n=32, block_k=32, num_warps=2, num_stages=1)
    config = dataclasses.replace(usual, **settings)
    with (
        mock.patch.object(GemmProblem, "ranked", lambda *_: [config]),
        mock.patch.object(Group, "looks_faster", lambda *_: grouped),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@dataclasses.dataclass
class Launch:
    name: str
    template: str | None
    constants: dict
    source: str
    addresses: list  # of its tensors
    dtypes: list
    arch: str | None = None  # these two are known only when emulated
    matrix_instructions: int | None = None
    assembly: str = ""

    @property
    def misaligned(self):
        return any(address % 16 for address in self.addresses)


class Launches(list):
    @property
    def gemms(self):
        return [launch for launch in self if launch.template == "gemm"]


@contextlib.contextmanager
def recording_launches():
    launches = Launches()
    run_on_gpu, run_emulated, execute = CachingAutotuner.run, EmulatedKernel.run, emulator.launch

    def record(autotuner, args, arch=None):
        meta = autotuner.inductor_meta
        name, constants = meta["kernel_name"], meta.get("config_args", {})
        tensors = [arg for arg in args if torch.is_tensor(arg)]
        arguments = [tensor.data_ptr() for tensor in tensors], [tensor.dtype for tensor in tensors]
        template = template_name(autotuner)
        launches.append(Launch(name, template, constants, autotuner.fn.src, *arguments, arch))

    def on_gpu(self, *args, **kwargs):
        record(self, args)
        return run_on_gpu(self, *args, **kwargs)

    def emulated(self, *args, **kwargs):
        record(self.built.autotuner, args, self.arch)
        launches[-1].assembly = self.built.assembly

        def counted(*args, **kwargs):
            launches[-1].matrix_instructions = execute(*args, **kwargs).matrix_instructions

        with mock.patch.object(emulator, "launch", counted):
            return run_emulated(self, *args, **kwargs)

    with (
        mock.patch.object(CachingAutotuner, "run", on_gpu),
        mock.patch.object(EmulatedKernel, "run", emulated),
    ):
        yield launches


def in_float64(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()

    def widen(tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().double().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widen, value)


def assert_accurate(result, eager, reference):
    """Our error against float64 is at most twice eager's, plus the dtype's rounding."""
    triples = list(zip(*map(tree_leaves, (result, eager, reference)), strict=True))
    assert triples
    for index, triple in enumerate(triples):
        check = accuracy(*(tensor.detach() for tensor in triple))
        assert check.ok, f"output {index}: {check}"


def assert_matches_eager(compiled, model, *args):
    assert_accurate(compiled(*args), model(*args), in_float64(model)(*in_float64(args)))


def training_step(forward, parameters, x, gradient):
    """Return the output, and the gradients of the input and of every parameter."""
    output = forward(x)
    return [output, *torch.autograd.grad(output, [x, *parameters], gradient.to(output.dtype))]


def assert_trains_like_eager(compiled, model, x):
    x = x.requires_grad_()
    wide = in_float64(model)
    gradient = torch.randn_like(model(x))
    assert_accurate(
        training_step(compiled, model.parameters(), x, gradient),
        training_step(model, model.parameters(), x, gradient),
        training_step(wide, wide.parameters(), in_float64(x), gradient),
    )


def trapping(message):
    """Expect an emulated kernel's assertion to fail. Before Triton 3.7 it has no message."""
    return pytest.raises(emulator.errors.KernelTrap, match=message if have_messages() else None)


def python(*args, env=None, check=True, **kwargs):
    """Run a fresh interpreter that can import the package and these helpers."""
    environment = python_environment() | {k: os.fspath(v) for k, v in (env or {}).items()}
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=environment, capture_output=True, text=True, **kwargs
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
