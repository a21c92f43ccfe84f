"""Ops that stock Inductor gets wrong give eager's results, in both languages."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, assert_trains_like_eager, on, ours, randn

LANGUAGES = pytest.mark.parametrize("kernels", ["triton", "hip"])

pytestmark = [
    pytest.mark.usefixtures("launches"),
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
]


def check(function, arch, *args, **options):
    result = ours(function, arch, **options)(*args)
    torch.testing.assert_close(result, function(*args), equal_nan=True)


def random_bytes(*size):
    return torch.randint(256, size, dtype=torch.uint8, device=DEVICE)


@on("gfx1100")
@pytest.mark.parametrize(
    ("kernels", "dynamic"),
    [("triton", False), ("hip", False), pytest.param("hip", True, marks=pytest.mark.sweep)],
)
def test_the_gradient_of_average_pooling(arch, kernels, dynamic):
    def pool(line, plane, cube, *others):
        return [
            F.avg_pool1d(line, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(plane, (3, 2), 2, (1, 0), ceil_mode=True),
            F.avg_pool3d(cube, 2, ceil_mode=True),
            F.avg_pool2d(others[0], 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(others[1], 3, 2, 1, ceil_mode=True, divisor_override=5),
            F.avg_pool2d(others[2], [3], [2], [1]),
        ]

    sizes = [(2, 3, 4), (2, 3, 6, 7), (1, 2, 3, 4, 5), *[(2, 6, 4)] * 3]
    inputs = [torch.randn(size, device=DEVICE, requires_grad=True) for size in sizes]
    expected = pool(*inputs)
    result = ours(pool, arch, kernels=kernels, dynamic=dynamic)(*inputs)
    weights = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(outputs, inputs, weights) for outputs in (result, expected))
    )


@on("gfx1100")
def test_pooling_whose_windows_end_inside_keeps_its_generated_gradient(arch, launches):
    x = torch.randn(2, 8, 8, device=DEVICE, requires_grad=True)
    ours(lambda x: F.avg_pool2d(x, 2, ceil_mode=True), arch)(x).sum().backward()
    assert any("backward" in launch.name for launch in launches)
    assert torch.equal(x.grad, torch.full_like(x, 0.25))


@on("gfx1100")
@LANGUAGES
def test_reductions_of_nothing(arch, kernels):
    def reduce(x):
        return [
            [torch.var_mean(x), torch.std_mean(x), torch.var_mean(x.half(), 0, keepdim=True)],
            [
                torch.var_mean(x, 1),
                torch.std_mean(x, (0, 1), correction=0),
                x.var(0, correction=-1),
            ],
            [x.mean(), x.nanmean(0), x.std(), x.sum(0), x.prod(0), x.logsumexp(0), x.norm()],
            [x.any(0), x.all(), x.byte().any(), x.count_nonzero(0), x.int().sum(0)],
        ]

    check(reduce, arch, torch.ones(0, 3, device=DEVICE), kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_the_variance_of_one_element(arch, kernels):
    def reduce(x):
        return x[0].var(correction=0), torch.std_mean(x[1], correction=0), x.var(1, correction=0)

    x = torch.tensor([[math.inf], [math.nan], [2.0]], device=DEVICE)
    check(reduce, arch, x, kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_a_selection_that_turns_out_empty(arch, kernels):
    def reduce(x):
        return torch.var_mean(x[x > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for values in ([-1.0, -2.0, -3.0], [1.0, -2.0, -3.0], [1.0, -2.0, 4.0]):
            check(reduce, arch, torch.tensor(values, device=DEVICE), kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_any_and_all_of_bytes(arch, kernels):
    def reduce(x):
        some = x.any(), x.any(1) * 200 + 100, x.any((0, 1), True), x.any(())
        return some, x.all(), ~x.all(0), x.all(()), x.bool().amax((), True), x.bool().amin(())

    check(reduce, arch, random_bytes(5, 40) * (random_bytes(5, 1) > 128), kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_geometric_integers(arch, kernels):
    def draw(x):
        return [x.to(dtype).geometric_(0.25) for dtype in (torch.uint8, torch.int64)]

    draws = ours(draw, arch, kernels=kernels)(torch.empty(4096, device=DEVICE))
    assert [each.dtype for each in draws] == [torch.uint8, torch.int64]
    for each in draws:
        assert each.min() == 1
        assert each.float().mean().item() == pytest.approx(4, abs=0.3)  # 5.5 standard errors


@on("gfx1100")
@pytest.mark.parametrize("dynamic", [False, True])
def test_evenly_spaced_integers(arch, dynamic):
    def spaced(x, end):
        n, where = x.shape[0], {"device": x.device}
        return [
            x + torch.linspace(4.3, 200.9, n, dtype=torch.uint8, **where),
            torch.linspace(-2.7, n, 50, dtype=torch.int32, **where),
            torch.linspace(0, 2**40 + 1, 7, dtype=torch.int64, **where),
            torch.linspace(1.5, end, 9, dtype=torch.int16, **where),
            torch.logspace(0, 5, 6, dtype=torch.int64, **where),
            torch.logspace(0, 9, 10, base=3, dtype=torch.int32, **where),
        ]

    check(spaced, arch, random_bytes(50), torch.tensor(77.7, device=DEVICE), dynamic=dynamic)


@pytest.mark.skipif(ON_GPU, reason="eager resizes uint8 only on the CPU")
@on("gfx1100")
@pytest.mark.parametrize(
    ("dynamic", "grad_mode"), [(True, torch.enable_grad), (False, torch.inference_mode)]
)
def test_resizing_bytes(arch, dynamic, grad_mode):
    def resize(x):
        last = x.contiguous(memory_format=torch.channels_last)
        return [
            [
                F.interpolate(x, (13, 6), mode=mode),
                F.interpolate(last, scale_factor=1.7, mode=mode),
                F.interpolate(x, (5, 20), mode=mode, align_corners=True),
            ]
            for mode in ("bilinear", "bicubic")
        ]

    with grad_mode():
        check(resize, arch, random_bytes(2, 3, 9, 11), dynamic=dynamic)


@on("gfx1100")
@LANGUAGES
def test_the_position_of_an_extreme_is_not_cast_to_the_values_dtype(arch, kernels):
    def positions(short, long):
        return [
            [short.argmax(1), (-short).argmin(1), short.max(1), short.byte().argmax()],
            [short.bool().max(1), long.argmax(), long.half().argmax()],
        ]

    short = torch.zeros(2, 400, dtype=torch.int8, device=DEVICE)
    long = torch.zeros(33000, dtype=torch.int16, device=DEVICE)
    short[0, 300] = short[1, 200] = long[32901] = 9
    check(positions, arch, short, long, kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_a_position_counts_in_the_order_of_the_shape(arch, kernels):
    def positions(x):
        pooled = F.max_pool2d(x.mT, 6, return_indices=True)
        return (x.mT + 1).argmax(), (x.mT * x.mT).argmin(keepdim=True), x.mT.argmax(), pooled

    check(positions, arch, torch.randn(2, 12, 18, device=DEVICE), kernels=kernels)


@on("gfx1100")
@LANGUAGES
def test_a_dynamic_size_is_not_rounded_to_16_bits(arch, kernels):
    x = torch.full((70000,), 1000.0, dtype=torch.float16, device=DEVICE)
    check(lambda x: x[:4] / x.shape[0], arch, x, kernels=kernels, dynamic=True)


@on("gfx1100")
@LANGUAGES
def test_floor_division_of_the_smallest_integers(arch, kernels):
    def divide(a, b):
        return (a // b).long(), a.int() * 2**24 // -3, a.long() * 2**56 // (b.long() * 2)

    a = torch.arange(-128, 128, dtype=torch.int8, device=DEVICE)
    b = torch.tensor([-128, -7, -1, 1, 8], dtype=torch.int8, device=DEVICE)
    check(divide, arch, a, b[:, None], kernels=kernels)


@on("gfx1100")
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_unique_along_a_dimension(arch, dim):
    def unique(x):
        values, inverse, counts = x.unique(dim=dim, return_inverse=True, return_counts=True)
        return values * 2, inverse, counts, x.unique_consecutive(dim=dim)

    x = torch.randint(3, (3, 2, 3), device=DEVICE).repeat_interleave(2, dim)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(unique, arch, x)


@on("gfx1100")
def test_a_gradient_is_not_computed_from_an_input_that_has_changed(arch):
    def step(x, count):
        y = x * (count[1:] + 1).float()
        count.add_(3)
        return y.sum()

    x, count = torch.randn(7, device=DEVICE, requires_grad=True), torch.arange(8, device=DEVICE)
    (gradient,) = torch.autograd.grad(ours(step, arch)(x, count), x)
    assert gradient.tolist() == [2, 3, 4, 5, 6, 7, 8]
    assert count[0] == 3


@on("gfx1100")
def test_weight_norm_trains_in_fp16(arch):
    layer = torch.nn.utils.parametrizations.weight_norm(
        torch.nn.Linear(24, 8, device=DEVICE)
    ).half()
    assert_trains_like_eager(ours(layer, arch), layer, randn(3, 24))


@on("gfx1100")
@LANGUAGES
def test_a_sum_of_booleans_asks_whether_any_is_true(arch, kernels):
    def sums(x):
        rows = x[:, :4] > 0, x[:, :0], x[:, :2], x > 0
        return [*(each.sum(-1, dtype=torch.bool) for each in rows), rows[0].sum(dtype=torch.bool)]

    x = torch.tensor([[1.0, -1] * 8, [0] * 16], device=DEVICE)
    check(sums, arch, x, kernels=kernels)
