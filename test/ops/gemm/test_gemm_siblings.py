"""Projections of one input share a launch."""

import random
from unittest import mock

import pytest
import torch
from harness import (
    DEVICE,
    assert_accurate,
    assert_matches_eager,
    assert_trains_like_eager,
    forced,
    in_float64,
    on,
    ours,
    randn,
    strided,
)
from test_gemm_quantized import int8

import inductor_rocm
from inductor_rocm.ops.gemm import lookahead

LINEAR = torch.nn.functional.linear


def siblings(launches):
    return [gemm.constants["SIBLINGS"] for gemm in launches.gemms]


def projections(x, weights, biases):
    return [LINEAR(x, *pair) for pair in zip(weights, biases, strict=True)]


@on("gfx1100", "gfx1201", "gfx942", sweep=("gfx1151", "gfx90a", "gfx950"))
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 10))]
)
def test_any_widths_in_one_launch(arch, seed, launches):
    rng = random.Random(f"siblings {arch} {seed}")
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
    m, k = rng.choice([1, 2, 16, 37]), rng.choice([17, 64, 300])
    widths = rng.choices([2, 16, 33, 64, 100], k=rng.choice([2, 3, 4]))
    by_columns = rng.random() < 0.3
    weights = [
        randn(k, n, dtype=dtype).T if by_columns else randn(n, k, dtype=dtype) for n in widths
    ]
    biases = [strided(rng, (n,), dtype) if seed % 2 else None for n in widths]
    with forced(split_k=rng.choice([1, 1, 3]), xcds=rng.choice([1, 8]), grouped=True):
        x = strided(rng, (m, k), dtype)
        assert_matches_eager(ours(projections, arch), projections, x, weights, biases)
    assert siblings(launches) == [len(widths) - 1]


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(64, n) for n in (64, 32, 32))

    def forward(self, x):
        q = self.q(x).tanh()
        return q * torch.cat([self.k(x), self.v(x).sin()], -1)


@on("gfx1100")
def test_the_weights_are_not_copied_and_may_be_replaced(arch, launches):
    model = Attention().to(randn(1))
    compiled, x = ours(model, arch), randn(2, 3, 64)
    with torch.no_grad():
        assert_matches_eager(compiled, model, x)
        model.k.weight = torch.nn.Parameter(randn(32, 64))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_matches_eager(compiled, model, x)
    assert siblings(launches) == [2, 2]
    assert {p.data_ptr() for p in model.parameters()} <= set(launches.gemms[1].addresses)


@on("gfx942")
def test_training(arch, launches):
    model = Attention().to(randn(1))
    assert_trains_like_eager(ours(model, arch), model, randn(2, 10, 64))
    assert siblings(launches)[0] == 2


@on("gfx1201")
def test_an_epilogue_waits_for_every_sibling(arch, launches):
    def gated(x, gate, up):
        return torch.nn.functional.silu(y := LINEAR(x, gate)) * LINEAR(x, up), y

    with forced(grouped=True):
        assert_matches_eager(ours(gated, arch), gated, randn(20, 64), randn(48, 64), randn(48, 64))
    assert [launch.template for launch in launches] == ["gemm", None]


@on("gfx942")
def test_slices_of_one_weight_with_a_dynamic_batch(arch, launches):
    def packed(x, weight, bias):
        return projections(x, weight.chunk(3), bias.chunk(3))

    compiled, weight, bias = ours(packed, arch), randn(96, 64), randn(96)
    for length in (5, 40):
        x = randn(2, length, 64)
        torch._dynamo.mark_dynamic(x, 1)
        assert_matches_eager(compiled, packed, x, weight, bias)
    assert siblings(launches) == [2, 2]


