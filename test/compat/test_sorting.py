"""Short rows of floats are sorted as integer keys, with the very results of a stable sort."""

import math
import random

import pytest
import torch
from harness import DEVICE, on, ours
from torch._inductor.utils import run_and_get_code

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1.0, -1.0, 1e-40, -1e-40, 6e4]


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize(
    ("length", "dtype", "descending"),
    [
        (2, torch.float32, True),
        (37, torch.float32, False),
        (60, torch.bfloat16, True),
        (128, torch.float16, False),
        pytest.param(512, torch.float32, True, marks=pytest.mark.sweep),
        pytest.param(300, torch.bfloat16, False, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_ties_zeros_and_nans_keep_their_order(arch, length, dtype, descending):
    def sort(x):
        return x.sort(stable=True, descending=descending)

    rng = random.Random(length)
    numbers = [rng.choice([*SPECIAL, *[rng.gauss(0, 9)] * 8]) for _ in range(5 * length)]
    x = torch.tensor(numbers).view(5, length).to(dtype)
    (values, places), (code,) = run_and_get_code(ours(sort, arch), x.to(DEVICE))
    expected = sort(x)
    assert "tl.sort(" in code
    assert torch.equal(places.cpu(), expected.indices)
    torch.testing.assert_close(values.cpu(), expected.values, rtol=0, atol=0, equal_nan=True)
    is_zero = expected.values == 0
    assert torch.equal(values.cpu().signbit()[is_zero], expected.values.signbit()[is_zero])
