"""Written-out attention gets our kernels only where they compute the same thing."""

import math

import pytest
import torch
from attention_helpers import TRAINING, assert_like_eager, qkv, templates, tiled
from harness import DEVICE, on, ours, randn


def plain(q, k, v):
    return (q @ k.mT).div(4).softmax(3) @ v


def heads_second(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (q @ k.transpose(2, 3) / 4).softmax(-1) @ v


def masked(q, k, v, mask):
    return ((q @ k.mT) / 4 + mask).softmax(-1) @ v


def filled(value):
    def function(q, k, v, mask):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        scores = q @ k.mT / 4
        hidden = (mask == 0).view(2, 1, 1, -1).expand_as(scores)
        return scores.masked_fill(hidden, scores.new_full((), value)).softmax(-1) @ v

    return function


def biased(q, k, v, bias):
    q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
    return (q @ k.mT + bias).float().softmax(-1).type_as(q) @ v


# Every axis has one length, so that no mix-up of axes is caught by a size. Inductor's patterns
# mistake each of these. All but the first are attention, though of other operands.
LOOKALIKES = {
    "softmax over the queries": lambda q, k, v: (q @ k.mT).div(4).softmax(-2) @ v,
    "keys permuted otherwise": lambda q, k, v: (q @ k.permute(1, 0, 3, 2)).div(4).softmax(-1) @ v,
    "keys permuted at once": lambda q, k, v: (
        (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.25).softmax(-1) @ v.transpose(1, 2)
    ),
    "values permuted otherwise": lambda q, k, v: (
        (q.transpose(1, 2) @ k.transpose(1, 2).mT / 4).softmax(-1) @ v.transpose(0, 2)
    ),
    "a scaled mask": lambda q, k, v: torch.add(q @ k.mT / 4, q, alpha=3).softmax(-1) @ v,
}


@on("gfx1101")
@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (plain, True),
        (heads_second, False),
        pytest.param(heads_second, True, marks=pytest.mark.sweep),
    ],
)
def test_it_is_fused(arch, function, trains, launches):
    with tiled():
        assert_like_eager(ours(function, arch), function, *qkv(2, 20, 20, width=16, trains=trains))
    assert templates(launches) == (TRAINING if trains else ["attention"])


@on("gfx1101")
def test_it_is_fused_at_dynamic_sizes(arch, launches):
    with tiled():
        inputs = qkv(2, 3, 20, width=16, trains=False)
        assert_like_eager(ours(plain, arch, dynamic=True), plain, *inputs)
    assert templates(launches) == ["attention"]


@on("gfx1101")
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_meaning(arch, name, trains, launches):
    function = LOOKALIKES[name]
    with tiled():
        assert_like_eager(ours(function, arch), function, *qkv(4, 4, 4, width=4, trains=trains))
    assert bool(templates(launches)) == (name != "softmax over the queries")


@on("gfx1101")
@pytest.mark.parametrize(
    ("function", "mask"),
    [
        (masked, [0, 1, -math.inf, 2, *[-math.inf] * 4]),
        (filled(-math.inf), [True, False, True, True, *[False] * 4]),
        (filled(-math.inf), [1.0, 0, 2, 0.5, 1, 1, 0, 3]),
        (filled(-1.0), [True, False, True, True, *[False] * 4]),
        (biased, [True, False, True, True, *[False] * 4]),
    ],
    ids=["hidden row", "filled", "not 0 or 1", "finite fill", "booleans added"],
)
def test_a_mask_keeps_its_meaning(arch, function, mask, launches):
    mask = torch.tensor(mask, device=DEVICE).view(2, 4)
    mask = mask.half() if mask.is_floating_point() else mask
    inputs = *randn(3, 2, 4, 4, 16), mask[:, None, None] if function in (masked, biased) else mask
    with tiled():
        result = ours(function, arch)(*inputs)
    torch.testing.assert_close(result, function(*inputs), atol=1e-2, rtol=0, equal_nan=True)
    assert templates(launches).count("attention") == 1


def with_heads_in_the_length(q, k, v, mask):
    scores = torch.bmm(q.view(4, -1, 16), k.reshape(4, -1, 16).mT).view(2, 2, 4, -1) + mask
    return torch.bmm(scores.view(4, 4, -1).softmax(-1), v.reshape(4, -1, 16)).view(2, 2, 4, 16)


@on("gfx1101")
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (masked, [(2, 2, 4, 16)] * 3 + [(4,)]),
        (masked, [(2, 2, 1, 16), (2, 2, 4, 16), (2, 2, 4, 16), (4, 4)]),
        (masked, [(2, 2, 4, 16), (2, 2, 1, 16), (2, 2, 4, 16), (4, 4)]),
        (with_heads_in_the_length, [(2, 2, 4, 16), (2, 1, 8, 16), (2, 1, 8, 16), (2, 1, 4, 1)]),
        (lambda *x: heads_second(*x).as_strided((4, 16), (16, 1)) + 1, [(2, 2, 4, 16)] * 3),
    ],
    ids=["flat mask", "more queries", "more keys", "reshaped keys", "strides seen"],
)
def test_sizes_and_strides_keep_their_meaning(arch, function, sizes, launches):
    inputs = [randn(*size, dtype=torch.float32) for size in sizes]
    with tiled():
        torch.testing.assert_close(ours(function, arch)(*inputs), function(*inputs))


@on("gfx1101")
def test_an_encoder_layer_under_autocast_has_eagers_dtype(arch, launches):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, device=DEVICE).eval()
    x = randn(2, 3, 16, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16), tiled():
        torch.testing.assert_close(ours(layer, arch)(x), layer(x), atol=5e-2, rtol=0)


@on("gfx1101")
@pytest.mark.parametrize("trains", [False, True])
def test_a_row_of_infinite_scores_is_nan(arch, trains, launches):
    q, k, v = (x.abs() + 0.1 for x in randn(3, 1, 3, 20, 16))
    q[0, 0, 5, 2] = -math.inf  # one query of the first head
    k[0, 1, :, 7] = -math.inf  # every key of the second
    k[0, 2, 1:, 7] = -math.inf  # the third keeps one key, and so its result
    inputs = [x.requires_grad_(trains) for x in (q, k, v)]
    with tiled():
        result, expected = ours(plain, arch)(*inputs), plain(*inputs)
    assert expected.isnan().all(-1).sum(-1).tolist() == [[1, 20, 0]]
    torch.testing.assert_close(result, expected, atol=1e-2, rtol=0, equal_nan=True)
    assert templates(launches) == ["attention"]
