"""Where the backward pass could not read the packed tensors again, it must not try."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, in_float64, on, ours, randn
from spellings import G, K, N, nibbles, pairs


def int4(packed, scale):
    return ((pairs(packed).unflatten(1, (G, -1)) - 8.0).to(scale.dtype) * scale[..., None]).flatten(
        1
    )


def writes_a_factor(x, packed, scale, up, down, _):
    output = F.linear(x, int4(packed, scale) + up @ down)
    up.mul_(0.25)
    return output


def writes_the_strength(x, packed, scale, up, down, strength):
    output = F.linear(x, int4(packed, scale) + (up @ down) * strength)
    strength.mul_(0.25)
    return output


def writes_under_a_view(x, packed, scale, *_):
    output = F.linear(x, int4(packed, scale.view(-1).diag_embed().diagonal().view(N, G)))
    output = output + F.linear(x, int4(packed, scale[:, None].diagonal(0, 1, 2).expand(N, G)))
    scale.mul_(4)
    return output


def gradient(model, x, *others):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(model(leaf, *others).sum(), leaf)


@on("gfx1100")
@pytest.mark.parametrize("model", [writes_a_factor, writes_the_strength, writes_under_a_view])
def test_the_forward_pass_changes_what_the_weights_were_made_of(arch, model):
    args = randn(3, K), *nibbles(), randn(N, 4), randn(4, K), randn(1).abs() + 1
    ways = (ours(model, arch), args), (model, args), (model, in_float64(args))
    assert_accurate(*(gradient(each, *map(torch.clone, own)) for each, own in ways))


@on("gfx1100")
@pytest.mark.parametrize("finish", [torch.positive, torch.tanh], ids=["read", "unread"])
def test_weights_that_were_loaded_under_inference_mode(arch, finish):
    def model(x, packed, scale):
        return F.linear(x, finish(int4(packed, scale)))

    x, stored = randn(3, K), nibbles()
    gradient(ours(model, arch), x, *stored)  # which must not be served from a cache below
    with torch.inference_mode():
        stored = [each.clone() for each in stored]
    torch.compiler.reset()
    assert_accurate(
        gradient(ours(model, arch), x, *stored),
        gradient(model, x, *stored),
        gradient(model, *in_float64([x, *stored])),
    )
