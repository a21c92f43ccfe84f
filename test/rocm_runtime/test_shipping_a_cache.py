"""The recipe: tune an unchanged script once, and take the results to another machine."""

import pytest
import torch
from harness import assert_matches_eager
from standin.pytorch import rocm

import inductor_rocm
from inductor_rocm import cli

pytestmark = [pytest.mark.rocm_runtime, pytest.mark.sweep]


def script():
    """Return how many kernels the first call launched."""
    torch.manual_seed(0)
    a = torch.randn(64, 64).half()
    with inductor_rocm.enable(blas="none"):
        assert_matches_eager(torch.compile(torch.mm), torch.mm, a, a)
    return len(rocm.device.launches)


def test_the_second_machine_times_nothing(new_machine, tmp_path):
    file = str(tmp_path / "tuning.json")
    with new_machine("RX 7800 XT") as first:
        assert first.run(script) > 4
        assert first.run(cli.main, ["cache", "export", file]) == 0
    with new_machine("RX 7800 XT") as second:
        assert second.run(cli.main, ["cache", "import", file]) == 0
        assert second.run(script) == 1
