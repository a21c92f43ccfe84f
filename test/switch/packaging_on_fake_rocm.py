"""Take AOTInductor as far as it goes without a card: to the C++ that it would compile.

It prints, as JSON, what each model's package would hold.
"""

import contextlib
import json
import re
import threading
import warnings
from unittest import mock

import fake_rocm
import torch
import torch.nn.functional as F

import inductor_rocm


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def layer(x, weight, k, v):
    q = F.linear(x, weight).unflatten(-1, (4, -1)).transpose(1, 2)
    k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def packed(x, codes, scales):
    values = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape[:2], -1)
    return F.linear(x, (values.to(x.dtype) * scales).flatten(1))


def wide_heads(q):
    return F.scaled_dot_product_attention(q, q, q)


def needs_python(a):
    return a @ a + torch.linspace(0, 9, 64, dtype=torch.int64, device=a.device)


def package(function, *tensors):
    import triton
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import AotCodeCompiler
    from torch._subclasses import FakeTensorMode

    sources, in_threads, stock_build = [], set(), triton.compile

    def build(source, **kwargs):
        if threading.current_thread().name.startswith("inductor_rocm_first_build"):
            in_threads.add(source.name)
        return stock_build(source, **kwargs)

    def compile_cpp(graph, wrapper, kernels, calls_to_python, **_):
        sources.append((wrapper + kernels, calls_to_python))
        return []

    with FakeTensorMode():
        inputs = [torch.empty(size, dtype=dtype, device="cuda:0") for size, dtype in tensors]
    program = torch.export.export(Function(function), tuple(inputs))
    options = {"triton.autotune_at_compile_time": True, "joint_graph_constant_folding": False}
    with (
        inductor_rocm.enable(tune="off"),
        mock.patch.object(AotCodeCompiler, "compile", compile_cpp),
        mock.patch.object(AsyncCompile, "use_process_pool", return_value=False),
        mock.patch.object(triton, "compile", build),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        torch._inductor.aot_compile(program.module(), tuple(inputs), options=options)
    source, calls_to_python = sources[-1]
    ours = (each for each in caught if each.category.__module__ == "inductor_rocm.errors")
    return {
        "templates": re.findall(r"TEMPLATE : tl.constexpr = '(\w+)'", source),
        "launches": re.findall(r"^ +call_(triton_\w+)\(", source, re.MULTILINE),
        "built in threads": sorted(in_threads),
        "libraries": re.findall(r"aoti_torch_cuda_(\w*mm\w*)\(", source),
        "calls_to_python": calls_to_python,
        "warnings": [f"{each.category.__name__}: {each.message}" for each in ours],
    }


def launch_without_data():
    """AOTInductor launches each kernel once on random tensors, and keeps the binary that ran."""
    from torch._inductor.output_code import CompiledAOTI
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    def tensor(size, stride, device, dtype, *_):
        return torch.empty_strided(size, stride, dtype=dtype, device="meta")

    AlgorithmSelectorCache.generate_example_value = staticmethod(tensor)
    torch._C._dynamo.guards._empty_strided_cuda = lambda *layout: tensor(*layout[:2], 0, layout[2])
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0  # stock's kernels would be timed
    CompiledAOTI.__post_init__ = lambda self: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda._DeviceGuard = contextlib.nullcontext
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None


def main():
    fake_rocm.pretend()
    launch_without_data()
    half, byte = torch.half, torch.uint8
    x, weight, key = ((1, 64, 128), half), ((128, 128), half), ((1, 2, 64, 32), half)
    results = {
        "layer": package(layer, x, weight, key, key),
        "gated": package(gated, x, weight, weight),
        "packed": package(packed, ((1, 256), half), ((64, 128), byte), ((64, 2, 1), half)),
        "wide heads": package(wide_heads, ((1, 1, 16, 576), half)),
        "needs python": package(needs_python, ((64, 64), half)),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