@on("gfx1100")
def test_int8_weights_keep_their_own_scales(arch, launches):
    def quantized(x, weights, scales):
        return [LINEAR(x, w.to(x.dtype) * s) for w, s in zip(weights, scales, strict=True)]

    args = randn(4, 128), [int8(n, 128) for n in (40, 16)], [randn(n, 1) / 64 for n in (40, 16)]
    assert_matches_eager(ours(quantized, arch), quantized, *args)
    assert [(each.template, each.constants["SIBLINGS"]) for each in launches] == [
        ("packed_gemm", 1)
    ]


@on("gfx1100")
def test_what_only_looks_like_a_sibling_is_left_alone(arch, launches):
    def lookalikes(x, w, bias):
        first = LINEAR(x, w)
        return (
            LINEAR(x, w * first[0, 0]),  # its weights need the first result
            LINEAR(x.view(4, 32), w[:, :32]),  # the same memory as another matrix
            torch.addmm(bias, x, w.T, alpha=2),
        )

    assert_matches_eager(ours(lookalikes, arch), lookalikes, randn(2, 64), randn(24, 64), randn(24))
    assert siblings(launches) == [0] * 4


@torch.library.custom_op("inductor_rocm_test::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


@on("gfx1100")
@pytest.mark.parametrize("written", ["input", "weights"])
def test_no_sibling_runs_ahead_of_a_write_to_its_operands(arch, written, launches):
    def interrupted(x, q, k, v):
        before = LINEAR(x, q), LINEAR(x, k)
        negate_(x if written == "input" else v)
        return *before, LINEAR(x, v)

    args = [randn(8, 32), *(randn(24, 32) for _ in "qkv")]
    with forced(grouped=True):
        result = ours(interrupted, arch)(*(arg.clone() for arg in args))
    reference = interrupted(*in_float64(args))
    assert_accurate(result, interrupted(*args), reference)
    assert siblings(launches) == [1, 0]


@on("gfx1100")
@pytest.mark.parametrize("written", ["cache", "input"])
def test_a_sibling_runs_ahead_of_a_rolled_cache_only(arch, written, launches):
    def sliding(x, cache, order, q, k, v):
        x = x[order]
        before = LINEAR(x, q), LINEAR(x, k)
        rolled = x if written == "input" else cache[order]
        rolled[order[:1]] = before[1][:1]
        return *before, rolled, LINEAR(x, v)

    rows = [randn(8, 32), randn(8, 32), torch.arange(8, device=DEVICE).roll(1)]
    with forced(grouped=True):
        assert_matches_eager(ours(sliding, arch), sliding, *rows, *(randn(32, 32) for _ in "qkv"))
    assert (siblings(launches) == [2]) == (written == "cache")


@on("gfx1100")
def test_a_slice_of_an_unknown_size_waits_for_its_turn(arch, launches):
    def sliced(x, first, second):
        return LINEAR(x, first), LINEAR(x, second[:8])

    args = randn(8, 32), randn(24, 32), randn(40, 32)
    torch._dynamo.decorators.mark_unbacked(args[2], 0)
    with forced(grouped=True):
        assert_matches_eager(ours(sliced, arch), sliced, *args)
    assert siblings(launches) == [0, 0]


def test_products_that_each_fill_the_chip_stay_apart():
    def templates(rows):
        x, *weights = (
            torch.empty(n, 4096, dtype=torch.half, device="meta") for n in (rows, 14336, 14336)
        )
        report = inductor_rocm.explain(projections, (x, weights, [None, None]), arch="gfx1100")
        return [kernel.config["siblings"] for kernel in report.kernels if kernel.template]

    assert set(templates(16384)) == {0}


@pytest.mark.skipif("config.option.look_ahead", reason="the guesses read the matmuls too")
def test_many_readers_of_one_input_are_each_read_a_few_times(launches):
    x, weights = randn(16, 64), [randn(32, 64) for _ in range(42)]
    with mock.patch.object(lookahead, "read", wraps=lookahead.read) as read, forced(grouped=True):
        assert_matches_eager(ours(projections, "gfx1100"), projections, x, weights, [None] * 42)
    assert siblings(launches) == [3] * 10 + [1]
    assert read.call_count <= 2 * len(weights)
