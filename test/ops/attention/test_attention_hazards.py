"""Writes in place and extreme numbers, which a formula or a saved tensor could get wrong."""

import math
import sys

import pytest
import torch
from harness import DEVICE, assert_accurate, assert_matches_eager, in_float64, on, ours, randn
from torch.nn.functional import scaled_dot_product_attention as sdpa

sweep = pytest.mark.sweep


def qkv(queries, keys, dtype=torch.half):
    return [randn(1, 1, length, 16, dtype=dtype) for length in (queries, keys, keys)]


def assert_ours(launches):
    assert any(each.template == "attention" for each in launches)


def advancing(q, k, v, position):
    places = torch.arange(20, device=DEVICE)
    out = sdpa(q, k, v, attn_mask=places <= places[:, None] + position)
    position += 5
    return out


def written_out(q, k, v, position):
    return (q @ k.mT * 0.25).softmax(-1) @ v


@on("gfx1100")
@pytest.mark.parametrize("function", [written_out, pytest.param(advancing, marks=sweep)])
def test_later_writes_leave_the_gradients_alone(arch, function, launches):
    def gradients(each, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = each(*inputs, torch.tensor(1, device=DEVICE))
        out = out.add_(3) if function is written_out else out
        return torch.autograd.grad(out.sum(), inputs)

    inputs = qkv(20, 20)
    result, eager = gradients(ours(function, arch), inputs), gradients(function, inputs)
    assert_accurate(result, eager, gradients(function, in_float64(inputs)))
    assert_ours(launches)


@on("gfx1100")
@pytest.mark.parametrize("held", [torch.tensor, pytest.param(int, marks=sweep)])
def test_a_window_with_no_limit(arch, held, launches):
    def attend(q, k, v, window):
        distance = (places := torch.arange(20, device=DEVICE)) - places[:, None]
        return sdpa(q, k, v, attn_mask=(distance <= window) & (distance >= -3))

    with torch.device(DEVICE):
        assert_matches_eager(ours(attend, arch), attend, *qkv(20, 20), held(sys.maxsize))
    assert_ours(launches)


@on(sweep=("gfx1100",))
def test_a_cache_that_is_divided_by_its_scales(arch, launches):
    def attend(q, k, v, scales):
        return sdpa(q, k.to(q.dtype) / scales, v.to(q.dtype) / scales)

    k, v = torch.randint(-100, 100, (2, 1, 1, 20, 16), dtype=torch.int8, device=DEVICE)
    assert_matches_eager(ours(attend, arch), attend, qkv(1, 1)[0], k, v, randn(20, 1).abs() + 50)
    assert_ours(launches)


@on(sweep=("gfx1100",))
def test_a_fill_that_replaces_a_stored_mask(arch, launches):
    def attend(q, k, v, mask):
        is_late = torch.arange(520, device=DEVICE) >= 400
        return (q @ k.mT * 0.25 + mask).masked_fill(is_late, 0).softmax(-1) @ v

    mask = randn(4, 520) * 0
    mask[:, 40:] = -math.inf
    assert_matches_eager(ours(attend, arch), attend, *qkv(4, 520), mask)
    assert_ours(launches)


@on(sweep=("gfx1100",))
def test_scores_with_a_wider_output(arch, launches):
    def attend(q, k, v):
        return torch.bmm(q, k.mT, out_dtype=torch.float32).softmax(-1).half() @ v

    q, k, v = (each[0] for each in qkv(16, 16))
    exact = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    eager = (q.float() @ k.float().mT).softmax(-1).half() @ v
    assert_accurate(ours(attend, arch)(q, k, v), eager, exact)
