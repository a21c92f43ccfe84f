"""Unusual ways to call attention that work in eager."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from attention_helpers import TRAINING, assert_like_eager, by_math, qkv, sdpa, templates, tiled
from harness import assert_accurate, in_float64, on, ours, randn
from torch import nn

import inductor_rocm
from inductor_rocm.compat import sdpa as compat
from inductor_rocm.compat.settings import allowing_tf32
from inductor_rocm.heuristics.targets import MIB


@pytest.fixture(autouse=True)
def _small_tiles():
    with tiled(16, 16):
        yield


@on(sweep=["gfx90a"])
@pytest.mark.parametrize("at_first", [False, True])
def test_the_precision_may_change_before_the_backward_pass(arch, at_first, launches):
    inputs = qkv(queries=20, width=16, dtype=torch.float32)
    with allowing_tf32(at_first):
        out = ours(lambda *x: sdpa(*x), arch)(*inputs)
    with allowing_tf32(not at_first):
        gradients = torch.autograd.grad(out.sum(), inputs)
    expected = torch.autograd.grad(sdpa(*inputs).sum(), inputs)
    torch.testing.assert_close(gradients, expected, atol=2e-2, rtol=0)  # tf32's rounding
    assert templates(launches) == TRAINING


@on("gfx942")
def test_a_dynamic_head_size_becomes_a_constant(arch, launches, monkeypatch):
    """cuDNN's checks, unlike the CPU's, do not tie the keys' width to the queries'."""
    monkeypatch.setattr(compat, "dry_run", lambda call: ("", call.query))
    graph = torch.fx.symbolic_trace(lambda q, k, v: (sdpa(q, k, v),))
    opaque = torch.compiler.allow_in_graph(
        lambda *x: graph(*x)[0] if compat._override.get() else x[0] + 0
    )
    inputs = qkv(queries=20, width=16, trains=False)
    for tensor in inputs:
        torch._dynamo.maybe_mark_dynamic(tensor, 3)
    assert_like_eager(ours(lambda *x: opaque(*x), arch), sdpa, *inputs)
    assert [launch.template for launch in launches] == ["attention"]
    assert "ks0" not in launches[0].source


@on(sweep=["gfx942"])
def test_forward_mode_derivatives(arch, launches):
    def function(x, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, tangent)
            return forward_ad.unpack_dual(sdpa(dual, dual, dual) + dual).tangent

    inputs = [randn(1, 2, 16, 16, dtype=torch.float32) for _ in range(2)]
    result = by_math(ours(function, arch))(*inputs)
    torch.testing.assert_close(result, by_math(function)(*inputs), atol=1e-4, rtol=0)


@on(sweep=["gfx942"])
def test_a_gradient_can_be_differentiated(arch, launches):
    def penalty(q, k, v):
        out = sdpa(2 * q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out.square().sum(), q, create_graph=True)[0]

    inputs = qkv(heads=4, kv_heads=2, queries=20, width=16, dtype=torch.float32)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        loss = ours(lambda *x: penalty(*x).square().sum(), arch)(*inputs)
    expected = torch.autograd.grad(by_math(penalty)(*inputs).square().sum(), inputs)
    for gradient, right in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
        assert (gradient - right).abs().max() < 1e-4 * right.abs().max()


@on(sweep=["gfx942"])
def test_another_backend_can_run_the_backward_pass(arch, launches):
    inputs = [*qkv(heads=4, kv_heads=2, queries=20, width=16), randn(20, 20).requires_grad_()]
    inputs[3].data[3] = -torch.inf
    compiled = ours(lambda *x: sdpa(*x, dropout_p=0.25, enable_gqa=True), arch)
    torch.manual_seed(1)
    expected = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    torch.manual_seed(1)
    loss = compiled(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([x.grad for x in inputs], [*expected], atol=1e-2, rtol=1e-2)


@on(sweep=["gfx942"])
def test_a_view_of_a_three_dimensional_output(arch, launches):
    def function(x):
        out = sdpa(*[x.transpose(0, 1)] * 3)
        return out.view(3, -1) if out.is_contiguous() else out.transpose(0, 1).view(20, -1)

    x = randn(20, 3, 16)
    torch.testing.assert_close(ours(function, arch)(x), function(x), atol=4e-3, rtol=0)
    assert templates(launches) == ["attention"]


@on(sweep=["gfx1101"])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_an_expanded_mask_is_trained(arch, where, launches):
    def function(q, k, v, mask):
        return sdpa(q, k, v, mask.expand(1, 2, 20, 20))

    mask = randn(20) if where == "inside" else randn(20).expand(1, 2, 20, 20)
    inputs = *qkv(queries=20, width=16), mask.requires_grad_()
    assert_like_eager(ours(function, arch), function, *inputs)
    assert templates(launches) == TRAINING


@on(sweep=["gfx1101"])
def test_a_transposed_mask_is_read_as_it_was_tuned(arch, launches):
    def function(q, k, v, mask):
        return sdpa(q, k, v, mask.mT)

    inputs = *qkv(queries=20, width=16, trains=False), randn(20, 20)
    assert_accurate(ours(function, arch)(*inputs), function(*inputs), function(*in_float64(inputs)))
    (masks,) = [line for line in launches[-1].source.splitlines() if "masks = " in line]
    assert masks.endswith("tl.cast(1, INDEX_DTYPE))")


@pytest.mark.sweep
def test_an_expanded_bias_takes_linear_memory():
    with torch.device("meta"):
        q, bias = torch.empty(2, 8, 4096, 16).half(), torch.empty(4096).half().requires_grad_()
    report = inductor_rocm.explain(
        lambda q, bias: sdpa(q, q, q, bias.expand(2, 8, 4096, 4096)),
        (q, bias),
        None,
        True,
        "gfx942",
    )
    assert report.peak_bytes < 64 * MIB  # the scores would take 512 MiB
    assert not report.notes


@pytest.mark.sweep
@pytest.mark.parametrize("is_by_head", [False, True])
def test_the_report_says_when_a_mask_is_stored_for_each_head(is_by_head):
    """The module merges its two masks into one for each head. We keep one slice, if all agree."""
    module, x = nn.MultiheadAttention(32, 2).half(), torch.empty(16, 2, 32).half()
    by_score = torch.ones((4, 16, 16) if is_by_head else (16, 16)) > 0
    masks = {"attn_mask": by_score, "key_padding_mask": torch.ones(2, 16) > 0}
    report = inductor_rocm.explain(
        module, (x, x, x), {"need_weights": None, **masks}, arch="gfx942"
    )
    assert ["for each head" in note for note in report.notes] == [True] * is_by_head
