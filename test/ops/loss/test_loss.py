"""A head and its cross entropy are computed in chunks, however they are spelt."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, assert_accurate, in_float64, on, ours, randn, trapping
from loss_helpers import (
    CLASSES,
    HIDDEN,
    assert_steps_match,
    head_inputs,
    in_small_chunks,
    step,
    was_chunked,
    widened,
)
from packed_helpers import sampled
from torch.utils.checkpoint import checkpoint

sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def _small_chunks():
    with in_small_chunks():
        yield


def entropy(logits, labels, **settings):
    return F.cross_entropy(widened(logits).flatten(0, 1), labels.flatten(), **settings)


def plain(x, w, b, labels):
    return entropy(F.linear(x, w, b), labels)


def capped_and_shifted(x, w, b, labels):
    logits = torch.tanh(F.linear(x, w) / 3) * 3
    return entropy(logits[:, :-1].contiguous(), labels[:, 1:], label_smoothing=0.1)


def log_probabilities(x, w, b, labels):
    logits = widened(x @ w.T + b)
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])


def in_place(x, w, b, labels):
    logits = widened(F.linear(x, w))
    logits /= 0.7
    logits.sub_(b)
    return entropy(logits, labels, reduction="sum") / 7


def weighted(x, w, b, labels):
    weights = widened(b.detach().abs())
    return entropy(F.linear(x, w), labels, weight=weights, label_smoothing=0.2)


SPELLINGS = {
    "plain": plain,
    "capped and shifted": capped_and_shifted,
    "log-probabilities": log_probabilities,
    "in place": in_place,
    "class weights": weighted,
    "each row": lambda x, w, b, y: entropy(F.linear(x, w, b), y, reduction="none"),
    "another ignore_index": lambda x, w, b, y: entropy(x @ w.T, y.clamp(min=0), ignore_index=0),
    "no cast": lambda x, w, b, y: F.cross_entropy(F.linear(x, w).flatten(0, 1), y.flatten()),
    "classes second": lambda x, w, b, y: F.cross_entropy(widened(x @ w.T).mT, y, reduction="none"),
    "classes second, smoothed": lambda x, w, b, y: F.cross_entropy(
        widened(x @ w.T).mT, y, label_smoothing=0.3
    ),
    "nll_loss": lambda x, w, b, y: F.nll_loss(
        widened(x @ w.T).log_softmax(-1)[:, 1:].flatten(0, 1), y[:, :-1].flatten()
    ),
    "einsum": lambda x, w, b, y: entropy(torch.einsum("bth,vh->btv", x, w), y),
    "weights first": lambda x, w, b, y: entropy((w @ x.flatten(0, 1).T).T[None], y),
    "a scale that learns": lambda x, w, b, y: entropy(b[0].exp() * (x @ w.T) / (b.abs() + 1), y),
    "some rows": lambda x, w, b, y: entropy(F.linear(x, w)[y[1, :3] % 2], y[y[1, :3] % 2]),
    "masked classes": lambda x, w, b, y: entropy(
        x @ w.T
        + torch.zeros_like(b).masked_fill(torch.arange(CLASSES, device=DEVICE) > 60, -torch.inf),
        y.clamp(max=60),
    ),
    "an integer offset": lambda x, w, b, y: entropy(x @ w.T - (b > 0).to(torch.uint8), y),
    "tied": lambda x, w, b, y: entropy(F.linear(x + F.embedding(y.clamp(min=0), w), w), y),
}
NEAR_MISSES = {
    "a part of the classes": lambda x, w, b, y: entropy((x @ w.T)[..., 1:], y.clamp(max=9)),
    "a factor for each row": lambda x, w, b, y: entropy(x @ w.T * x[..., :1], y),
    "another function": lambda x, w, b, y: entropy((x @ w.T).relu(), y),
    "a softmax along the rows": lambda x, w, b, y: F.nll_loss(
        widened(x @ w.T).flatten(0, 1).log_softmax(0), y.flatten()
    ),
    "arithmetic after the softmax": lambda x, w, b, y: F.nll_loss(
        widened(x @ w.T).flatten(0, 1).log_softmax(1).tanh(), y.flatten()
    ),
    "regrouped": lambda x, w, b, y: F.cross_entropy(
        widened(x @ w.T).view(-1, CLASSES // 2), y.clamp(max=9).flatten().repeat(2)
    ),
    "probabilities": lambda x, w, b, y: F.cross_entropy(
        widened(x @ w.T).flatten(0, 1), widened(b).softmax(0).expand(y.numel(), -1)
    ),
    "detached": lambda x, w, b, y: entropy((x @ w.T).detach() + b, y),
    "a second loss": lambda x, w, b, y: entropy(z := x @ w.T, y) + widened(z).square().mean(),
    "written in part": lambda x, w, b, y: entropy((z := x @ w.T, z[..., 0].fill_(-9))[0], y),
    "a number over the logits": lambda x, w, b, y: entropy(2 / (x @ w.T).abs().add(1), y),
}


def templates_of(launched):
    names = [each.template for each in (*launched.triton, *(x.source for x in launched.hip))]
    return [*filter(None, names)]


def some(names, count):
    return [pytest.param(x, marks=[sweep] * (at >= count)) for at, x in enumerate(names)]


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("name", some(SPELLINGS, 3))
def test_spellings(arch, name, launches):
    assert_steps_match(ours(SPELLINGS[name], arch), SPELLINGS[name], head_inputs())
    assert was_chunked(launches)


@on("gfx1100")
@pytest.mark.parametrize("name", some(NEAR_MISSES, 1))
def test_near_misses(arch, name, launches):
    assert_steps_match(ours(NEAR_MISSES[name], arch), NEAR_MISSES[name], head_inputs())
    assert not was_chunked(launches)


@on("gfx942", sweep=("gfx1030",))
@pytest.mark.parametrize(
    ("dtype", "learn", "scale", "classes"),
    [
        (torch.float16, "xw", 2**12, 67),
        pytest.param(torch.float16, "x", 2**-3, 72, marks=sweep),
        pytest.param(torch.float32, "wb", 1, 67, marks=sweep),
        pytest.param(torch.bfloat16, "", 1, 72, marks=sweep),
    ],
)
def test_what_learns_and_a_later_scale(arch, dtype, learn, scale, classes, launches):
    args = head_inputs(dtype, learn=learn, classes=classes)
    assert_steps_match(ours(plain, arch), plain, args, scale)
    assert was_chunked(launches)


@on(sweep=("gfx1100",))
@pytest.mark.parametrize(("size", "factor"), [(1000, 1), (1, 1000), (1, 0)])
def test_large_weights_and_factors_do_not_overflow_fp16(arch, size, factor, launches):
    def loss(x, w, b, labels):
        return entropy(F.linear(x, w) * factor, labels)

    x, w, *rest = head_inputs(torch.float16)
    x, w = (
        (x / size / (factor or 1)).detach().requires_grad_(),
        (w * size).detach().requires_grad_(),
    )
    assert_steps_match(ours(loss, arch), loss, (x, w, *rest))
    assert was_chunked(launches)


@on("gfx1100")
def test_dynamic_lengths_under_autocast(arch, launches):
    def loss(x, w, b, labels):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype != torch.float64):
            return entropy(F.linear(x, w)[:, :-1], labels[:, 1:], reduction="none")

    compiled, counter = ours(loss, arch), torch._dynamo.utils.counters["stats"]
    before = counter["unique_graphs"]
    for length in (24, 18, 41):
        args = head_inputs(torch.float32, length=length)
        torch._dynamo.maybe_mark_dynamic(args[0], 1)
        torch._dynamo.maybe_mark_dynamic(args[3], 1)
        launches.clear()
        assert_steps_match(compiled, loss, args)
        assert was_chunked(launches)
    assert counter["unique_graphs"] == before + 1


@on(sweep=("gfx1100",))
@pytest.mark.parametrize("length", [0, 1])
def test_few_rows_are_left_alone(arch, length, launches):
    def loss(x, w, b, labels):
        return entropy(F.linear(x, w, b), labels, reduction="sum")

    assert_steps_match(ours(loss, arch), loss, head_inputs(length=length))
    assert not was_chunked(launches)


@on("gfx1100")
def test_labels_at_the_edges(arch, launches):
    compiled, (*tensors, labels) = ours(plain, arch), head_inputs(learn="x")
    loss, gradient = step(compiled, (*tensors, torch.full_like(labels, -100)))
    assert was_chunked(launches)
    assert loss.isnan()
    assert not gradient.any()
    for label in () if ON_GPU else (CLASSES, -1, 2**32):  # which would end the use of a GPU
        labels[1, -1] = label
        with trapping("neither a class nor ignore_index"):
            compiled(*tensors, labels)


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=sweep)])
def test_a_packed_head_is_read_as_it_is_stored(arch, dtype, launched):
    x = (randn(2, 20, 256, dtype=dtype) / 16).requires_grad_()
    labels, (weight, stored) = head_inputs()[3], sampled("q4_0", CLASSES, 256, dtype)

    def loss(x, labels):
        return entropy(F.linear(x, weight(*stored).to(x.dtype)), labels)

    assert_steps_match(ours(loss, arch), loss, (x, labels))
    assert templates_of(launched) == ["packed_gemm"] * 6


@on(sweep=("gfx1100",))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_with_hip_kernels(arch, dtype, launched):
    assert_steps_match(ours(plain, arch, kernels="hip", blas="none"), plain, head_inputs(dtype))
    assert templates_of(launched) == ["gemm"] * 9


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with torch 2.14")
@on(sweep=("gfx1100",))
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("has_options", [False, True])
def test_linear_cross_entropy(arch, reduction, has_options, launches):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True) if has_options else None

    def loss(x, w, b, labels, options=None):
        named = {"linear_bias": b, "reduction": reduction, "options": options}
        return F.linear_cross_entropy(x.view(-1, HIDDEN), w, labels.flatten(), **named)

    compiled = ours(lambda *args: loss(*args, options), arch)
    assert_steps_match(compiled, loss, head_inputs())
    assert was_chunked(launches)


def with_logits(x, w, b, labels):
    logits = F.linear(x.sin(), w)
    return entropy(logits[:, :-1], labels[:, 1:]), logits


def with_capped_logits(x, w, b, labels):
    logits = (F.linear(x, w, b) / 3).tanh() * 3
    return entropy(logits, labels), logits


def with_wide_logits(x, w, b, labels):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype != torch.float64):
        loss, logits = with_logits(x, w, b, labels)
    return loss, widened(logits)


@on("gfx1100")
@pytest.mark.parametrize(
    ("model", "dynamic"),
    [
        (with_logits, False),
        pytest.param(with_logits, True, marks=sweep),
        pytest.param(with_capped_logits, False, marks=sweep),
        pytest.param(with_wide_logits, False, marks=sweep),
    ],
)
def test_logits_that_are_returned(arch, model, dynamic, launches):
    args = head_inputs(torch.float32 if model is with_wide_logits else torch.bfloat16)
    compiled = ours(model, arch, dynamic=dynamic)
    assert_steps_match(compiled, model, args)
    assert was_chunked(launches)
    assert len(launches.gemms) == 1 + 2 * 3  # the logits once, and two gradients for each chunk

    def distilled(function, args):
        loss, logits = function(*args)
        logits /= 2
        return torch.autograd.grad(loss + widened(logits).sin().mean(), args[:2])

    assert_accurate(*map(distilled, (compiled, model, model), (args, args, in_float64(args))))


def frozen_view(x, w, b, labels):
    with torch.no_grad():
        turned = w.T
    return entropy(logits := x.sin() @ turned + b, labels), logits


def normalised(x, w, b, labels):
    logits = F.linear(x.flatten(0, 1), w)
    logits = F.batch_norm(logits, b.detach(), torch.ones_like(b), training=True)
    return F.cross_entropy(logits, labels.flatten()), logits


def averaged(x, w, b, labels):
    loss = entropy(logits := F.linear(x.sin(), w.detach() * 2), labels)
    w.data.mul_(0.5)
    return loss, logits


def under_no_grad(function, x, *rest):
    with torch.no_grad():
        return function(x, *rest)


def with_anomaly_detection(function, *args):
    with torch.autograd.set_detect_anomaly(True):
        return function(*args)


def then_overwritten(function, x, w, *rest):
    outputs = function(hidden := x * 2, w.detach(), *rest)
    hidden += 1
    return outputs


def called(function, *args):
    return function(*args)


@on(sweep=("gfx1100",))
@pytest.mark.parametrize(
    ("model", "call"),
    [
        (frozen_view, called),
        (normalised, called),
        (averaged, called),
        (torch.enable_grad()(with_logits), under_no_grad),
        (with_logits, with_anomaly_detection),
        (with_logits, functools.partial(checkpoint, use_reentrant=False)),
        (with_capped_logits, called),
        (lambda x, w, b, y: (entropy(z := F.linear(x, w), y), z), then_overwritten),
    ],
)
def test_returned_logits_get_their_gradient_in_any_setting(arch, model, call, launches):
    def results(function):
        torch.manual_seed(0)
        args = head_inputs(torch.float32, learn="xw")
        loss, logits = call(function, *args)
        total = loss + logits.sin().sum()
        return *torch.autograd.grad(total, args[:2], materialize_grads=True), *args[:3]

    torch.testing.assert_close(results(ours(model, arch)), results(model), atol=1e-4, rtol=1e-4)
