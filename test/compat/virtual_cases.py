"""Graphs for which Inductor's choices depend on the device. Run, it compiles them for a GPU."""

import json
import re

import torch
import torch.nn.functional as F

HALF, FLOAT, LONG = torch.float16, torch.float32, torch.int64
ROWS = (64, 128)


def rotate(x, y):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1) * y


def unpack(x):
    bits = x.view(torch.int16)
    return torch.cat([bits & 15, bits >> 4], -1).view(HALF) + 1


def reordered(x):
    y = (x * 2).transpose(0, 1).contiguous()
    return y, x.sin(), y.sum(-1)


def reused(x):
    y = x.exp()
    return y.sum(0), y.T.contiguous() + 1


CASES = {
    "cat": (rotate, (ROWS, HALF), (ROWS, HALF)),
    "cat of bytes": (lambda x: torch.cat([x & 15, x >> 4], -1), (ROWS, torch.uint8)),
    "cat of inputs": (lambda x, y: torch.cat([x, y]).cumsum(0), (ROWS, FLOAT), (ROWS, FLOAT)),
    "padding": (lambda x: (F.pad(y := x.sin(), (0, 8)), y.sum(0)), (ROWS, FLOAT)),
    "dtype view": (unpack, (ROWS, HALF)),
    "narrower view": (lambda x: (x + 1).view(torch.uint8) >> 4, (ROWS, torch.int32)),
    "loop order": (reordered, ((32, 48, 64), FLOAT)),
    "reuse": (reused, (ROWS, FLOAT)),
    "outer product": (lambda a, b: (a @ b).relu(), ((64, 1), HALF), ((1, 48), HALF)),
    "biased outer product": (torch.addmm, ((48,), HALF), ((64, 1), HALF), ((1, 48), HALF)),
    "inner product": (torch.mm, ((1, 64), HALF), ((64, 1), HALF)),
    "small matmul": (torch.addmm, ((8,), FLOAT), ((1, 8), FLOAT), ((8, 8), FLOAT)),
    "bias": (lambda *x: torch.addmm(*x).relu(), ((64,), FLOAT), *[((64, 64), FLOAT)] * 2),
    "arithmetic": (lambda x, y: torch.add(x / 3, y, alpha=0.1), (ROWS, FLOAT), (ROWS, FLOAT)),
    "variance": (lambda x: x.var(-1), (ROWS, FLOAT)),
    "long softmax": (lambda x: x.softmax(-1), ((4, 40_000), FLOAT)),
    "tiny sum": (lambda x: x.sum() + 1, ((4,), FLOAT)),
    "two reductions": (lambda x: (x.sum(0), x.sum(1)), ((32768, 768), FLOAT)),
    "scatter": (
        lambda x, index, values: x.index_put([index], values, accumulate=True),
        *(((16, 8), FLOAT), ((2**20,), LONG), ((2**20, 8), FLOAT)),
    ),
}


def code_of(case, device, **options):
    """The bodies of its kernels, and its library calls."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._pytree import tree_leaves

    from inductor_rocm.backend import compile_with
    from inductor_rocm.options import parse_options

    (function, *layouts), graphs = CASES[case], []
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(size, dtype=dtype, device=device) for size, dtype in layouts]
        module = make_fx(lambda *tensors: tree_leaves(function(*tensors)))(*inputs)
    options = parse_options({"kernels": "triton", "tune": "off", **options})
    compile_with(options, module, inputs, graphs.append)
    sources = [kernel.source for kernel in graphs[0].triton_kernels()]
    bodies = [re.sub(r"(?m)^def \w+", "def", source) for source in sources]
    return [*bodies, *(op for op, _ in graphs[0].library_calls)]


if __name__ == "__main__":
    import fake_rocm

    fake_rocm.pretend()
    print(json.dumps({case: code_of(case, "cuda:0") for case in CASES}))
