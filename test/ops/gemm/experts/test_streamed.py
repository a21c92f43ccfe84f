"""Packed experts with few rows each, which the HIP kernel streams."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, needs_clang, on, ours, randn
from packed_helpers import sampled
from test_grouped import ends_of, experts_launches

import inductor_rocm
from inductor_rocm.ops.gemm.packed.formats import FORMATS

pytestmark = pytest.mark.usefixtures("launches")  # for a fresh Dynamo
sweep = pytest.mark.sweep
N, K = 128, 256
GATES = {
    "interleaved": lambda y: F.silu(y[:, ::2]) * y[:, 1::2],
    "halves": lambda y: F.silu(y[:, : N // 2]) * y[:, N // 2 :],
    "none": lambda y: y,
}


def stacked(name, experts, dtype):
    """The function that widens all the experts, their stored tensors, and a scale for the input."""
    dequantise, stacks = sampled(name, experts * N, K, dtype)

    def widened(*stored):
        return dequantise(*stored).view(experts, N, K)

    return widened, stacks, 1 / (16 * widened(*stacks).float().std().item())


def streamed(launched):
    return [each for each in launched.hip if each.source.template == "experts_gemm"]


def in_either_language(function, arch, **options):
    return ours(function, arch, kernels="auto", **options)


@on("gfx1100", sweep=("gfx942", "gfx1030", "gfx1201"))
@pytest.mark.parametrize(
    ("name", "gate", "dtype"),
    [
        pytest.param(name, gate, dtype, marks=[sweep] * (name != "mxfp4"))
        for at, name in enumerate(FORMATS)
        for gate, dtype in [([*GATES][at % 2], torch.half if at % 3 == 1 else torch.bfloat16)]
    ],
    ids=str,
)
def test_picked_experts_and_their_gate_are_one_launch(arch, name, gate, dtype, launched):
    widened, stacks, scale = stacked(name, 3, dtype)
    x, bias = randn(2, K, dtype=dtype) * scale, randn(3, N, dtype=dtype)
    ids = torch.tensor([2, 0, 1, -1], device=DEVICE)

    def layer(x, weights, bias):
        rows = x[:, None].expand(2, 2, K).reshape(4, K, 1)
        return GATES[gate]((weights[ids] @ rows)[..., 0] + bias[ids])

    compiled = in_either_language(lambda x, b, *stacks: layer(x, widened(*stacks), b), arch)
    exact = widened(*stacks)
    wide = layer(x.double(), exact.double(), bias.double())
    assert_accurate(compiled(x, bias, *stacks), layer(x, exact, bias), wide)
    assert len(streamed(launched)) == len(launched.hip) == 1
    scalars = sum(each.dim() == 0 and each.is_cpu for each in stacks)  # Inductor stores each first
    assert len(launched.triton) == 1 + scalars  # which checks the indices


@on("gfx942", sweep=("gfx1100",))
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=sweep) for s in range(1, 12))])
def test_any_routing_of_grouped_rows(arch, seed, launched):
    draw = random.Random(seed)
    experts, gate = [7, 1, 2, 4, 9, 17][seed % 6], [*GATES.values()][(seed + 2) % 3]
    rows = draw.randint(1, experts + 1)
    widened, stacks, scale = stacked("q4_0", experts, torch.bfloat16)
    x, bias = randn(3, K, dtype=torch.bfloat16) * scale, randn(experts, N, dtype=torch.bfloat16)

    def layer(multiply, x, weights, bias, tokens, keys, ends):
        ids, order = keys.sort(stable=True)
        y = multiply(x[tokens], weights.mT, ends) + bias[ids]
        return gate(torch.empty_like(y).index_put((order,), y))

    def by_row(a, b, ends):
        found = torch.searchsorted(ends, torch.arange(len(a), device=DEVICE), right=True)
        return (a[:, None] @ F.pad(b, (0, 0, 0, 0, 0, 1))[found])[:, 0]

    compiled = in_either_language(
        lambda x, stacks, *rest: layer(torch._grouped_mm, x, widened(*stacks), *rest), arch
    )
    for left_out in (0, 1, rows):  # rows past the last offset get only their bias
        keys = torch.tensor(draw.choices(range(experts), k=rows), device=DEVICE)
        counts = keys.sort().values[: rows - left_out].bincount(minlength=experts)
        indices = torch.randint(3, (rows,), device=DEVICE), keys, ends_of(*counts.tolist())
        floats = x, widened(*stacks), bias
        assert_accurate(
            compiled(x, stacks, bias, *indices),
            layer(by_row, *floats, *indices),
            layer(by_row, *(each.double() for each in floats), *indices),
        )
    assert len(streamed(launched)) == 3


@on(sweep=("gfx1100",))
@pytest.mark.parametrize(("rows", "dynamic"), [(9, False), (3, True)])
def test_more_rows_or_a_dynamic_number_take_tiles(arch, rows, dynamic, launched):
    widened, stacks, scale = stacked("int4", 3, torch.bfloat16)
    x, ends = randn(rows, K, dtype=torch.bfloat16) * scale, ends_of(1, 0, rows - 1)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    compiled = in_either_language(lambda x, *s: torch._grouped_mm(x, widened(*s).mT, ends), arch)
    exact = widened(*stacks)[[0] + [2] * (rows - 1)]
    eager, wide = ((w @ x.to(w.dtype)[..., None])[..., 0] for w in (exact, exact.double()))
    assert_accurate(compiled(x, *stacks), eager, wide)
    assert len(experts_launches(launched.triton)) == 1
    assert not streamed(launched)


@sweep
@needs_clang
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201", "gfx942", "gfx950"])
def test_gpt_oss_does_not_spill(arch):
    def layer(x, ids, codes, scales):
        weights = FORMATS["mxfp4"].weight([codes, scales], len(codes), x.dtype).view(32, 5760, 2880)
        return GATES["interleaved"]((weights[ids] @ x[..., None])[..., 0])

    with torch.device("meta"):
        stored = [torch.empty(32 * 5760, 2880 // each, dtype=torch.uint8) for each in (2, 32)]
        args = torch.empty(4, 2880).bfloat16(), torch.empty(4).long(), *stored
    _, kernel = inductor_rocm.explain(layer, args, arch=arch).kernels
    assert (kernel.language, kernel.template, kernel.spills) == ("hip", "experts_gemm", 0)
