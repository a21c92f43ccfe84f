"""Attention that is written out is read by its meaning, and a near miss stays as it is."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_readings import read, traced
from torch.utils.checkpoint import checkpoint

N = 4  # every axis has this length, so that no mix-up of axes is caught by a size
LOWEST = torch.finfo(torch.float32).min


def later():
    return torch.ones(N, N, dtype=torch.bool).triu(1)


def by_einsum(q, k, v, extra):
    scores = torch.einsum("bqhd,bkhd->bqkh", q, k) / math.sqrt(N)
    return torch.einsum("bqkh,bkhd->bqhd", scores.softmax(2), v)


def grouped_by_einsum(q, k, v, extra):
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.view(N, N, 2, 2, N), k[:, :, :2])
    weights = scores.masked_fill(later(), -math.inf).softmax(-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v[:, :, :2]).flatten(2, 3)


def grouped_by_broadcast(q, k, v, extra):
    scores = q.view(N, 2, 2, N, N) @ k[:, :2, None].mT + extra.view(2, 2, 1, 1) * torch.arange(N)
    return (scores.softmax(-1) @ v[:, :2, None]).flatten(1, 2)


def in_place(q, k, v, extra):
    scores = q @ k.mT
    scores *= 0.3
    scores += torch.arange(N) - torch.arange(N)[:, None]
    scores.masked_fill_(later(), LOWEST)
    return F.softmax(scores, -1) @ v


def as_bloom(q, k, v, extra):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = extra.detach().expand(N * N, 1, N).baddbmm(q, k.mT, beta=2, alpha=0.5)
    return torch.bmm(scores.view(N, N, N, N).softmax(-1).flatten(0, 1), v)


def by_hand(q, k, v, extra):
    scores = q @ k.mT
    powers = (scores - scores.max(-1, keepdim=True).values.detach()).exp()
    return powers / powers.sum(-1).unsqueeze(-1) @ v


def with_sinks(first=False, kept=None):
    def function(q, k, v, extra):
        parts = [(q @ k.mT).where(~later(), -math.inf), extra.view(N, 1, 1).expand(N, N, N, 1)]
        both = torch.cat(parts[::-1] if first else parts, -1)
        weights = (both - both.amax(-1, keepdim=True)).softmax(-1)
        return weights[..., kept or slice(first, first + N)] @ v

    return function


def with_sinks_by_hand(q, k, v, extra):
    scores, sinks = q @ k.mT, extra.view(1, N, 1, 1)
    peak = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    powers = (scores - peak).exp()
    return powers / (powers.sum(-1, keepdim=True) + (sinks - peak).exp()) @ v


def with_keys_changed_later(q, k, v, extra):
    k = k.detach().clone()
    weights = (q.detach() @ k.mT).softmax(-1)
    k.zero_()
    return weights @ v


def with_everything_changed_later(q, k, v, extra):
    length, k = torch.tensor(1) + (extra[0] > 9), k[:, :2] * 1
    scores = q @ k.repeat_interleave(2, 1).mT
    is_seen = torch.arange(N) <= torch.arange(N)[:, None] + length
    out = scores.where(is_seen, -math.inf).softmax(-1) @ v[:, :2].repeat_interleave(2, 1)
    length += 1
    return out.mul_(2).add_(k.zero_().sum())


def with_a_constant_tensor(q, k, v, extra):
    scores = q @ k.mT / torch.sqrt(torch.tensor(N, dtype=torch.float32))
    return torch.where(torch.ones(N, N).tril() == 0, torch.tensor(-1e9), scores).softmax(-1) @ v


def around(change):
    return lambda q, k, v, extra: change(q @ k.mT, extra) @ v


SPELLINGS = {
    "einsum": by_einsum,
    "grouped by einsum": grouped_by_einsum,
    "grouped by broadcast": grouped_by_broadcast,
    "in place": in_place,
    "baddbmm": as_bloom,
    "by hand": by_hand,
    "logsumexp": around(lambda s, _: (s - s.logsumexp(-1, keepdim=True)).exp()),
    "transposed": lambda q, k, v, _: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "two axes": lambda q, k, v, _: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    "one KV head": lambda q, k, v, _: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "capped": around(lambda s, _: (-2 * (s / 3).tanh()).masked_fill(later(), -1e9).softmax(-1)),
    "a small fill": around(lambda s, _: (s.masked_fill(later(), -1.0) / 2).softmax(-1)),
    "blind rows": around(lambda s, _: s.masked_fill(~later(), LOWEST).softmax(-1)),
    "a trained bias": around(lambda s, x: ((s - x[:, None] * x) * 0.5).softmax(-1)),
    "a trained temperature": around(lambda s, x: (s * x.view(N, 1, 1)).softmax(-1)),
    "sinks": with_sinks(),
    "sinks first": with_sinks(first=True),
    "sinks by hand": with_sinks_by_hand,
    "changed later": with_everything_changed_later,
    "constant tensors": with_a_constant_tensor,
    "masks made like the scores": around(
        lambda s, _: s.masked_fill(
            (torch.ones_like(s).tril() == 0).expand_as(s), s.new_full((), -1e9)
        ).softmax(-1)
    ),
    "checkpointed": lambda *inputs: checkpoint(in_place, *inputs, use_reentrant=False),
}
NEAR_MISSES = {
    "softmax over the queries": around(lambda s, _: s.softmax(-2)),
    "softmax over the heads": around(lambda s, _: s.softmax(1)),
    "softmax over two axes": around(lambda s, _: s.flatten(2).softmax(-1).view_as(s)),
    "weights transposed": around(lambda s, _: s.softmax(-1).mT),
    "heads and queries swapped": around(lambda s, _: s.softmax(-1).transpose(1, 2)),
    "one row of weights": around(lambda s, _: s.softmax(-1)[:, :, :1].expand_as(s)),
    "masked afterwards": around(lambda s, _: s.softmax(-1).masked_fill(later(), 0)),
    "scaled by key": around(lambda s, x: (s * x).softmax(-1)),
    "capped after a bias": around(lambda s, _: (s + torch.arange(N)).tanh().softmax(-1)),
    "capped twice": around(lambda s, _: s.tanh().tanh().softmax(-1)),
    "squared": around(lambda s, _: (s * s).softmax(-1)),
    "detached": around(lambda s, _: s.detach().softmax(-1)),
    "shifted by column": around(lambda s, _: (s - s.amax(-2, keepdim=True)).softmax(-1)),
    "shifted without its axis": around(lambda s, _: (s - s[0].amax(-1)).softmax(-1)),
    "summed by column": around(
        lambda s, _: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-2, keepdim=True)
    ),
    "the wrong weight dropped": with_sinks(kept=slice(1, None)),
    "weights used twice": lambda q, k, v, _: (w := (q @ k.mT).softmax(-1)) @ v + w,
}
RIGHT_EITHER_WAY = {
    "keys changed later": with_keys_changed_later,
    "added to itself": around(lambda s, _: (s + s.mT).softmax(-1)),
}


def inputs(trains=True):
    return [x.requires_grad_(trains) for x in (*torch.randn(3, N, N, N, N), torch.randn(N))]


def using_all(function):
    return lambda *given: function(*given) + 0 * sum(x.sum() for x in given)


def cases(table, *main):
    return [pytest.param(name, marks=[pytest.mark.sweep] * (name not in main)) for name in table]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "name", cases(SPELLINGS, "grouped by einsum", "in place", "sinks", "capped")
)
def test_a_spelling_is_read(name, dynamic):
    (reading,) = read(using_all(SPELLINGS[name]), *inputs(), dynamic=dynamic)
    assert reading.has_sinks == name.startswith("sinks")
    assert reading.kv_heads <= (2 if name.startswith("grouped") else N * N)


@pytest.mark.parametrize(
    "name", cases(NEAR_MISSES, "weights transposed", "detached", "the wrong weight dropped")
)
def test_a_near_miss_is_not(name):
    assert not read(using_all(NEAR_MISSES[name]), *inputs())


@pytest.mark.sweep
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", RIGHT_EITHER_WAY)
def test_an_odd_case_keeps_its_meaning(name, trains):
    assert len(read(using_all(RIGHT_EITHER_WAY[name]), *inputs(trains))) <= 1


@pytest.mark.parametrize("scope", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_is_read_in_any_mode(scope):
    if scope is torch.inference_mode and torch.__version__ < "2.12":
        pytest.skip("this PyTorch cannot trace a view of an input in that mode")

    def function(*given):
        with scope():
            return SPELLINGS["capped"](*given)

    compiled, readings = traced(function)
    given = inputs(trains=False)
    torch.testing.assert_close(compiled(*given), function(*given), atol=0.05, rtol=0)
    assert [each.formula.cap for each in readings] == [2]


@pytest.mark.sweep
def test_reading_fixes_no_dynamic_size():
    def function(image):
        x = image.flatten(2, 3)
        scores = x @ x.mT / math.sqrt(x.size(3)) / x.size(2)
        return scores.softmax(-1) @ x + F.scaled_dot_product_attention(x, x, x)

    compiled, readings = traced(function)
    for size in ((3, 5), (6, 7)):
        image = torch.randn(1, 2, *size, 4)
        torch._dynamo.mark_dynamic(image, (2, 3))
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(image), function(image))
    assert len(readings) == 2


@pytest.mark.sweep
@torch._inductor.config.patch(fallback_random=True)
def test_dropout_stays_as_it_is_where_eagers_draws_are_asked_for():
    compiled, readings = traced(around(lambda s, _: F.dropout(s.softmax(-1))))
    assert compiled(*inputs()).shape == (N, N, N, N)
    assert not readings
