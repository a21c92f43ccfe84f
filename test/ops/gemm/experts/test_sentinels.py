"""A mask for `ids >= E` is dropped only where no id can reach `E`."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, forced, on, ours, randn

from inductor_rocm.ops.gemm.experts import rewrite, sentinels

E = 3


def top(scores):
    return scores.topk(2).indices


def masked(y, ids, least=E):
    return y.masked_fill(ids >= least, 7)


# Each has a value for each of two slots, and the scores of E experts, for five tokens.
EMPTY = {
    "plain": lambda y, s: masked(y * 2, top(s)),
    "sorted": lambda y, s: masked(y.flatten() * 2, top(s).flatten().sort(stable=True).values),
    "broadcast": lambda y, s: masked(y[..., None] * s[0], top(s)[..., None]),
    "another axis": lambda y, s: masked(y.view(2, 5) * 2, s.view(E, 5).topk(2, 0).indices),
}
NEAR_MISSES = {
    "the last expert": lambda y, s: masked(y * 2, top(s), E - 1),
    "a longer axis": lambda y, s: masked(s[:2] * 2, s.topk(2, 0).indices),
    "scores": lambda y, s: masked(y * 2, s.topk(2).values),
    "a sort's order": lambda y, s: masked(y.flatten() * 2, top(s).flatten().sort(stable=True)[1]),
    "changed ids": lambda y, s: masked(y * 2, top(s).add_(1)),
    "the other branch": lambda y, s: torch.where(top(s) >= E, y * 2, 7),
    "a wider result": lambda y, s: masked(y[0] * 2, top(s)),
    "another dtype": lambda y, s: torch.where(top(s) >= E, y, y.long()),
    "an input": lambda y, s: masked(y, top(s)),
    "a view of an input": lambda y, s: masked(y.view(10), top(s).flatten()),
    "another output": lambda y, s: (masked(z := y * 2, top(s)), z),
}


def inputs(experts=E):
    """The last token prefers the last expert, and has the best scores."""
    scores = torch.arange(5.0 * experts, device=DEVICE).view(5, experts)
    return randn(5, 2, dtype=torch.float32), scores


def count_masks(graph):
    return len(graph.find_nodes(op="call_function", target=torch.ops.aten.where.self))


@pytest.fixture
def dropped():
    """How many masks each compile has dropped."""
    counts = []

    def counting(graph):
        before = count_masks(graph)
        sentinels.drop_empty_masks(graph)
        counts.append(before - count_masks(graph))

    with forced(), mock.patch.object(rewrite, "drop_empty_masks", counting):
        yield counts


def assert_like_eager(compiled, function, *args):
    """No two of the outputs and the inputs share their memory, as none do in eager PyTorch."""
    result = compiled(*args)
    torch.testing.assert_close(result, function(*args), rtol=0, atol=0)
    tensors = [*args, *(result if isinstance(result, tuple) else [result])]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


@on("gfx1100")
@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_mask_is_dropped(arch, name, dropped):
    assert_like_eager(ours(EMPTY[name], arch), EMPTY[name], *inputs())
    assert dropped == [1]


@on("gfx1100")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(arch, name, dropped):
    assert_like_eager(ours(NEAR_MISSES[name], arch), NEAR_MISSES[name], *inputs())
    assert dropped == [0]


@on("gfx1100")
def test_a_number_of_experts_that_changes(arch, dropped):
    compiled = ours(EMPTY["plain"], arch, dynamic=True)
    for experts in (E, E + 1):
        assert_like_eager(compiled, EMPTY["plain"], *inputs(experts))
    assert not any(dropped)


@on("gfx1100")
def test_training(arch, dropped):
    def layer(y, scores):
        return masked(y * 2, top(scores)) * y

    y, scores = inputs()
    y.requires_grad_()
    runs = ours(layer, arch), layer
    torch.testing.assert_close(*(torch.autograd.grad(f(y, scores).sum(), y) for f in runs))
    assert dropped == [2]
