"""Each matmul of a shared launch applies its own elementwise ops."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, assert_matches_eager, forced, in_float64, on, ours, randn


def with_epilogue(launches):
    (gemm,) = launches.gemms
    return tuple(gemm.constants["WITH_EPILOGUE"])


def three(x, q, k, v, other):
    return F.linear(x, q).tanh(), F.linear(x, k).relu() * 2, F.linear(x, v).sigmoid() + other


def arguments(*rows):
    return randn(*rows, 64), *(randn(n, 64) / 8 for n in (48, 33, 20)), randn(*rows, 20)


@on("gfx1100", "gfx942", sweep=("gfx1201", "gfx950"))
@pytest.mark.parametrize("rows", [(1,), (37,), (2, 5)], ids=str)
def test_one_kernel_does_it_all(arch, rows, launches):
    with forced(grouped=True):
        assert_matches_eager(ours(three, arch), three, *arguments(*rows))
    assert (len(launches), with_epilogue(launches)) == (1, (1, 2))


@on("gfx1100")
def test_at_dynamic_sizes_and_without_rows(arch, launches):
    with forced(grouped=True):
        compiled = ours(three, arch)
        for rows in (5, 40):
            x, *weights, other = arguments(rows)
            for each in (x, other):
                torch._dynamo.mark_dynamic(each, 0)
            assert_matches_eager(compiled, three, x, *weights, other)
        assert [launch.template for launch in launches] == ["gemm"] * 2
        assert [each.shape for each in compiled(*arguments(0))] == [(0, 48), (0, 33), (0, 20)]


@on("gfx1100")
def test_after_a_split_the_sums_apply_them(arch, launches):
    with forced(grouped=True, split_k=2):
        assert_matches_eager(ours(three, arch), three, *arguments(5))
    assert with_epilogue(launches) == ()


def write_first(y, other):
    other.add_(1)
    return y * other


def write_later(y, other):
    result = y * other
    other.add_(1)
    return result


FOLLOWERS = {
    "also returned": lambda y, other: (y, y.relu()),
    "two results": lambda y, other: (y.relu(), y.sin()),
    "transposed": lambda y, other: y.T.relu() + other,
    "with its transpose": lambda y, other: y + y.T,
    "reshaped across rows": lambda y, other: y.view(8, 32).relu() * other.view(8, 32),
    "broadcast": lambda y, other: y * other[:2, None],
    "a column": lambda y, other: y * other[:, :1],
    "a strided operand": lambda y, other: y - other.T,
    "reduced": lambda y, other: y.relu().sum(0),
    "compared": lambda y, other: y.where(other > 0, -y),
    "in place": lambda y, other: y.relu_().mul_(other),
    "into an input": lambda y, other: other.add_(y),
    "an operand written first": write_first,
    "an operand written later": write_later,
}


@on("gfx1100")
@pytest.mark.parametrize("name", FOLLOWERS)
def test_whatever_follows_keeps_its_meaning(arch, name, launches):
    def function(x, q, k, other):
        other = other[0]
        return F.linear(x, q), FOLLOWERS[name](F.linear(x, k), other), other + 0

    args = randn(16, 64), *randn(2, 16, 64) / 8, randn(1, 16, 16)
    wide = in_float64(args)
    with forced(grouped=True):
        result = ours(function, arch)(*(each.clone() for each in args))
    assert_accurate(result, function(*args), function(*wide))
    assert len(launches.gemms) == (2 if name == "into an input" else 1)


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["triton", "hip"])
@pytest.mark.parametrize("number", [70_000, 2**32 + 5])
def test_a_dynamic_number_keeps_64_bits(arch, kernels, number, launches):
    def function(x, q, k, n):
        return [F.linear(x, weight) * (n * (n % 99_991) % 13) for weight in (q, k)]

    with forced(grouped=True):
        compiled = ours(function, arch, kernels=kernels)
        for n in (number - 1, number):
            assert_matches_eager(compiled, function, *arguments(4)[:3], n)
    assert kernels == "hip" or launches.gemms


@on("gfx1100")
def test_a_factor_from_a_later_size_is_left_to_a_kernel_of_its_own(arch, launches):
    def function(x, q, k):
        first, second = F.linear(x, q), F.linear(x, k)
        return first, second * (second.numel() % 7 + 1)

    with forced(grouped=True):
        compiled = ours(function, arch, reorder_for_locality=False)
        for rows in (5, 40):
            x, q, k, *_ = arguments(rows)
            torch._dynamo.mark_dynamic(x, 0)
            assert_matches_eager(compiled, function, x, q, k)
    assert [launch.template for launch in launches] == ["gemm", None] * 2


@on("gfx1100")
def test_rows_and_numbers_that_depend_on_data(arch, launches):
    def function(x, q, k, v, count):
        x, factor = x[x[:, 0] > 0], count.item()
        return F.linear(x, q), F.linear(x, k).relu(), F.linear(x, v) * factor

    x, *weights, _ = arguments(20)
    with forced(grouped=True):
        compiled = ours(function, arch, reorder_for_locality=False)
        assert_matches_eager(compiled, function, x, *weights, x.new_tensor(3, dtype=torch.long))
    assert with_epilogue(launches) == (1,)


@on("gfx1100")
def test_an_operand_beyond_32_bits(arch, launches):
    def function(x, q, k, far):
        return F.linear(x, q), F.linear(x, k) * far

    x, q, k, *_ = arguments(3)
    far = x.new_empty(2**31 + 64).as_strided((3, 33), (2**30, 1)).copy_(randn(3, 33))
    with forced(grouped=True):
        assert_matches_eager(ours(function, arch), function, x, q, k, far)
    assert with_epilogue(launches) == ()
