"""A config is chosen without a matmul's factors and running sum. It must not spill with them."""

import pytest
import torch
import torch.nn.functional as F
from harness import ON_GPU, on

import inductor_rocm
from inductor_rocm.cache.entry import Outcome
from inductor_rocm.compat.triton_build import Resources, TritonSpec
from inductor_rocm.tuning.selection import Selector

pytestmark = pytest.mark.skipif(ON_GPU, reason="it reads AMD's assembly")
OTHERS = ("gfx1030", "gfx1100")


def meta(*size, learns=True):
    return torch.empty(size, dtype=torch.bfloat16, device="meta", requires_grad=learns)


def templates_of_a_step(model, inputs, arch):
    kernels = inductor_rocm.explain(model, inputs, backward=True, arch=arch).kernels
    assert [kernel.name for kernel in kernels if kernel.spills] == []
    return [kernel for kernel in kernels if kernel.template]


@on("gfx942", sweep=(*OTHERS, "gfx1201"))
def test_no_kernel_of_a_large_head_spills(arch):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    inputs = meta(16384, 4096), meta(151936, 4096), meta(16384, learns=False).long()
    assert any("add_product" in each.name for each in templates_of_a_step(loss, inputs, arch))


@on("gfx1201", sweep=(*OTHERS, "gfx942"))
def test_no_kernel_of_a_layer_with_an_adapter_spills(arch):
    def layer(x, weight, down, up):
        return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 2

    inputs = meta(4096, 4096), meta(14336, 4096, learns=False), meta(16, 4096), meta(14336, 16)
    ranks = {each.config.get("thin_rank") for each in templates_of_a_step(layer, inputs, arch)}
    assert 16 in ranks or arch == "gfx1030"  # whose large matmuls are in HIP


def test_the_next_fastest_serves_where_a_factor_makes_the_winner_spill(rig, monkeypatch):
    refitted, seen = Selector.refitted, []

    def with_a_spill(selector, task, config, variant):
        spilling, resources = variant.candidate(config).spec, TritonSpec.resources
        monkeypatch.setattr(
            TritonSpec,
            "resources",
            lambda spec: Resources(0, 256, 9) if spec == spilling else resources(spec),
        )
        seen.append((selector.timing(task), refitted(selector, task, config, variant)))
        return seen[-1][1]

    def model(bias, a, b):
        return torch.addmm(bias, a, b, alpha=3)

    monkeypatch.setattr(Selector, "refitted", with_a_spill)
    rig.claimed_seconds = {"library": 9e-3, 0: 3e-3, 1: 1e-3, 2: 2e-3}
    inputs = torch.randn(3, 64, 64).half()
    torch.testing.assert_close(rig.compile(model)(*inputs), model(*inputs), atol=0.1, rtol=1e-2)
    ((entry, config),) = seen
    slower = [each for each in entry.trials if each.config and each.outcome is Outcome.TIMED]
    assert config == min(slower, key=lambda each: each.seconds).config != entry.best.config
