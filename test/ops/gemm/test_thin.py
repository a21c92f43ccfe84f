"""A LoRA adapter's last matmul rides along with its layer's, in both passes."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches_eager, assert_trains_like_eager, on, ours, randn
from packed_helpers import sampled
from torch import nn

sweep = pytest.mark.sweep


class Adapted(nn.Module):
    def __init__(self, k, n, rank):
        super().__init__()
        self.base = nn.Linear(k, n)
        self.down, self.up = nn.Linear(k, rank, bias=False), nn.Linear(rank, n, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 1.5


class Two(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.one, self.other = (Adapted(8 * rank + 8, 8 * rank + 24, rank) for _ in range(2))

    def forward(self, x):
        return self.one(x).relu() * self.other(x)


def thin(launches):
    return [each.constants["THIN_RANK"] for each in launches if each.constants.get("THIN_RANK")]


@on("gfx1100", sweep=("gfx942", "gfx1030"))
@pytest.mark.parametrize("rank", [8, pytest.param(40, marks=sweep)])
def test_both_passes(arch, rank, launches):
    model = Two(rank).to(DEVICE).bfloat16()
    assert_trains_like_eager(ours(model, arch), model, randn(2, 35, 8 * rank + 8).bfloat16())
    assert thin(launches) == [rank] * 4


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("layers", [1, 3])
def test_the_adapters_first_matmul_does_not_take_the_layer_for_its_sibling(arch, layers, launches):
    """Neither has a bias, as in Llama, so one launch could compute both."""

    def project(x, weights):
        return [F.linear(x, w) + F.linear(F.linear(x, down), up) * 2 for w, down, up in weights]

    weights = [(randn(n, 136), randn(16, 136), randn(n, 16)) for n in (64, 32, 32)[:layers]]
    assert_matches_eager(ours(project, arch), project, randn(70, 136), weights)
    assert (thin(launches), len(launches)) == ([16] * layers, 1 + layers)


def operands(rows=70):
    return randn(rows, 136), randn(136, 40), randn(rows, 16), randn(16, 40), randn(rows, 40)


SUMS = {
    "thin first": lambda x, w, t, u, c: (t @ u * -2 + x @ w) + c,
    "far apart": lambda x, w, t, u, c: (x @ w + c) + (t.sin() @ u + c * c),
    "two thin ones": lambda x, w, t, u, c: x @ w + t @ u * 2 + t.cos() @ u * 3,
}
NEAR_MISSES = {
    "the layer is needed too": lambda x, w, t, u, c: ((y := x @ w) + t @ u * 2, y),
    "the adapter is needed too": lambda x, w, t, u, c: (x @ w + (y := t @ u * 2), y),
    "a part is needed too": lambda x, w, t, u, c: ((y := x @ w + c) + t @ u * 2, y),
    "a scaled layer": lambda x, w, t, u, c: x @ w * 2 + t @ u * 3,
    "a difference": lambda x, w, t, u, c: x @ w - t @ u,
    "a factor of the sum's": lambda x, w, t, u, c: torch.add(t @ u * 2, x @ w, alpha=3),
    "broadcast": lambda x, w, t, u, c: x[:1] @ w + t @ u * 2,
    "other shapes": lambda x, w, t, u, c: x @ w + (u.T @ t.T).view(70, 40) * 2,
}


@on(sweep=("gfx1100",))
@pytest.mark.parametrize("name", [*SUMS, *NEAR_MISSES])
def test_sums_and_near_misses(arch, name, launches):
    function = (SUMS | NEAR_MISSES)[name]
    args = [each.bfloat16() for each in operands()]
    assert_matches_eager(ours(function, arch), function, *args)
    assert len(thin(launches)) == (name in SUMS)


@on(sweep=("gfx1100",))
def test_an_input_that_changes_between_the_two(arch, launches):
    def function(x, w, t, u, c):
        y = x @ w
        x.mul_(2)
        return y + t @ u * 2, x

    args = operands()
    expected = function(*(each.float() for each in args))
    result = ours(function, arch)(*args)
    torch.testing.assert_close(result, expected, check_dtype=False, atol=0.05, rtol=2e-3)


@on(sweep=("gfx1100",))
def test_dynamic_rows(arch, launches):
    compiled = ours(SUMS["thin first"], arch)
    for rows in (70, 3, 130):
        args = operands(rows)
        for each in args[::2]:
            torch._dynamo.mark_dynamic(each, 0)
        assert_matches_eager(compiled, SUMS["thin first"], *args)
    assert thin(launches) == [16] * 3


@on("gfx1100")
def test_beside_packed_weights(arch, launches):
    weight, stored = sampled("int4", 40, 256)

    def layer(x, t, u):
        return F.linear(x, weight(*stored).to(x.dtype)) + t @ u * 2

    assert_matches_eager(ours(layer, arch), layer, randn(70, 256), *operands()[2:4])
    assert [each.template for each in launches] == ["packed_gemm"]


@pytest.mark.parametrize("fused_seconds", [1e-3, 3e-3])
def test_it_is_fused_only_where_that_was_faster(fused_seconds, rig, launches):
    rig.claimed_by_problem = lambda problem, _: fused_seconds if problem.thin else 1e-3
    assert_matches_eager(rig.compile(SUMS["thin first"]), SUMS["thin first"], *operands())
    assert bool(thin(launches)) == (fused_seconds < 2e-3)


@on(sweep=("gfx1100",))
def test_a_sum_in_fp16_keeps_its_order(arch, launches):
    assert_matches_eager(ours(SUMS["far apart"], arch), SUMS["far apart"], *operands())
    assert not thin(launches)
