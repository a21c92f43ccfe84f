"""Plain Triton kernels, built for each family and compared with PyTorch."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulator_helpers import FAMILIES, OLDER, run, wave_size
from emulator_kernels import add, softmax
from triton.language.extra import libdevice

# RDNA3.5 and CDNA2 each add little to a neighbour, so the costlier tests leave them to the sweep.
MAIN = [
    pytest.param(arch, marks=[pytest.mark.sweep] * (arch in ("gfx1151", "gfx90a", *OLDER)))
    for arch in FAMILIES + OLDER
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ulps(actual, exact):
    """The greatest error, in units of the last place of each exact result."""
    rounded = exact.to(actual.dtype)
    special = ~rounded.isfinite()
    torch.testing.assert_close(actual[special], rounded[special], equal_nan=True)
    error = (actual.double() - exact).abs().numpy() / np.spacing(rounded.abs().numpy())
    return error[~special.numpy()].max()


def random_bits(dtype, *shape):
    """Every kind of value, with exponents from the whole range."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, size, dtype=torch.uint8).view(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", FAMILIES + OLDER)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.int64], ids=str)
def test_masked_add(arch, dtype):
    x, y, out = (torch.randn(3, 1008) * 50).to(dtype)
    expected = torch.cat([(x + y)[:1001], out[1001:]])
    run(add, arch, (4,), x, y, out, 1001, BLOCK=256, MASKED=True, buffer_ops=dtype.itemsize == 2)
    assert_same(out, expected)


@pytest.mark.parametrize("arch", FAMILIES + OLDER)
def test_softmax(arch):
    x, out = torch.randn(2, 5, 700)
    run(softmax, arch, (5,), x, out, 700, BLOCK=1024)
    torch.testing.assert_close(out, x.softmax(1))


@triton.jit
def divide(x, y, quotient, root):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b = tl.load(x + index), tl.load(y + index)
    if a.dtype == tl.float32:
        tl.store(quotient + index, tl.div_rn(a, b))
        tl.store(root + index, tl.sqrt_rn(a))
    else:
        tl.store(quotient + index, a / b)
        tl.store(root + index, tl.sqrt(a))


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_division_and_square_root_are_correctly_rounded(arch, dtype):
    x, y, quotient, root = random_bits(dtype, 4, 65536)
    info = torch.finfo(dtype)
    edges = torch.tensor(
        [0, -0.0, 1, -3, np.inf, np.nan, info.max, info.tiny, info.tiny / 8], dtype=dtype
    )
    x[:81], y[:81] = torch.cartesian_prod(edges, edges).T
    run(divide, arch, (256,), x, y, quotient, root)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(quotient, x.numpy() / y.numpy())
        # Triton 3.6's `sqrt_rn` does not scale tiny values up, so its residual underflows.
        large = ~(x.abs() < info.tiny * 2**30)
        np.testing.assert_array_equal(root[large], np.sqrt(x[large].numpy()))


@triton.jit
def divide_integers(x, y, quotient, remainder, by_constant):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b = tl.load(x + index), tl.load(y + index)
    tl.store(quotient + index, a // b)
    tl.store(remainder + index, a % b)
    tl.store(by_constant + index, a // 7 + a % 100)


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_division(arch, dtype):
    x, y, quotient, remainder, by_constant = random_bits(dtype, 5, 2048)
    y >>= torch.randint(0, 8 * dtype.itemsize, y.shape).to(dtype)
    y[(y == 0) | (y == -1)] = 3
    x[:256], y[:256] = x[:256].abs() % 100, y[:256].abs() % 9 + 1  # 64-bit division's short cut
    run(divide_integers, arch, (8,), x, y, quotient, remainder, by_constant)
    assert_same(quotient, x.div(y, rounding_mode="trunc"))
    assert_same(remainder, x.fmod(y))
    assert_same(by_constant, x.div(7, rounding_mode="trunc") + x.fmod(100))


@triton.jit
def library(x, out):
    index = tl.arange(0, 256)
    a = tl.load(x + index)
    tl.store(out + index, libdevice.erf(a))
    tl.store(out + index + 256, libdevice.tanh(a))
    tl.store(out + index + 512, libdevice.exp(a))
    tl.store(out + index + 768, libdevice.log1p(a))
    tl.store(out + index + 1024, libdevice.sin(a))
    tl.store(out + index + 1280, libdevice.pow(a, 2.5 - a * 0))


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_math_library(arch, dtype):
    x, out = torch.randn(256, dtype=dtype) * 3, torch.empty(6, 256, dtype=dtype)
    x[:30] = torch.logspace(3, 35, 30)  # these make `sin` branch to its long range reduction
    # Fusing multiplies with adds would undo the library's extra-precise arithmetic.
    run(library, arch, (1,), x, out, num_warps=256 // wave_size(arch), enable_fp_fusion=False)
    exact = x.double()
    expected = exact.erf(), exact.tanh(), exact.exp(), exact.log1p(), exact.sin(), exact**2.5
    # The library promises OpenCL's bounds, of which the tightest here is 2 ulp, for log1p.
    assert max(ulps(*pair) for pair in zip(out, expected, strict=True)) <= 2


@triton.jit
def convert(x, out):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty))


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize(
    ("source", "result"),
    [
        (torch.float32, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float64),
        (torch.int64, torch.float32),
        (torch.int8, torch.float16),
    ],
    ids=str,
)
def test_conversions(arch, source, result):
    x, out = random_bits(source, 8192), torch.empty(8192, dtype=result)
    run(convert, arch, (8,), x, out)
    assert_same(out, x.to(result))


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("gfx942", torch.float8_e4m3fnuz),
        ("gfx942", torch.float8_e5m2fnuz),
        ("gfx950", torch.float8_e4m3fn),
        ("gfx950", torch.float8_e5m2),
        ("gfx1201", torch.float8_e4m3fn),
    ],
    ids=str,
)
@pytest.mark.skipif(
    triton.__version__.startswith("3.6."),
    reason="it picks its conversions once, for the first chip that the process builds for",
)
def test_float8_conversions(arch, dtype):
    every, wide = torch.arange(1024).to(torch.uint8).view(dtype), torch.empty(1024)
    run(convert, arch, (1,), every, wide)
    assert_same(wide, every.float())
    x = torch.randn(1024).mul(3).exp().clamp(max=200) * torch.randn(1024).sign()
    run(convert, arch, (1,), x, every)
    assert_same(every.float(), x.to(dtype).float())


