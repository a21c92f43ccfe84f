"""Products of complex numbers become real arithmetic, which Inductor fuses."""

import itertools
import math

import pytest
import torch
from harness import DEVICE, assert_accurate, needs_clang, on, ours, randn
from torch import view_as_complex, view_as_real
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_rocm


def pairs(x):
    return view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2)))


def rotated(x, turns):
    return view_as_real(pairs(x) * turns).flatten(-2).to(x.dtype)


def turns_of(*size):
    angles = randn(*size, dtype=torch.float32)
    return torch.polar(torch.ones_like(angles), angles)


def widened(args):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(torch.promote_types(x.dtype, torch.double)), args
    )


# Each takes 2 texts of 5 tokens with 3 heads of 8, and a table for 9 positions.
SPELLINGS = {
    "a slice of a table": lambda x, table: rotated(x, table[2:7].view(1, 5, 1, 4)),
    "heads first": lambda x, table: rotated(x.transpose(1, 2), table[:5]),
    "looked up": lambda x, table: rotated(x, table[torch.arange(5, device=x.device) * 2, None]),
    "joined": lambda x, table: rotated(x, torch.cat([table[:5, :1], table[4:, 1:]], 1)[:, None]),
    "turned back": lambda x, table: rotated(x, table[:5, None].conj()),
    "twice": lambda x, table: rotated(x, table[0] * table[1] * (0.5 - 2j)),
    "by a real": lambda x, table: rotated(x, x[..., :4]),
    "from angles": lambda x, table: rotated(
        x, 1.5 * torch.polar(*pairs(x).real[:, :, None, 0] * 2)
    ),
    "in double": lambda x, table: rotated(x.double(), table[0]).to(x.dtype),
    "by parts": lambda x, table: ((z := pairs(x) * table[0]).real - z.imag).to(x.dtype),
}


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_leaves_nothing_to_aten(arch, name, launches):
    function, args = SPELLINGS[name], (randn(2, 5, 3, 8), turns_of(9, 4))
    result, eager = ours(function, arch)(*args), function(*args)
    assert launches
    assert_accurate(result, eager, function(*widened(args)))
    assert result.stride() == eager.stride()
    assert not inductor_rocm.explain(function, args, arch="gfx1100").library_calls


@on("gfx1100")
def test_gradients_with_dynamic_sizes(arch):
    def function(x, angles):
        return rotated(x, torch.polar(torch.ones_like(angles), angles)[:, None])

    def step(forward, x, angles, upstream):
        x, angles = (each.detach().requires_grad_() for each in (x, angles))
        result = forward(x, angles)
        return result, torch.autograd.grad(result, (x, angles), upstream)

    compiled = ours(function, arch, dynamic=True)
    for tokens in (5, 7):
        args = randn(tokens, 3, 8), randn(tokens, 4, dtype=torch.float32), randn(tokens, 3, 8)
        assert_accurate(
            step(compiled, *args), step(function, *args), step(function, *widened(args))
        )


@on("gfx1100")
@pytest.mark.parametrize("other", [lambda z: z.flip(0), lambda z: z.real, lambda z: 2.0])
def test_infinities_and_nans_are_eagers(arch, other):
    special = [0.0, 1.0, -3.0, math.inf, -math.inf, math.nan]
    x = torch.tensor([*itertools.product(special, repeat=2)], device=DEVICE)

    def function(x):
        return view_as_real(view_as_complex(x)[:, None] * other(view_as_complex(x)))

    torch.testing.assert_close(ours(function, arch)(x), function(x), equal_nan=True, rtol=0, atol=0)


def with_its_product(x, table):
    product = pairs(x) * table
    return view_as_real(product), product


def written_through_its_view(x, table):
    product = pairs(x) * table
    view_as_real(product)[..., 0] += 1
    return view_as_real(product * table)


def table_written_afterwards(x, table):
    result = rotated(x, table)
    table.mul_(table)
    return result, rotated(x, table)


def input_written(x, table):
    pairs(x).mul_(table)
    return rotated(x, table)


@on("gfx1100")
@pytest.mark.parametrize(
    "function",
    [with_its_product, written_through_its_view, table_written_afterwards, input_written],
)
def test_aliases_and_writes(arch, function):
    args = randn(3, 8, dtype=torch.float32), turns_of(3, 4)

    def outcome(each):
        own = [x.clone() for x in args]
        results = tree_leaves(each(*own))
        results[0].mul_(2)  # which shows in its aliases
        return results, own

    torch.testing.assert_close(outcome(ours(function, arch)), outcome(function))


@on("gfx1100")
@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one(arch, rows):
    args = randn(rows, 2, dtype=torch.float32), turns_of(rows, 1)
    torch.testing.assert_close(ours(rotated, arch)(*args), rotated(*args))


@on("gfx1100")
def test_a_table_that_is_conjugated_lazily(arch):
    x, table, compiled = randn(3, 8, dtype=torch.float32), turns_of(3, 4), ours(rotated, arch)
    for each in (table, table.conj()):
        torch.testing.assert_close(compiled(x, each), rotated(x, each))


@on("gfx1100")
def test_a_position_that_is_in_a_tensor(arch):
    def function(x, table, position):
        return rotated(x, table.narrow(0, position.item(), 3))

    args = randn(3, 8, dtype=torch.float32), turns_of(9, 4), torch.tensor(2, device=DEVICE)
    torch.testing.assert_close(ours(function, arch)(*args), function(*args))


@on("gfx1100")
def test_factors_that_the_trace_does_not_show_as_conjugated(arch):
    def function(x, a, b):
        return pairs(x) * b, view_as_real(torch.linalg.solve(a, b, left=False) * b)

    def step(forward):
        product, solved = forward(x, a, b)
        return solved, torch.autograd.grad(product, x, a.conj())

    x, b = randn(3, 6, dtype=torch.float32).requires_grad_(), turns_of(3, 3)
    a = turns_of(3, 3) + 4 * torch.eye(3, device=DEVICE)
    torch.testing.assert_close(step(ours(function, arch)), step(function))


@on("gfx1100")
@pytest.mark.parametrize(
    "turns", [lambda a: torch.polar(a, a), lambda a: pairs(a.repeat(1, 2))[[2, 0, 1]]]
)
def test_an_input_that_eager_does_not_save_may_change_before_the_backward_pass(arch, turns):
    def gradient(forward):
        result = forward(x, changing := angles.clone())
        changing.add_(1)
        return torch.autograd.grad(result, x, x.detach())

    def function(x, angles):
        return rotated(x, turns(angles))

    x, angles = randn(3, 8, dtype=torch.float32).requires_grad_(), randn(3, 4, dtype=torch.float32)
    torch.testing.assert_close(gradient(ours(function, arch)), gradient(function))


@on("gfx1100")
def test_two_views_of_a_product_are_two_tensors(arch):
    def function(table):
        return view_as_real(square := table * table), view_as_real(square)

    one, other = ours(function, arch)(turns_of(3, 4))
    assert one is not other
    assert one.data_ptr() == other.data_ptr()


@needs_clang
def test_decoding_takes_the_rotation_into_the_projection():
    def query(x, weights, table):
        return rotated((x @ weights.T).view(1, 32, 64), table)

    with torch.device("meta"):
        table = torch.empty(32, dtype=torch.cfloat)
        args = torch.empty(1, 2048).half(), torch.empty(2048, 2048).half(), table
    report = inductor_rocm.explain(query, args, arch="gfx1100")
    assert report.launches == 1
