"""Checkpointed attention keeps the generator's state only if something in the graph draws."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, on, ours
from torch._functorch import partitioners
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from inductor_rocm.compat import inductor_fixes

aten = torch.ops.aten


def recomputed(function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    for node in module.graph.nodes:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return module


def on_a_gpu(dropout, *, by_name=False):
    def attend(q):
        efficient = aten._scaled_dot_product_efficient_attention
        if by_name:
            return efficient(q, q, q, None, True, dropout_p=dropout)[0]
        return efficient(q, q, q, None, True, dropout, True)[0]

    return attend


@pytest.mark.parametrize(
    ("function", "draws"),
    [
        (on_a_gpu(0.0), False),
        (on_a_gpu(0.0, by_name=True), False),
        (on_a_gpu(0.1), True),
        (on_a_gpu(1e-9, by_name=True), True),
        (lambda q: on_a_gpu(0.0)(q) * torch.rand_like(q), True),
        (lambda q: aten.native_dropout(on_a_gpu(0.0)(q), 0.5, True), True),
    ],
)
def test_only_a_graph_that_draws_keeps_the_state(function, draws):
    joint = recomputed(function, torch.empty(1, 2, 8, 16, device="meta"))
    with inductor_fixes.while_tracing():
        assert partitioners.has_recomputable_rng_ops(joint) is draws


@on("gfx1100")
def test_dropout_beside_checkpointed_attention_is_drawn_once(arch):
    def layer(q, x):
        return F.scaled_dot_product_attention(q, q, q), F.dropout(x.sin(), 0.5)

    q = torch.randn(1, 2, 16, 16, device=DEVICE, requires_grad=True)
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    heads, dropped = ours(lambda *a: checkpoint(layer, *a, use_reentrant=False), arch)(q, x)
    (heads.sum() + dropped.sum()).backward()
    assert 0 < dropped.count_nonzero() < 256
    assert torch.equal(x.grad != 0, dropped != 0)


@torch.library.custom_op("test::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noise(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(lambda x, dropout_p: torch.empty_like(x))


@on("gfx1100")
def test_a_custom_op_may_draw_without_dropout(arch):
    def step(x):
        return checkpoint(lambda x: x * noise(x.detach(), 0.0), x, use_reentrant=False)

    x = torch.ones(8, device=DEVICE, requires_grad=True)
    (result := ours(step, arch)(x)).sum().backward()
    assert torch.equal(x.grad, result.detach())
