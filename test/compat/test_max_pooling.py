"""Max pooling's indices and gradient equal eager's, and the gradient is gathered by offsets."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, on, ours

import inductor_rocm
from inductor_rocm.compat.inductor_fixes import max_pooling

pytestmark = pytest.mark.usefixtures("launches")
sweep = pytest.mark.sweep


def whole(*size, dtype=torch.float32, most=4):
    """Many are equal, and their sums are exact."""
    return torch.randint(-most, most, size, device=DEVICE).to(dtype)


def assert_same_gradient(function, compiled, x):
    """Eager's kernel for the CPU is the reference."""
    x, on_cpu = x.detach().requires_grad_(), x.detach().cpu().requires_grad_()
    result, expected = compiled(x), function(on_cpu)
    upstream = whole(*expected.shape, dtype=x.dtype)
    (gradient,) = torch.autograd.grad(result, x, upstream)
    assert torch.equal(result.cpu(), expected)
    assert torch.equal(gradient.cpu(), *torch.autograd.grad(expected, on_cpu, upstream.cpu()))
    return gradient


@pytest.fixture
def gathered(monkeypatch):
    """For each gradient that is lowered, whether we gathered it with the offsets at hand."""
    found, lower = [], max_pooling._gradient

    def noting(stock, *args):
        found.append("pooled_by" in vars(args[-1]))
        return lower(lambda *given: pytest.fail("it was left to Inductor"), *args)

    monkeypatch.setitem(max_pooling.LOWERINGS, max_pooling._BACKWARD, noting)
    with torch._inductor.config.patch(force_disable_caches=True):
        yield found


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("kernels", ["triton", "hip"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_resnets_pooling(arch, kernels, memory_format, gathered):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1)

    x = whole(2, 8, 9, 12, dtype=torch.half).contiguous(memory_format=memory_format)
    gradient = assert_same_gradient(pool, ours(pool, arch, kernels=kernels), x)
    assert (gathered, gradient.stride()) == ([True], x.stride())


@on("gfx1100")
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=sweep) for x in range(2, 40))])
def test_any_geometry(arch, seed):
    draw = random.Random(seed)
    kernel = [draw.choice([1, 2, 2, 3, 3, 4, 6]) for _ in "hw"]
    stride = [draw.randint(1, 4) for _ in kernel]
    padding = [draw.randint(0, side // 2) for side in kernel]
    geometry = kernel, stride, padding, draw.choice([1, 1, 1, 2]), draw.random() < 0.5

    def pool(x):
        return F.max_pool2d(x, *geometry)

    size = [*draw.choice([(3,), (1, 1), (2, 3)]), *(2 * k + draw.randint(0, 5) for k in kernel)]
    x = whole(*size, dtype=draw.choice([torch.bfloat16, torch.float32, torch.float64]))
    x = x.masked_fill(x < draw.choice([-9, 2]), -torch.inf)
    options = {"kernels": draw.choice(["triton", "hip"]), "dynamic": draw.random() < 0.3}
    assert_same_gradient(pool, ours(pool, arch, **options), x.mT.contiguous().mT if seed % 2 else x)


@on("gfx1100")
def test_one_compile_serves_any_image(arch, gathered):
    def pool(x):
        return F.max_pool2d(x, [3], [2], [1])

    compiled = ours(pool, arch, dynamic=True)
    for size in ((2, 3, 9, 12), (4, 5, 13, 6)):
        assert_same_gradient(pool, compiled, whole(*size))
    assert gathered == [True]


@on("gfx1100")
@pytest.mark.parametrize("size", [(0, 2, 4, 4), (1, 1, 1, 1), (1, 2, 1, 5)])
def test_sizes_of_0_and_1(arch, size):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1)

    assert_same_gradient(pool, ours(pool, arch), whole(*size))


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["triton", pytest.param("hip", marks=sweep)])
@pytest.mark.parametrize(
    "dtype",
    [torch.half, *(pytest.param(x, marks=sweep) for x in (torch.float, torch.double, torch.uint8))],
)
def test_the_indices_are_eagers_among_infinities_nans_and_zeros(arch, kernels, dtype):
    def pool(x):
        return [
            F.max_pool1d(x[0], 3, 1, 1, return_indices=True),
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, 3, 1, 1, dilation=2, return_indices=True),
            F.max_pool2d(x, 7, 2, 3, return_indices=True),
            F.max_pool3d(x, (2, 3, 3), 1, 1, return_indices=True),
        ]

    values = [-torch.inf, -1, -0.0, 0.0, 2.0**-24, torch.inf, torch.nan, -torch.nan]
    values = torch.tensor(values if dtype.is_floating_point else [0, 1, 255], device=DEVICE)
    x = values[torch.randint(len(values), (2, 3, 8, 9))].to(dtype)
    x[0, :2], x[1, :, :5], x[1, 2] = values[0], values[0], values[torch.randint(3, (8, 9))]
    result = ours(pool, arch, kernels=kernels)(x)
    torch.testing.assert_close(
        result, pool(x.cpu()), check_device=False, rtol=0, atol=0, equal_nan=True
    )


@on("gfx1100")
@pytest.mark.parametrize("change", ["none", "the indices", "one image", "the padding"])
def test_only_the_forward_passes_own_offsets_are_used(arch, change, gathered):
    def gradient(x, upstream):
        indices = F.max_pool2d(x, 2, 2, return_indices=True)[1]
        if change == "the indices":
            indices.bitwise_xor_(1)  # the neighbour in the same window
        if change == "one image":
            first = torch.zeros(1, dtype=torch.long, device=x.device)
            indices[first] = indices[first] ^ 1
        geometry = [2, 2], [2, 2], [0, 0], [1, 1], False
        if change == "the padding":
            geometry = [3, 3], [2, 2], [1, 1], [1, 1], False
        return torch.ops.aten.max_pool2d_with_indices_backward(upstream, x, *geometry, indices)

    args = whole(2, 2, 6, 8), whole(2, 2, 3, 4)
    assert torch.equal(ours(gradient, arch)(*args).cpu(), gradient(*(x.cpu() for x in args)))
    assert gathered == [change in ("none", "the padding")]


@on("gfx1100")
@pytest.mark.parametrize("size", [(3, 8, 2), (2, 3, 6, 8)])
def test_the_gradient_where_the_indices_are_returned_too(arch, size, gathered):
    def pool(x):
        return F.max_pool2d(x, 2, 2, return_indices=True)

    compiled = ours(pool, arch)
    assert_same_gradient(lambda x: pool(x)[0], lambda x: compiled(x)[0], whole(*size))
    assert len(gathered) == 1


def test_the_gradient_has_wide_loads_and_no_atomics():
    x = torch.empty(8, 56, 56, 64, dtype=torch.half, device="meta").permute(0, 3, 1, 2)
    report = inductor_rocm.explain(
        torch.nn.MaxPool2d(3, 2, 1), x.requires_grad_(), arch="gfx1100", backward=True
    )
    (kernel,) = (each for each in report.kernels if "backward" in each.name)
    assert "atomic" not in kernel.assembly
    assert sorted(re.findall(r"load_(\w+) v", kernel.assembly)) == ["b128"] * 4 + ["b64"] * 4
