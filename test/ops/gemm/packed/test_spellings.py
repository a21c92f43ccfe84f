"""Each spelling, from the model's code to the kernel's result."""

import pytest
import spellings
import torch
import torch.nn.functional as F
from harness import ON_GPU, on, randn
from packed_helpers import LANGUAGES, assert_like_a_matmul, check_layer, packed_launches, run

import inductor_rocm

pytestmark = pytest.mark.usefixtures("strict_hip")

WAYS = [(kernels, rows) for rows in (1, 40) for kernels in LANGUAGES]
# The main suite reads every spelling in test_reading.py, and here runs each third in one way.
CASES = [
    pytest.param(name, *way, marks=() if 3 * at == number % 12 else pytest.mark.sweep)
    for number, name in enumerate(spellings.SPELLINGS)
    for at, way in enumerate(WAYS)
]


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(("name", "kernels", "rows"), CASES)
def test_a_spelling_is_read_as_stored(arch, name, kernels, rows):
    function, make = spellings.SPELLINGS[name]
    check_layer(function, make(), arch, kernels, rows)


@on("gfx1201")
@pytest.mark.parametrize(
    ("name", "rows"), list(zip(spellings.UNREAD, (1, 20, 3, 1, 4, 2, 2, 2), strict=True))
)
def test_what_is_not_read_is_still_right(arch, name, rows):
    function, make = spellings.UNREAD[name]
    x, bias, tensors = randn(rows, spellings.K), randn(spellings.N), make()
    result, launched = run(
        lambda x, bias, *t: F.linear(x, function(*t), bias), arch, "triton", x, bias, *tensors
    )
    assert_like_a_matmul(result, x, function(*tensors), bias)
    assert not packed_launches(launched)


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
@pytest.mark.parametrize("rows", [1, 4])
def test_with_few_rows_it_is_not_written_and_explain_says_why(rows):
    n, k = 4096, 4096

    def layer(x, packed, scale):
        values = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, 128)
        return F.linear(x, (values * scale[..., None]).tanh().view(n, k))

    with torch.device("meta"):
        args = torch.empty(rows, k).half(), torch.empty(n, k // 2).byte(), torch.empty(n, 32).half()
    report = inductor_rocm.explain(layer, args, arch="gfx1100")
    assert report.peak_bytes - sum(each.nbytes for each in args) < n * k // 8
    assert not report.library_calls
    assert "A weight of 4096x4096 is not read as it is stored, because it applies aten.tanh" in str(
        report
    )
