"""What the tests of a head and its loss share."""

import contextlib
from unittest import mock

import torch
from harness import DEVICE, assert_accurate, in_float64, randn

from inductor_rocm.ops.loss import plan

BATCH, LENGTH, HIDDEN, CLASSES = 2, 20, 24, 72


@contextlib.contextmanager
def in_small_chunks(rows=16):
    """Compute even a tiny head in chunks."""
    with (
        mock.patch.multiple(plan, ROWS={False: rows, True: rows}, LEAST_SAVING=-(2**40)),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def head_inputs(dtype=torch.bfloat16, *, length=LENGTH, classes=CLASSES, learn="xwb"):
    """The hidden states, the weight, the bias and the labels."""
    x = randn(BATCH, length, HIDDEN, dtype=dtype).requires_grad_("x" in learn)
    weight = (randn(classes, HIDDEN, dtype=dtype) / 3).requires_grad_("w" in learn)
    bias = randn(classes, dtype=dtype).requires_grad_("b" in learn)
    labels = torch.randint(classes, (BATCH, length), device=DEVICE)
    labels[0, 3:6] = -100
    return x, weight, bias, labels


def step(function, args, scale=1.0):
    """The outputs and the gradients, where each element of the first has a factor of its own."""
    outputs = function(*args)
    loss, *others = outputs if isinstance(outputs, tuple) else [outputs]
    factors = (torch.arange(loss.numel(), device=DEVICE) % 3 + 1).view(loss.shape) * scale
    learning = [each for each in args if each.requires_grad]
    found = learning and torch.autograd.grad(
        loss, learning, factors.to(loss.dtype), allow_unused=True
    )
    return [loss, *others, *(each for each in found if each is not None)]


def assert_steps_match(compiled, function, args, scale=1.0):
    wide = in_float64(args)
    assert_accurate(
        *(step(*x, scale) for x in ((compiled, args), (function, args), (function, wide)))
    )


def widened(logits):
    return logits if logits.dtype == torch.float64 else logits.float()


def was_chunked(launches):
    return any("neither a class nor" in each.source for each in launches)
