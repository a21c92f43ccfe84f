"""Until Inductor's workers are ready, threads build a graph's kernels."""

import ast
import threading
import time
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from standin.pytorch import rocm
from torch._inductor.async_compile import AsyncCompile

from inductor_rocm.compat import settings
from inductor_rocm.runtime.gpu import GpuRuntime

pytestmark = pytest.mark.rocm_runtime


def two_kernels(x, y):
    return x.sin() + 1, y.softmax(-1)


@triton.jit
def sines(x, out, count, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.sin(tl.load(x + i, i < count)) + 1, i < count)


def compile_without_workers(build, threads=2, model=two_kernels):
    torch.compiler.reset()
    options = settings.virtual_device() | {"compile_threads": threads, "fx_graph_cache": False}
    inputs = torch.randn(100), torch.randn(7, 33)
    compiled = torch.compile(model, backend="inductor_rocm")
    with (
        mock.patch.object(AsyncCompile, "use_process_pool", return_value=False),
        mock.patch.object(triton, "compile", build),
        mock.patch.object(GpuRuntime, "inductor_options", return_value=options),
    ):
        compiled(*inputs)
    rocm.device.launches.clear()
    torch.testing.assert_close(compiled(*inputs), two_kernels(*inputs))
    assert len(rocm.device.launches) == 2


def builds_overlap_and_fail_by_name():
    stock, builders, both = triton.compile, set(), threading.Barrier(2, timeout=60)

    def failing(*args, **kwargs):
        raise RuntimeError("a planted fault")

    def meeting(*args, **kwargs):
        if threading.current_thread() not in builders:
            builders.add(threading.current_thread())
            both.wait()
        return stock(*args, **kwargs)

    with pytest.raises(Exception, match="a planted fault"):
        compile_without_workers(failing)
    compile_without_workers(meeting)
    assert len(builders - {threading.current_thread()}) == len(builders) == 2


def sources_are_parsed_in_turns():
    stock, inside, most = ast.parse, [], []

    def slowly(*args, **kwargs):
        inside.append(None)
        time.sleep(0.05)
        most.append(len(inside))
        inside.pop()
        return stock(*args, **kwargs)

    torch._inductor.utils.clear_caches()
    with mock.patch.object(ast, "parse", slowly):
        compile_without_workers(triton.compile)
    assert max(most) == 1 < len(most)


def one_compile_thread_builds_alone():
    stock, builders = triton.compile, set()

    def noting(*args, **kwargs):
        builders.add(threading.current_thread())
        return stock(*args, **kwargs)

    torch._inductor.utils.clear_caches()
    compile_without_workers(noting, threads=1)
    assert builders == {threading.current_thread()}


def a_models_own_kernel_is_built_by_a_thread():
    stock, built = triton.compile, set()

    @torch.library.triton_op("first_builds::sines", mutates_args=())
    def own(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(sines)[(1,)](x, out, len(x), BLOCK=128)
        return out

    def noting(source, **kwargs):
        built.add((source.name, threading.current_thread() is caller))
        return stock(source, **kwargs)

    caller = threading.current_thread()
    compile_without_workers(noting, model=lambda x, y: (own(x), y.softmax(-1)))
    assert ("sines", False) in built


def test_kernels_are_built_side_by_side_if_the_user_allows(new_machine):
    with new_machine("RX 9070 XT") as machine:
        machine.run(builds_overlap_and_fail_by_name)
        machine.run(sources_are_parsed_in_turns)
        machine.run(one_compile_thread_builds_alone)
        machine.run(a_models_own_kernel_is_built_by_a_thread)
