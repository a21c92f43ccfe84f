"""Any Triton template can be rendered, built and launched outside Inductor."""

import torch
from harness import DEVICE, runtime_of
from rig import ARCH
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.tuning import standalone
from inductor_rocm.tuning.launch import TritonLaunch, TritonTemplate
from inductor_rocm.tuning.tensors import Dim, Tensor, contiguous_strides, traced_dim

TEMPLATE = """{{def_kernel("X")}}
    rows, columns = {{size(None)}}
    i = tl.arange(0, BLOCK)
    for row in range(rows):
        x = tl.load(X + row * {{stride("X", 0)}} + i, i < columns)
        if row * {{stride(None, 0)}} < columns:
            {{store_output(("row", "i"), "twice(x)", "i < columns", indent_width=12)}}
        else:
            {{store_output(("row", "i"), "-x", "i < columns", indent_width=12)}}


@triton.jit
def twice(x):
    return 2 * x
"""


def test_a_template_with_helpers_and_two_stores():
    shape = Dim(3), Dim(40, divisor=8)
    tensors = dict.fromkeys("xy", Tensor(shape, contiguous_strides(shape), "fp32"))
    config = GemmConfig(block_m=1, block_n=64, block_k=1, num_warps=1, num_stages=1)
    template, runtime = TritonTemplate("any", TEMPLATE, lambda *_: (1, 1, 1)), runtime_of(ARCH)
    launch = TritonLaunch(
        template=template, config=config, constants={"BLOCK": 64}, arguments=["x"], output="y"
    )
    (kernel,) = standalone.render([launch], tensors, tensors, runtime).kernels
    x, y = torch.randn(2, 3, 40, device=DEVICE)
    assert kernel.tensors == ("x", "y", *["x"] * 10)  # the rest fill unused parameters
    arguments = [{"x": x, "y": y}[name] for name in kernel.tensors]
    runtime.launcher(kernel.spec, kernel.grid, [*arguments, *kernel.numbers])()
    assert torch.equal(y, torch.cat([2 * x[:1], -x[1:]]))


def test_a_traced_size_is_described_without_a_guard():
    sizes = ShapeEnv()
    symbol = sizes.create_symbol(40, ConstantSource("rows"), DimDynamic.DUCK)
    rows = sizes.create_symintnode(symbol, hint=40)
    assert [*map(traced_dim, (7, rows, 24 * rows))] == [Dim(7), Dim(40, 1), Dim(960, 8)]
    assert not sizes.guards
