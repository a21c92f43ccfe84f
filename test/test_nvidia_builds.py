"""What only NVIDIA's compiler needs. The device path is tested on such a GPU."""

import pytest
import torch
from conv_helpers import dense_conv
from harness import forced
from nvidia_cards import H200

import inductor_rocm
from inductor_rocm import backend
from inductor_rocm.heuristics.conv import ConvConfig
from inductor_rocm.ops.conv.weights.problem import WeightsProblem
from inductor_rocm.ops.conv.weights.task import WeightsTask
from inductor_rocm.ops.epilogues import epilogue_judge
from inductor_rocm.runtime.emulated import EmulatedRuntime


def test_a_first_layers_padding_is_not_added_in_pairs_of_16_bits():
    """ptxas 12.8 drops the constant of such a sum, and the kernel then reads outside the image."""
    layer = dense_conv(64, (224, 224), 3, 64, 7, stride=2, bias=False, channels_last=True)
    task = WeightsTask(WeightsProblem.of(layer), EmulatedRuntime(torch.device("cpu"), H200))
    config = ConvConfig(block_m=64, block_n=256, block_k=16, num_warps=8, num_stages=2)
    assembly = task.candidate(config).spec.build().asm["ptx"]
    assert "wgmma" in assembly
    assert "s16x2" not in assembly


@pytest.mark.parametrize(
    ("tile", "tensors", "is_fused"),
    [(256, 1, True), (256, 2, False), pytest.param(128, 2, True, marks=pytest.mark.sweep)],
)
def test_an_epilogue_that_would_spill_is_refused_unbuilt(tile, tensors, is_fused, monkeypatch):
    monkeypatch.setattr(backend, "epilogue_judge", lambda _: epilogue_judge(lambda _: H200))
    with torch.device("meta"):
        bias, args = torch.empty(512).half(), [torch.empty(512, 512).half() for _ in range(4)]

    def layer(bias, a, b, *others):
        return sum(others[:tensors], (a @ b).relu() * bias)

    with forced(block_m=128, block_n=tile, num_warps=8):
        report = inductor_rocm.explain(layer, [bias, *args], arch="gfx942", kernels="triton")
    assert (report.launches == 1) == is_fused
