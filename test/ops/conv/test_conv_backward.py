"""A convolution's gradients, and the kernels for depthwise and small groups."""

import itertools
import random
import warnings
from dataclasses import replace

import pytest
import torch
from conv_helpers import channels_last, check, convs, dense_conv, random_case, templates
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    assert_trains_like_eager,
    in_float64,
    on,
    operands_of,
    randn,
    runtime_of,
)
from nvidia_cards import H200
from torch import nn
from torch.profiler import ProfilerActivity, profile

from inductor_rocm.errors import IgnoredOptionWarning
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.ops.conv.weights.problem import WeightsProblem
from inductor_rocm.ops.conv.weights.task import WeightsTask
from inductor_rocm.options import Options
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.tuning.untimed import first_that_fits, misfit

sweep = pytest.mark.sweep


def weight_gradients(launches):
    return [launch for launch in launches if launch.template == "conv_weights"]


def task_of(problem, arch):
    return ConvTask(None, runtime_of(arch), Options(conv="templates")).about(problem)


@on("gfx1101", "gfx942")
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(s, marks=sweep) for s in range(2, 20))])
def test_any_geometry(arch, seed, launches):
    case = random_case(random.Random(f"{seed} {arch}"))
    args = [each.detach().requires_grad_() for each in case.args if each is not None]
    upstream = torch.randn_like(case(*case.args))

    def step(function, args):
        output = function(*args, *[None] * (len(args) == 2))
        return torch.autograd.grad(output, args, upstream.to(output.dtype))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = step(templates(case, arch), args)
        assert_accurate(result, step(case, args), step(case, in_float64(args)))
    assert (len(convs(launches)), len(weight_gradients(launches))) == (2, 1)


@on("gfx1100", sweep=("gfx942", "gfx1030"))
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=sweep) for s in range(1, 8))])
def test_any_config_passes_the_tuners_check(arch, seed):
    rng = random.Random(f"{seed} {arch}")
    for groups, group_in, group_out in [(1, 24, 40), (24, 1, 1), (8, 4, 4), (6, 2, 3), (8, 2, 8)]:
        problem = dense_conv(
            2,
            rng.choice([(37,), (9, 12), (14, 7), (5, 4, 6)]),
            groups * group_in,
            groups * group_out,
            rng.choice([1, 3, 5]),
            stride=rng.choice([1, 1, 2]),
            groups=groups,
            bias=False,
            transposed=rng.random() < 0.3,
            channels_last=rng.random() < 0.6,
            dynamic=rng.random() < 0.3,
        )
        for each in (problem, WeightsProblem.of(problem))[groups == 1 :]:
            task = task_of(each, arch)
            config = rng.choice(task.configs[:6])
            operands = operands_of(task, task.scratch_bytes(config))
            launch = task.candidate(config).load(task.runtime, operands)
            assert operands.wrong_answer(launch, [None]) is None, f"{each}: {config}"


@on("gfx1100")
def test_a_network_trains_without_the_library_and_repeats_itself(arch, launches):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 16, 5, padding=2, groups=16),
    ).to(DEVICE)
    compiled, x = templates(model, arch), randn(2, 3, 20, 23, dtype=torch.float32)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("error", IgnoredOptionWarning)
        assert_trains_like_eager(compiled, model, x)
        with profile(activities=[ProfilerActivity.CPU]) as events:
            runs = [torch.autograd.grad(compiled(x).sum(), [*model.parameters()]) for _ in range(2)]
    ops = [event.name for event in events.events() if event.name.startswith("aten::")]
    assert not [name for name in ops if "convolution" in name or "batch_norm" in name]
    assert len(weight_gradients(launches)) == 3 * 2
    assert all(map(torch.equal, *runs))


