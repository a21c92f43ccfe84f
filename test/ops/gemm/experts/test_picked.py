"""`bmm(W[ids], x)` reads each expert where it lies."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, assert_accurate, assert_matches_eager, on, ours, randn, trapping
from packed_helpers import sampled
from test_grouped import ends_of, experts_launches

from inductor_rocm.ops.gemm.packed.formats import FORMATS

sweep = pytest.mark.sweep
E, N, K = 5, 24, 40

# Each has the weights, the tokens' rows, and two experts for each token.
SPELLINGS = {
    "on the left": lambda w, x, ids: torch.bmm(w[ids[:, 0]], x[..., None]),
    "einsum": lambda w, x, ids: torch.einsum("ti,taoi->tao", x, w[ids]),
    "transposed": lambda w, x, ids: x[:, None] @ w.mT[ids[:, 0]],
    "one row for each": lambda w, x, ids: torch.einsum(
        "tao,taoi->tai", x[:, None, :N] * ids[..., None], w[ids]
    ),
    "several rows": lambda w, x, ids: x.view(1, 3, K).expand(3, 3, K) @ w[ids[:, 1]].mT,
    "repeated": lambda w, x, ids: w[ids.flatten()] @ x.repeat_interleave(2, 0)[..., None],
}
NEAR_MISSES = {
    "a part of each": lambda w, x, ids: w[ids[:, 0]][:, 1:] @ x[..., None],
    "another axis": lambda w, x, ids: w[:, ids[:, 0]].transpose(0, 1) @ x[..., None],
    "other slots": lambda w, x, ids: w[ids.flatten()][::2] @ x[..., None],
    "slots in another order": lambda w, x, ids: w[ids].transpose(0, 1) @ x[..., None],
    "another shape": lambda w, x, ids: w[ids[:, 0]].view(3, K, N) @ x[:, :N, None],
    "changed": lambda w, x, ids: w[ids[:, 0]].mul_(2) @ x[..., None],
}


def some(names):
    return [pytest.param(x, marks=[sweep] * (at > 1)) for at, x in enumerate(names)]


def inputs():
    return randn(E, N, K), randn(3, K), torch.tensor([[4, 0], [-1, 2], [2, 1]], device=DEVICE)


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("name", some(SPELLINGS))
def test_spellings(arch, name, launches):
    assert_matches_eager(ours(SPELLINGS[name], arch), SPELLINGS[name], *inputs())
    assert (len(experts_launches(launches)), len(launches.gemms)) == (1, 0)


@on("gfx1100")
def test_lanes_past_the_last_index_are_not_checked(arch, launches):
    def layer(w, x, ids):
        return w[ids[:, 0] - 9] @ x[..., None]

    w, x, ids = inputs()
    assert_matches_eager(ours(layer, arch), layer, w, x, ids + 9)
    assert experts_launches(launches)


@on("gfx1100")
@pytest.mark.parametrize("name", some(NEAR_MISSES))
def test_near_misses(arch, name, launches):
    assert_matches_eager(ours(NEAR_MISSES[name], arch), NEAR_MISSES[name], *inputs())
    assert not experts_launches(launches)


@on(sweep=("gfx1100",))
def test_a_bias_that_is_added_after_a_later_matmul(arch, launches):
    def layer(w, x, ids):
        gate, up = (torch.einsum("ti,taoi->tao", x, each[ids]) for each in (w, w.flip(0)))
        return (gate + w[:, :, 0][ids]) * up

    assert_matches_eager(ours(layer, arch), layer, *inputs())
    assert len(experts_launches(launches)) == 2


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the process's use of a GPU")
@on("gfx1100")
@pytest.mark.parametrize(
    "bad", [E, pytest.param(-E - 1, marks=sweep), pytest.param(2**32, marks=sweep)]
)
def test_an_expert_out_of_range_gives_an_error(arch, bad):
    w, x, ids = inputs()
    ids[1, 0] = bad
    with trapping("expert's index is out of range"):
        ours(SPELLINGS["on the left"], arch)(w, x, ids)


# From the scores of each of two tokens, the indices and whether a kernel has to check them.
ROUTERS = {
    "topk": (lambda s: s[0].topk(3).indices, False),
    "clamped": (lambda s: s[:1].softmax(-1).topk(3).indices.flatten().clamp(0, E - 1), False),
    "fewer scores": (lambda s: s[0, :4].argsort()[:3].int(), False),
    "clamped tighter": (lambda s: s[0].topk(3).indices.clamp(1, E - 2), True),
    "a later part": (lambda s: s[0].argsort()[1:4], True),
    "every other": (lambda s: s[0].argsort()[::2], True),
    "the second token": (lambda s: s.topk(3).indices[1], True),
    "along the tokens": (lambda s: s.argsort(0)[1, :3], True),
    "negated": (lambda s: -s[0].topk(3).indices, True),
    "changed in place": (
        lambda s: s[0].topk(3).indices.index_fill_(0, s.new_ones(1).long(), 2),
        True,
    ),
    "more scores": (lambda s: F.pad(s[0], (0, 3), value=-99).topk(3).indices, True),
}


@on("gfx1100")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[sweep] * (at not in (1, 3))) for at, x in enumerate(ROUTERS)]
)
def test_one_tokens_best_experts_need_no_check(arch, name, launches):
    route, is_checked = ROUTERS[name]

    def layer(weights, x, scores):
        return weights[route(scores)] @ x

    scores = torch.randperm(2 * E, device=DEVICE).float().view(2, E)
    assert_matches_eager(ours(layer, arch), layer, randn(E, N, K), randn(3, K, 1), scores)
    assert len(experts_launches(launches)) == 1
    assert any("index is out of range" in each.source for each in launches) == is_checked


@on(sweep=("gfx1100",))
def test_a_sort_of_dynamic_length_is_checked(arch, launches):
    def layer(weights, x, scores):
        return weights[scores.argsort()[:3]] @ x

    torch._dynamo.mark_dynamic(scores := randn(E), 0, min=4, max=E + 1)
    assert_matches_eager(ours(layer, arch), layer, randn(E, N, K), randn(3, K, 1), scores)
    assert any("index is out of range" in each.source for each in launches)


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[sweep] * ((name, way) != ("mxfp4", "grouped")))
        for name in FORMATS
        for way in ("grouped", "picked", "picked first")
    ],
)
def test_packed_experts(arch, name, way, launches):
    formats = [sampled(name, 128, 256, torch.bfloat16) for _ in range(3)]
    dequantise, stacks = (
        formats[0][0],
        [*map(torch.stack, zip(*(x[1] for x in formats), strict=True))],
    )
    exact = torch.stack([dequantise(*each[1]) for each in formats])
    x = randn(8, 256, dtype=torch.bfloat16) / (16 * exact.float().std().item())
    ids = torch.tensor([0, 0, 0, 2, 2, 2, 2, 2], device=DEVICE)

    def gate(y):
        return F.silu(y[:, ::2]) * y[:, 1::2]

    def layer(x, ids, ends, *stacks):
        stacks = [each[ids] for each in stacks] if way == "picked first" else stacks
        weights = torch.vmap(dequantise)(*stacks)
        if way == "grouped":
            return gate(torch._grouped_mm(x, weights.mT, ends))
        return gate(((weights[ids] if way == "picked" else weights) @ x[..., None])[..., 0])

    result = ours(layer, arch)(x, ids, ends_of(3, 0, 5), *stacks)
    wide = gate((exact[ids].double() @ x.double()[..., None])[..., 0])
    assert_accurate(result, gate((exact[ids] @ x[..., None])[..., 0]), wide)
    (launch,) = experts_launches(launches)
    assert launch.constants["EXPERT_STEPS"]
    assert len(launches) == 2
