"""Siblings in one format share their code, and each still reads and writes its own tensors."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, in_float64, on, randn
from packed_helpers import run, sampled
from projection_helpers import only_configs, projections, rms_norm

from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.siblings import Group

pytestmark = pytest.mark.usefixtures("strict_hip")
sweep = pytest.mark.sweep

K = 256


def launch_siblings(layers, arch, rows, *, normalises, split_k=1):
    """Check the layers' results. Return how many decoders their one kernel has."""
    formats, tensors = zip(*(sampled(name, n, K) for name, n in layers), strict=True)
    args = randn(rows, K) / 8, randn(K) / 8, [randn(n) for _, n in layers], tensors

    def project(x, gain, biases, stored, **how):
        x = rms_norm(x, gain) if normalises else x
        own = zip(formats, stored, biases, strict=True)
        return [F.linear(x, dequantise(*each, **how), bias) for dequantise, each, bias in own]

    serves = PackedTask._serves
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "looks_faster", lambda *_: True)
        patch.setattr(
            PackedTask,
            "_serves",
            lambda task, x: (x.block_n, x.split_k) == (16, split_k) and serves(task, x),
        )
        with only_configs(lambda _: normalises):
            result, launched = run(project, arch, "hip", *args)
    assert_accurate(result, project(*args), project(*in_float64(args), dtype=torch.double))
    (kernel,) = (each for each in launched.hip if each.source.template == "packed_gemm")
    assert len(projections(launched)) == normalises
    return kernel.source.text.count("struct Weights {")


@on("gfx1100", sweep=("gfx942", "gfx1030"))
@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(
    ("layers", "decoders"),
    [
        ([("q4_k", 32), ("q4_k", 64), ("q4_k", 16)], 1),
        ([("q4_0", 48), ("q8_0", 16), ("q8_0", 32), ("q4_0", 16)], 3),
        ([("int4", 32), ("int4", 16), ("int4", 21)], 2),  # only the last has a ragged edge
        pytest.param([("gptq", 32), ("gptq", 16), ("gptq", 16)], 2, marks=sweep),  # N is a stride
        pytest.param([("nf4", 32), ("nf4", 32)], 2, marks=sweep),  # each has its table in LDS
    ],
)
def test_neighbours_in_one_format_have_one_decoder(arch, layers, decoders, normalises):
    assert launch_siblings(layers, arch, 2, normalises=normalises) == decoders


@on("gfx942", sweep=("gfx1100",))
@pytest.mark.parametrize("split_k", [1, 2])
def test_ragged_siblings_share_only_if_they_are_as_wide(arch, split_k):
    layers = [("int4", 21), ("int4", 21), ("int4", 37)]
    assert launch_siblings(layers, arch, 3, normalises=False, split_k=split_k) == 2


@on(sweep=("gfx1201",))
@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "nf4-nested"])
def test_every_format(arch, name, normalises):
    """A nested layer has an operand that the graph computes, and so takes no siblings."""
    layers = [(name, 256), (name, 128), (name, 128)]
    assert launch_siblings(layers, arch, 1, normalises=normalises) <= len(layers)