@on(sweep=("gfx1100",))
@pytest.mark.parametrize("groups", [1, 16])
def test_many_pixels_and_dynamic_sizes(arch, groups, launches):
    model = nn.Conv2d(16, 16, 3, stride=2, padding=1, groups=groups).to(DEVICE).half()
    compiled = templates(model, arch)
    for side in (200, 7):
        x = channels_last(randn(3, 16, side, side + 1))
        torch._dynamo.mark_dynamic(x, [2, 3])
        assert_trains_like_eager(compiled, model, x)
    assert len({each.source for each in weight_gradients(launches)}) == 1
    assert weight_gradients(launches)[0].constants["SPLIT_K"] > (32 if groups > 1 else 1)


@on("gfx1100", sweep=("gfx942",))
def test_groups_that_share_a_tile_keep_their_infinities_to_themselves(arch, launches):
    layer, x = nn.Conv2d(32, 32, 3, groups=8).to(DEVICE).half(), channels_last(randn(1, 32, 9, 9))
    compiled = templates(layer, arch)
    check(compiled, layer, x)
    assert convs(launches)[0].constants["MERGED"] > 1
    with torch.no_grad():
        clean = compiled(x)
        x[0, 5, 4, 4] = torch.inf
        result = compiled(x)
    is_spoilt = torch.zeros_like(clean, dtype=torch.bool)
    is_spoilt[0, 4:8, 2:5, 2:5] = True
    assert torch.equal(result.isinf(), is_spoilt)
    assert torch.equal(result[~is_spoilt], clean[~is_spoilt])


@pytest.mark.parametrize("library_wins", [False, True])
def test_each_gradient_competes_with_the_library(library_wins, rig, launches):
    rig.claimed_by_problem = lambda _, is_library: 1e-3 if is_library == library_wins else 2e-3
    layer = nn.Conv2d(16, 16, 3, stride=2).to(DEVICE).half().to(memory_format=torch.channels_last)
    assert_trains_like_eager(rig.compile(layer), layer, channels_last(randn(1, 16, 8, 8)))
    assert len(convs(launches)) + len(weight_gradients(launches)) == (0 if library_wins else 3)


# The batch, the image's side, the channels, the kernel, the stride and the groups.
REAL_LAYERS = [
    (32, 224, 3, 64, 7, 2, 1),
    (32, 56, 64, 256, 1, 1, 1),
    (32, 28, 256, 256, 3, 2, 1),
    (2, 64, 320, 320, 3, 1, 1),
    (32, 56, 96, 96, 7, 1, 96),
    (32, 56, 144, 144, 3, 2, 144),
    (32, 56, 128, 128, 3, 1, 32),
]


@pytest.mark.skipif(ON_GPU, reason="it reads AMD's assembly")
@on(sweep=("gfx1030", "gfx1100", "gfx1201", "gfx942"))
def test_no_kernel_for_a_real_layer_spills(arch):
    for (batch, side, *sizes, stride, groups), is_weights in itertools.product(REAL_LAYERS, (0, 1)):
        named = {"stride": stride, "groups": groups, "bias": False, "channels_last": True}
        problem = dense_conv(batch, (side, side), *sizes, **named)
        task = task_of(WeightsProblem.of(problem) if is_weights else problem, arch)
        resources = task.candidate(first_that_fits(task)).spec.resources()
        assert misfit(resources, task.target.chip) is None, task.problem


@pytest.mark.skipif(bool(torch.version.hip), reason="it reads NVIDIA's assembly")
def test_nvidias_weight_gradient_has_wide_loads_and_no_pairs_of_short_integers():
    def ptx(before, kernel, stride, **tile):
        named = {"stride": stride, "dtype": "bf16", "bias": False, "channels_last": True}
        problem = WeightsProblem.of(dense_conv(64, (224, 224), before, 64, kernel, **named))
        task = WeightsTask(problem, EmulatedRuntime(torch.device("cpu"), H200))
        return task.candidate(replace(task.configs[0], **tile)).spec.build().asm["ptx"]

    stem, later = ptx(3, 7, 2, block_n=256, block_k=16, num_warps=8), ptx(64, 3, 1)
    assert "s16x2" not in stem + later  # from which ptxas 12.8 drops the padding
    assert "cp.async" in later
    assert "ld.global.b16" not in later
