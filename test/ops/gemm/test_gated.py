"""Gate and up, with their activation and product, are one launch that writes only the product."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, assert_matches_eager, forced, on, ours, randn, strided
from packed_helpers import sampled
from projection_helpers import weights

import inductor_rocm
from inductor_rocm.ops.gemm import choosing


def swiglu(x, matrices, biases):
    gate, up = (F.linear(x, *each) for each in zip(matrices, biases, strict=True))
    return F.silu(gate) * up


def gated(launches):
    return ["GATED" in each.constants for each in launches if "gemm" in (each.template or "")]


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))]
)
def test_any_sizes_and_strides(arch, seed, launches):
    rng = random.Random(f"gated {arch} {seed}")
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
    m, n, k = rng.choice([1, 37, 64]), rng.choice([16, 33, 100]), rng.choice([17, 64, 300])
    biases = [strided(rng, (n,), dtype) if seed % 2 == 0 else None for _ in range(2)]
    inputs = strided(rng, (m, k), dtype), weights(n, n, k=k, dtype=dtype), biases
    with forced(block_m=1 if m == 1 else 32, grouped=True):
        assert_matches_eager(ours(swiglu, arch), swiglu, *inputs)
    assert (gated(launches), len(launches)) == ([True], 1)


@on("gfx1201")
def test_dynamic_rows_and_another_operand(arch, launches):
    def mlp(x, gate, up, scale):
        return (F.linear(x, up).clamp(-1, 1) + 1) * F.gelu(F.linear(x, gate)) * scale

    compiled, matrices = ours(mlp, arch), weights(40, 40, k=64)
    for tokens in (19, 35):
        x = randn(2, tokens, 64)
        torch._dynamo.mark_dynamic(x, 1)
        with forced(grouped=True):
            assert_matches_eager(compiled, mlp, x, *matrices, randn(40))
    assert (gated(launches), len(launches)) == ([True] * 2, 2)


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("rows", [40, pytest.param(1, marks=pytest.mark.sweep)])
def test_packed_weights(arch, rows, launches):
    (first, gate), (second, up) = sampled("int4", 48, 256), sampled("q8_0", 48, 256)
    exact = [first(*gate), second(*up)]
    x = randn(rows, 256) / (16 * max(each.float().std().item() for each in exact))
    with forced(block_m=1 if rows == 1 else 32, grouped=True):
        layer = ours(lambda x, g, u: swiglu(x, [first(*g), second(*u)], [None] * 2), arch)
        result = layer(x, gate, up)
    wide = swiglu(x.double(), [each.double() for each in exact], [None] * 2)
    assert_accurate(result, swiglu(x, exact, [None] * 2), wide)
    assert (gated(launches), len(launches)) == ([True], 1)


SPLITS = {
    "chunk": lambda y: y.chunk(2, -1),
    "neighbours": lambda y: (y[..., 1::2], y[..., ::2]),
    "unbind": lambda y: y.unflatten(-1, (2, -1)).unbind(-2),
    "not the rows' own": lambda y: (y[0, :, :40], y[1, :, 40:]),
    "not the columns": lambda y: y.view(2, 2, 18, 40).unbind(1),
    "not in order": lambda y: y.transpose(0, 1).chunk(2, -1),
}


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * (at % 3 != 1)) for at, x in enumerate(SPLITS)],
)
def test_halves_of_one_matrix(arch, name, launches):
    def mlp(x, both, bias):
        gate, up = SPLITS[name](F.linear(x, both, bias))
        return F.silu(gate) * up

    with forced(grouped=True):
        assert_matches_eager(ours(mlp, arch), mlp, randn(2, 18, 64), *weights(80, k=64), randn(80))
    is_gated = not name.startswith("not")
    assert (gated(launches), len(launches)) == ([is_gated], 2 - is_gated)


@on("gfx1100")
def test_an_outer_product_takes_no_launch_of_its_own(arch, launches):
    def table(frequencies, positions):
        return (frequencies @ positions).mT.cos()

    inputs = randn(2, 32, 1, dtype=torch.float32), randn(2, 1, 3, dtype=torch.float32)
    assert_matches_eager(ours(table, arch, kernels="auto"), table, *inputs)
    assert [each.template for each in launches] == [None]


NEAR_MISSES = {
    "the gate is needed too": lambda gate, up, x: (gate, gate * up),
    "two results": lambda gate, up, x: (gate * up, gate + up),
    "shifted": lambda gate, up, x: gate * up.roll(1, 1),
    "transposed": lambda gate, up, x: gate * up.T,
    "a later operand": lambda gate, up, x: gate * up * x.cumsum(0),
    "an operand that is written first": lambda gate, up, x: gate * x.mul_(2) * up,
}


@on("gfx1100")
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * (at % 3 > 0)) for at, x in enumerate(NEAR_MISSES)],
)
def test_near_misses(arch, name, launches):
    def mlp(x, gate, up):
        x = x.clone()
        return NEAR_MISSES[name](F.linear(x, gate), F.linear(x, up), x)

    with forced(grouped=True):
        assert_matches_eager(ours(mlp, arch), mlp, randn(32, 32), *weights(32, 32, k=32))
    assert gated(launches) == [False] or name.endswith("first")


@pytest.mark.parametrize("arch", ["gfx1100", pytest.param("gfx942", marks=pytest.mark.sweep)])
def test_a_prefill_stores_only_the_product(arch):
    x, gate, up = (torch.empty(n, 4096, device="meta").half() for n in (2048, 14336, 14336))
    report = inductor_rocm.explain(swiglu, (x, [gate, up], [None] * 2), arch=arch)
    assert (report.launches, report.kernels[0].spills) == (1, 0)
    assert report.peak_bytes == x.nbytes + 2 * gate.nbytes + 2048 * 14336 * 2


@on("gfx1100")
def test_siblings_under_autocast(arch, launches):
    layers = torch.nn.ModuleList(torch.nn.Linear(64, n) for n in (48, 32, 32)).to(DEVICE)

    def step(run, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype == torch.float32):
            outputs = run(x)
        total = sum(each.float().sin().sum() for each in outputs)
        return [*outputs, *torch.autograd.grad(total, [*layers.parameters()])]

    def project(x):
        return [layer(x) for layer in layers]

    x = randn(2, 20, 64, dtype=torch.float32)
    with forced(grouped=True):
        result = step(ours(project, arch), x)
    assert launches.gemms[0].constants["SIBLINGS"] == 2
    eager, _ = step(project, x), layers.double()
    assert_accurate(result, eager, step(project, x.double()))


@pytest.mark.parametrize("is_pair", [False, True])
def test_a_pair_that_is_launched_apart_gets_no_credit_for_its_epilogue(
    is_pair, rig, launches, monkeypatch
):
    def model(x, gate, up):
        return F.silu(x @ gate.T) * (x @ up.T if is_pair else 2)

    def claimed(problem, is_library):
        return 9e-3 if problem.siblings else 1e-3 if is_library else 1.1e-3

    monkeypatch.setattr(choosing, "epilogue_seconds", lambda *_: 2e-4)
    rig.claimed_by_problem = claimed
    inputs = randn(64, 64), *weights(64, 64, k=64, dtype=torch.float16)
    assert_matches_eager(rig.compile(model), model, *inputs)
    assert any("gemm" in (each.template or "") for each in launches) != is_pair