@triton.jit
def across_lanes(x, sums, ordered, largest, transposed):
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, 64)[None, :]
    tile = tl.load(x + row * 64 + column)
    tl.store(sums + row * 64 + column, tl.cumsum(tile, 1))
    tl.store(ordered + row * 64 + column, tl.sort(tile))
    tl.store(largest + row, tl.argmax(tile, 1, keep_dims=True))
    tl.store(transposed + column * 8 + row, tile)


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int64], ids=str)
def test_scan_sort_argmax_and_transpose(arch, dtype):
    x = torch.randint(-30, 30, (8, 64)).to(dtype)
    sums, ordered, transposed = torch.empty(3, 8, 64, dtype=dtype)
    largest = torch.empty(8, dtype=torch.int64)
    run(across_lanes, arch, (1,), x, sums, ordered, largest, transposed)
    assert_same(sums, x.cumsum(1))
    assert_same(ordered, x.sort().values)
    assert_same(largest, x.argmax(1))
    assert_same(transposed.view(64, 8), x.T)


@triton.jit
def scatter(x, bins, totals, maxima):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    value, bin_ = tl.load(x + index), tl.load(bins + index)
    tl.atomic_add(totals + bin_, value, sem="relaxed")
    # Not negative, as Triton combines the lanes of a wave with an unsigned maximum on CDNA3.
    tl.atomic_max(maxima + bin_, value.to(tl.int32) + 4, sem="relaxed")


@pytest.mark.parametrize("arch", MAIN)
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64], ids=str
)
def test_colliding_atomics(arch, dtype):
    x, bins = torch.randint(-4, 5, (1024,)), torch.randint(0, 50, (1024,))
    totals, maxima = torch.zeros(50, dtype=dtype), torch.zeros(50, dtype=torch.int32)
    expected = maxima.scatter_reduce(0, bins, x.int() + 4, "amax")
    run(scatter, arch, (4,), x.to(dtype), bins, totals, maxima)
    assert_same(totals, torch.zeros(50, dtype=torch.int64).index_add(0, bins, x).to(dtype))
    assert_same(maxima, expected)


@triton.jit
def take_turns(turn, order):
    me = tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.atomic_add(turn, 0) != me:
        pass
    tl.store(order + me, tl.program_id(0))
    tl.atomic_add(turn, 1)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_spinning_workgroups_let_the_others_run(arch):
    turn, order = torch.zeros(1, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    run(take_turns, arch, (4,), turn, order)
    assert (turn.item(), order.tolist()) == (4, [3, 2, 1, 0])


@triton.jit
def random_words(out, seed):
    index = tl.arange(0, 256)
    tl.store(out + index, tl.randint(seed, index))


def philox(seed, counter):
    """The first word of Philox-4x32-10."""
    key, zero = [seed % 2**32, seed >> 32], np.zeros_like(counter)
    words = [counter, zero, zero, zero]
    for _ in range(10):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [b >> 32 ^ words[1] ^ key[0], b % 2**32, a >> 32 ^ words[3] ^ key[1], a % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words[0]


@pytest.mark.parametrize("arch", MAIN)
def test_philox(arch):
    out, seed = torch.empty(256, dtype=torch.int32), 0x123456789ABC
    run(random_words, arch, (1,), out, seed)
    expected = philox(seed, np.arange(256, dtype=np.uint64))
    np.testing.assert_array_equal(out.numpy().view(np.uint32), expected)


@triton.jit(noinline=True)
def store_triple(out, value):
    tl.store(out, 3 * value)


@triton.jit
def ragged_loops(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    total = y * 100 + z * 1000
    for step in range(x):
        total += tl.sum(tl.arange(0, 512) % (step + 2))
    store_triple(out + (z * 3 + y) * 5 + x, total)


@pytest.mark.parametrize("arch", MAIN)
def test_workgroups_of_a_3d_grid_loop_differently_and_call_a_function(arch):
    out = torch.empty(2, 3, 5, dtype=torch.int32)
    run(ragged_loops, arch, (5, 3, 2), out)
    sums = np.cumsum([0] + [(np.arange(512) % (step + 2)).sum() for step in range(4)])
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, 3 * (sums[x] + 100 * y + 1000 * z))


@triton.jit
def reverse_in_place(x, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    values = tl.load(x + index)
    tl.debug_barrier()
    tl.store(x + BLOCK - 1 - index, values - tl.max(values))


@pytest.mark.parametrize("arch", MAIN)
def test_spills_go_through_scratch(arch):
    x = torch.randn(128 * wave_size(arch))
    expected = (x - x.max()).flip(0)
    cramped = {"num_warps": 1, "waves_per_eu": 512 // wave_size(arch)}  # under 128 registers
    stats = run(reverse_in_place, arch, (1,), x, BLOCK=len(x), buffer_ops=False, **cramped)
    assert_same(x, expected)
    assert any(opcode.startswith(("scratch_store", "buffer_store")) for opcode in stats.opcodes)
