"""Every reduction in every layout, and random numbers."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, on, ours, randn
from hip_helpers import (
    OTHERS,
    WAVES,
    access_bytes,
    assert_near,
    assert_same,
    check_exact,
    check_near,
    in_hip,
    run,
    sample,
)
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.inductor_prims import prepare_softmax_online

ALL_CHIPS = on(*WAVES, sweep=OTHERS)
ONE_CHIP = on("gfx942", sweep=("gfx1100", *OTHERS))

# The shape, the axis to reduce, and whether sizes are dynamic.
LAYOUTS = {
    "several rows to a wave": ((37, 24), 1, False),
    "a row in registers": ((3, 5000), 1, False),
    "an odd row": ((5, 333), 1, False),
    "a loop": ((3, 1100), 1, True),
    "a loop with a tail": ((1, 4099), 1, True),
    "columns": ((300, 40), 0, False),
    "odd columns": ((2, 70, 13), 1, True),
}
EVERY_LAYOUT = pytest.mark.parametrize(("shape", "dim", "dynamic"), LAYOUTS.values(), ids=LAYOUTS)


@ALL_CHIPS
@EVERY_LAYOUT
def test_float_reductions(arch, shape, dim, dynamic):
    def reductions(x):
        product = (1 + x / 64).prod(dim)
        return x.sum(dim), product, torch.var_mean(x + 9, dim), x.softmax(dim)

    check_near(reductions, arch, sample(*shape, dtype=torch.float32), dynamic=dynamic)


@ONE_CHIP
@EVERY_LAYOUT
def test_extremes_with_ties_and_nans(arch, shape, dim, dynamic):
    def extremes(x):
        return x.amax(dim), x.argmax(dim), tuple(x.min(dim)), x.isnan().any(dim), (x > -9).all(dim)

    x = randn(*shape).round()
    lines = x.movedim(dim, -1).flatten(0, -2).unbind() if x.dim() == 2 else x[0].T.unbind()
    for line, fill in zip(lines[1:], (-math.inf, math.inf), strict=False):
        line.fill_(fill)
    lines[0][[-1, 11]] = math.nan
    check_exact(extremes, arch, x, dynamic=dynamic)


@ONE_CHIP
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_integer_reductions(arch, dtype, dim):
    def reductions(x):
        return x.sum(dim), (x | True).prod(dim), x.amax(dim), x.amin(dim), x.int().argmin(dim)

    x = sample(130, 144, dtype=dtype)
    x[0] = x.max()
    x[:, 1] = x.min()
    check_exact(reductions, arch, x)


@ONE_CHIP
def test_the_position_in_a_transposed_tensor_is_the_logical_one(arch):
    x = sample(20, 30, dtype=torch.float32)
    check_exact(lambda x: (x.T.argmax(), (x.T + 1).argmin(1)), arch, x)


@ONE_CHIP
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_softmax_and_the_norms(arch, dtype):
    def norms(x, weight, bias):
        y = F.layer_norm(x, x.shape[-1:], weight, bias)
        return y, F.rms_norm(x, x.shape[-1:], weight, 1e-5), x.log_softmax(-1)

    args = (sample(*size, dtype=dtype) for size in ((9, 768), (768,), (768,)))
    for kernel in check_near(norms, arch, *args):
        assert kernel.source.name.startswith("hip_per")
        assert access_bytes(kernel) == ({16}, {16})
        assert kernel.binary.spills == 0


@ONE_CHIP
def test_reductions_that_inductor_splits(arch):
    def totals(x, images):
        normalised = F.batch_norm(images, None, None, training=True)
        return x.sum(), x.var(), x.amax(), x.view(-1, 8).mean(0), normalised

    x, images = sample(100_008, dtype=torch.float32) + 3, sample(9, 2, 40, 50, dtype=torch.float32)
    kernels = check_near(totals, arch, x, images)
    assert any("Welford" in kernel.source.text for kernel in kernels)


@ONE_CHIP
@pytest.mark.parametrize("dynamic", [False, True], ids=["resident", "online"])
def test_the_one_pass_softmax(arch, dynamic):
    """Inductor looks for this pattern only on a GPU, so here it is called by name."""

    def softmax(x):
        torch._check(x.size(1) > 100)
        most, total = prepare_softmax_online(x, 1)
        return (x - most).exp() / total

    x = sample(4, 3000, dtype=torch.float32) * 20
    x[0, :2900], x[1], x[2, 5] = -math.inf, -math.inf, math.nan
    result, (kernel,) = run(softmax, arch, x, dynamic=dynamic)
    assert_near(result, x.softmax(1), x.double().softmax(1))
    assert ("Softmax<float>" in kernel.source.text) == dynamic


@ONE_CHIP
def test_one_dynamic_reduction_serves_every_length(arch, launched):
    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    compiled = in_hip(norm, arch, dynamic=True)
    for size in ((3, 100), (2, 2), (5, 63), (2, 257), (7, 3000)):
        x = sample(*size, dtype=torch.float32)
        assert_near(compiled(x), norm(x), norm(x.double()))
    launched.assert_all_hip()


def draw(x):
    return torch.rand_like(x), torch.randn_like(x), torch.randint(-5, 2**40, x.shape, device=DEVICE)


@ONE_CHIP
def test_random_numbers_are_those_of_tritons_philox(arch):
    x = torch.empty(4000, device=DEVICE)
    torch.manual_seed(1)
    uniform, normal, integers = run(draw, arch, x)[0]
    torch.compiler.reset()
    torch.manual_seed(1)
    # Later versions of Inductor use all four words, in an order of their own.
    with mock.patch.object(TritonOverrides, "_can_use_4x_random", lambda: False, create=True):
        theirs = ours(draw, arch, fx_graph_cache=False)(x)
    assert_same(integers, theirs[2])
    if arch:
        assert_same(uniform[::4], theirs[0][:1000])
        torch.testing.assert_close(normal, theirs[1])


@ONE_CHIP
def test_random_numbers_have_their_distribution_and_are_new_at_each_call(arch, launched):
    count, compiled = 2**16, in_hip(draw, arch)
    x = torch.empty(count, device=DEVICE)
    (uniform, normal, _), (again, *_) = compiled(x), compiled(x)
    quantiles = (torch.arange(count, device=DEVICE) + 0.5) / count
    for values in (uniform, torch.special.ndtr(normal)):  # Kolmogorov's test, at 0.1%
        assert (values.sort().values - quantiles).abs().max() < 1.95 / count**0.5
    series = torch.cat([uniform.view(-1, 4).T, again.view(-1, 4).T])
    assert (series.corrcoef() - torch.eye(8, device=DEVICE)).abs().max() < 4 / (count / 4) ** 0.5
    assert 0 <= uniform.min() <= uniform.max() < 1
    launched.assert_all_hip()


@ONE_CHIP
def test_dropout_has_the_same_mask_in_both_directions(arch, launched):
    x = (sample(50, 64, dtype=torch.float32).abs() + 1).requires_grad_()
    y = in_hip(lambda x: F.dropout(x, 0.75), arch)(x)
    y.sum().backward()
    assert_same(x.grad, (y != 0) * 4.0)
    assert 0.2 < (y != 0).float().mean() < 0.3
    launched.assert_all_hip()
