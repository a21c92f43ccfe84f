"""A few rows' norm, matmuls, rotation and write into a cache are one launch."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, needs_clang, on, ours, randn
from hip_helpers import recording
from packed_helpers import sampled
from projection_helpers import (
    by_halves,
    by_neighbours,
    check,
    count,
    only_configs,
    partly,
    projections,
    rms_norm,
    weights,
)

import inductor_rocm
from inductor_rocm.heuristics.gemm.packed import Lanes

pytestmark = pytest.mark.usefixtures("strict_hip")
sweep = pytest.mark.sweep

K, HEAD = 128, 32
ROTATIONS = {
    "halves": by_halves,
    "neighbours": by_neighbours,
    "some halves": partly(by_halves, 20),
    "some neighbours": partly(by_neighbours, 8),
}
NORMS = {
    "rms": rms_norm,
    "torch's rms": lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-6),
    "layer": lambda x, gain: F.layer_norm(x, x.shape[-1:], gain, gain.flip(0)),
    "one plus": lambda x, gain: rms_norm(x, 1 + gain),
    "sandwich": lambda x, gain: rms_norm(x + rms_norm(x.sin(), gain), gain),
}
GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: up * F.gelu(gate, approximate="tanh"),
    "clamped": lambda gate, up: (up.clamp(-2, 2) + 1) * gate.clamp(max=2).sigmoid(),
}


def some(names, kept=1):
    return [pytest.param(x, marks=[sweep] * (at >= kept)) for at, x in enumerate(names)]


def attention_inputs(rotate, norm=rms_norm, linear=F.linear):
    def layer(x, gain, matrices, biases, cos, sin, keys, values, position):
        normal = norm(x, gain)
        found = [linear(normal, *pair) for pair in zip(matrices, biases, strict=True)]
        found = found if len(found) == 3 else found[0].split([4 * HEAD, 2 * HEAD, 2 * HEAD], -1)
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in found)
        keys.index_copy_(2, position, rotate(k, cos, sin))
        values.index_copy_(2, position, v)
        return rotate(q, cos, sin)

    return layer


def arguments(batch, tokens, widths=(4, 2, 2), dtype=torch.half, has_bias=True, k=K):
    widths = [HEAD * heads for heads in widths]
    return [
        randn(batch, tokens, k, dtype=dtype),
        randn(k, dtype=dtype),
        weights(*widths, k=k, dtype=dtype),
        [randn(n, dtype=dtype) if has_bias else None for n in widths],
        *(randn(tokens, HEAD, dtype=dtype) for _ in range(2)),
        *(randn(batch, 2, 12, HEAD, dtype=dtype) for _ in range(2)),
        torch.randperm(12, device=DEVICE)[:tokens],
    ]


def assert_one_launch(launched):
    assert ([each["normalises"] for each in projections(launched)], count(launched)) == ([True], 1)


@on("gfx1100", sweep=("gfx1030", "gfx1201", "gfx942", "gfx950"))
@pytest.mark.parametrize("rotation", some(ROTATIONS, 3))
def test_norm_qkv_rotation_and_cache(arch, rotation):
    assert_one_launch(check(attention_inputs(ROTATIONS[rotation]), arch, *arguments(1, 1)))


@on("gfx942", sweep=("gfx1100",))
@pytest.mark.parametrize("rotation", some(ROTATIONS))
def test_q_k_and_v_from_one_matrix(arch, rotation):
    inputs = arguments(2, 1, widths=[8], dtype=torch.bfloat16)
    assert_one_launch(check(attention_inputs(ROTATIONS[rotation]), arch, *inputs))


@on("gfx1201", sweep=("gfx942",))
@pytest.mark.parametrize("norm", some(list(NORMS)[::-1], 3))
def test_any_norm_before_a_gate(arch, norm):
    def mlp(x, gain, gate, up):
        normal = NORMS[norm](x, gain)
        return F.silu(F.linear(normal, gate)) * F.linear(normal, up)

    assert_one_launch(check(mlp, arch, randn(3, K) + 2, randn(K), *weights(72, 72, k=K)))


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("gate", some(GATES))
@pytest.mark.parametrize("split", ["halves", "neighbours"])
def test_gate_and_up_from_one_matrix(arch, gate, split):
    def mlp(x, gain, both):
        y = F.linear(rms_norm(x, gain), both)
        return GATES[gate](*(y.chunk(2, -1) if split == "halves" else (y[:, ::2], y[:, 1::2])))

    assert_one_launch(check(mlp, arch, randn(1, K), randn(K), *weights(96, k=K)))


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize("seed", some(range(8)))
def test_any_config(arch, seed):
    rng = random.Random(f"projection {arch} {seed}")
    lanes = rng.choice([Lanes.VECTOR, Lanes.PAIRS] + [Lanes.MATRIX] * (arch != "gfx1030"))
    batch, tokens = rng.choice(
        [(1, 1), (3, 1), (2, 2), (1, 7)] + [(4, 4)] * (lanes == Lanes.MATRIX)
    )
    dtype = torch.half if lanes == Lanes.PAIRS else rng.choice([torch.half, torch.bfloat16])
    inputs = arguments(batch, tokens, dtype=dtype, has_bias=seed % 2, k=rng.choice([72, 128, 1160]))
    teams, rotate = rng.choice([2, 4]), rng.choice([by_halves, by_neighbours])
    with only_configs(lambda c: (c.lanes, c.teams) == (lanes, teams) and c.block_n <= HEAD // 2):
        launched = check(attention_inputs(rotate), arch, *inputs)
    assert_one_launch(launched)
    assert projections(launched)[0]["lanes"] == lanes


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    "names", some([("q4_k", "q6_k"), ("int4",) * 2, ("nf4",) * 2, ("fp8-rows",) * 2, ("gptq",) * 2])
)
def test_packed_weights_of_any_formats(arch, names):
    (first, gate), (second, up) = (sampled(name, 64, 256) for name in names)
    x, gain = randn(1, 256), randn(256) / (16 * first(*gate).float().std().item())
    exact = [first(*gate), second(*up)]

    def mlp(x, gain, gate, up):
        normal = rms_norm(x, gain)
        return F.linear(normal, gate).tanh() * F.linear(normal, up)

    def packed(x, gain, gate, up):
        return mlp(x, gain, first(*gate), second(*up))

    with recording() as launched, only_configs(lambda _: True):
        result = ours(packed, arch, kernels="auto", blas="none")(x, gain, gate, up)
    wide = mlp(*(each.double() for each in (x, gain, *exact)))
    assert_accurate(result, mlp(x, gain, *exact), wide)
    assert_one_launch(launched)
    assert launched.hip[0].source.template == "packed_gemm"


@on("gfx1100", sweep=("gfx942",))
def test_under_autocast_no_weight_is_cast(arch):
    def mlp(x, gain, matrices, biases):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype == torch.float32):
            normal = rms_norm(x, gain)
            gate, up = (F.linear(normal, *each) for each in zip(matrices, biases, strict=True))
            return F.silu(gate) * up

    x, gain, *biases = (randn(*size, dtype=torch.float32) for size in ((2, K), (K,), (64,), (64,)))
    assert_one_launch(check(mlp, arch, x, gain, weights(64, 64, k=K, dtype=torch.float32), biases))


@on("gfx1100", sweep=("gfx942",))
def test_the_norms_other_results_are_still_stored(arch):
    def layer(x, y, gain, matrix):
        total = x + y
        normal = rms_norm(total, gain)
        return total, normal, F.linear(normal, matrix)

    inputs = randn(3, K), randn(3, K), randn(K), *weights(201, k=K)
    assert_one_launch(check(layer, arch, *inputs))


@on("gfx1100", sweep=("gfx942",))
def test_norms_of_the_heads_share_one_more_launch(arch):
    def rotate(x, cos, sin):
        return by_halves(rms_norm(x, cos[0]), cos, sin)

    launched = check(attention_inputs(rotate), arch, *arguments(2, 1))
    assert (len(projections(launched)), count(launched)) == (1, 2)


@on("gfx942", sweep=("gfx1100",))
def test_counters_share_a_launch(arch):
    def layer(x, gain, matrix, lengths):
        result = F.linear(rms_norm(x, gain), matrix) + sum(lengths)
        for step, length in enumerate(lengths):
            length.add_(step + 1)
        return result

    lengths = [randn(1)[0] for _ in range(3)]
    assert count(check(layer, arch, randn(1, K), randn(K), *weights(64, k=K), lengths)) == 2


@on("gfx1100")
def test_infinite_weights_stay_infinite(arch):
    x, gain, (matrix,) = randn(2, 72).abs(), randn(72).abs(), weights(32, k=72)
    matrix[5, -1] = torch.inf

    def layer(x, gain, matrix):
        return F.linear(rms_norm(x, gain), matrix)

    with recording() as launched, only_configs(lambda config: config.lanes == Lanes.MATRIX):
        result = ours(layer, arch, kernels="auto", blas="none")(x, gain, matrix)
    assert_one_launch(launched)
    assert torch.equal(result.isfinite(), layer(x, gain, matrix).isfinite())
    assert result[:, 5].isposinf().all()


@needs_clang
def test_the_row_and_the_first_weights_travel_together():
    def project(x, gain, *matrices):
        return [F.linear(rms_norm(x, gain), each) for each in matrices]

    shapes = (1, 2048), (2048,), (2048, 2048), (512, 2048), (512, 2048)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    with only_configs(lambda config: config.teams * config.num_warps == 4):  # one load for each
        kernel = inductor_rocm.explain(project, inputs, arch="gfx942").kernels[0]
    start = kernel.assembly.partition("s_waitcnt vmcnt")[0]
    assert "teams" in kernel.config
    assert start.count("global_load_dwordx4") > 8
    assert "s_cbranch" not in start
