"""The caller changes an output in place between the forward pass and the backward pass."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, in_float64, on, ours
from loss_helpers import head_inputs, in_small_chunks, widened
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.utils.checkpoint import checkpoint

import inductor_rocm
from inductor_rocm.compat.inductor_fixes import saved_outputs

pytestmark = pytest.mark.usefixtures("launches")


def loss_of(logits, labels):
    return F.cross_entropy(widened(logits.flatten(0, 1)), labels.flatten())


def with_logits(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)
    return loss_of(logits, labels), logits


def with_a_matrix(x, weight, bias, labels):
    product = x[0] @ weight.T
    return (product + bias).sin().mean(), product


def with_one_of_two_results(x, weight, bias, labels):
    values = (x.flatten(0, 1) * weight[0]).max(1).values
    return (values + bias[0]).sin().mean(), values


def with_a_view(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return loss_of(logits, labels) + bias.mean(), logits, logits[:, -1]


def assert_same_gradients(function, arch, change, **options):
    def gradients(function, args):
        loss, changed, *views = function(*args)
        change(changed)
        return torch.autograd.grad(loss + sum(each.mean() for each in views), args[:3])

    args = head_inputs(torch.float32)
    runs = (ours(function, arch, **options), args), (function, args), (function, in_float64(args))
    assert_accurate(*(gradients(*each) for each in runs))


@on("gfx1100")
@pytest.mark.parametrize("function", [with_logits, with_a_matrix, with_one_of_two_results])
def test_a_loss_keeps_its_gradient(arch, function):
    assert_same_gradients(function, arch, lambda output: output.detach().mul_(2))


COPIES = {
    "clone": torch.clone,
    "cast": lambda y: y.to(y.dtype, copy=True),
    "pad": lambda y: F.pad(y, (0, 0)),
    "cat": lambda y: torch.cat([y]),
    "written": lambda y: y.clone().sin_(),
}


@on("gfx1100")
@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("returns_the_copy", [False, True])
def test_a_needless_copy_parts_what_is_saved_from_what_is_returned(arch, name, returns_the_copy):
    def layer(x, weight, bias, labels):
        pair = (y := F.linear(x, weight, bias)), COPIES[name](y)
        returned, kept = pair[::-1] if returns_the_copy else pair
        return kept.square().mean(), returned

    assert_same_gradients(layer, arch, lambda output: output.mul_(2))


@on("gfx1100")
@pytest.mark.parametrize("chunks", [contextlib.nullcontext, in_small_chunks])
def test_a_view_follows_the_change(arch, chunks):
    with chunks():
        assert_same_gradients(with_a_view, arch, lambda output: output.mul_(2))


@on("gfx1100")
def test_no_step_is_cached_that_torch_2_11_reads_after_freeing(arch):
    def never_cached(*args):
        return *with_a_view(*args), args[0] * 2

    with mock.patch.object(AOTAutogradCache, "save") as save:
        assert_same_gradients(never_cached, arch, lambda output: output)
    ((_, entry, *_), _) = save.call_args
    assert "_unsafe_view" not in str(
        [x.view_meta_sequence for x in entry.runtime_metadata.output_info]
    )


def saved(x):
    return (y := x @ x).sin().sum(), y


def checkpointed(x):
    return checkpoint(lambda y: (y + 1).sin().sum(), y := x @ x, use_reentrant=False), y


def recomputed(x):
    return ((y := x @ x) + 1).sin().sum(), y


@pytest.mark.parametrize(("function", "copies"), [(saved, 0), (checkpointed, 0), (recomputed, 1)])
def test_only_what_eager_does_not_save_is_copied(function, copies):
    x = torch.empty(64, 64, device="meta", requires_grad=True)
    with mock.patch.object(saved_outputs, "_copy", wraps=saved_outputs._copy) as copy:
        inductor_rocm.explain(function, (x,), backward=True, arch="gfx1100")
    assert copy.call_count == copies
