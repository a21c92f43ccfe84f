"""Where the installed Triton has dropped a chip, HIP takes over."""

import pytest
import torch
from harness import assert_matches_eager, needs_clang, randn

from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.runtime import triton_support


@pytest.fixture
def newer_triton(monkeypatch):
    monkeypatch.setattr(triton_support, "version", lambda: "3.9.0")
    monkeypatch.setattr(triton_support, "compiler_knows", lambda *_: False)


def test_only_rdna2_is_in_doubt(newer_triton):
    dropped = {chip.family for chip in CHIPS.values() if triton_support.triton_has_dropped(chip)}
    assert dropped == {"RDNA2"}


@needs_clang
@pytest.mark.parametrize("rows", [2, 40])
def test_a_model_runs_with_default_options(rows, newer_triton, strict_hip, launched):
    def model(x, weight, image, kernel):
        y = torch.nn.functional.linear(x, weight).softmax(-1)[None, None]
        attended = torch.nn.functional.scaled_dot_product_attention(y, y, y)
        return attended, torch.conv2d(image, kernel).relu()

    compiled = torch.compile(model, backend="inductor_rocm", options={"arch": "gfx1030"})
    args = randn(rows, 32), randn(16, 32), randn(1, 4, 6, 6), randn(4, 4, 3, 3)
    assert_matches_eager(compiled, model, *args)
    assert launched.hip
    assert not launched.triton
