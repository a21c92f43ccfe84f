"""The convolution template computes what eager does."""

import dataclasses
import random
import warnings

import pytest
import torch
from conv_helpers import CHIPS, channels_last, check, choosing, convs, random_case, templates
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    assert_trains_like_eager,
    in_float64,
    needs_matrix_cores,
    on,
    ours,
    randn,
)
from torch import nn
from torch.nn import functional

from inductor_rocm.errors import IgnoredOptionWarning

sweep = pytest.mark.sweep


def layer(kind, *args, dtype=torch.float16, **kwargs):
    return kind(*args, **kwargs).to(DEVICE, dtype)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=sweep) for s in range(8, 200))]
)
def test_random_convolutions(seed, launches, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_CHECK_BARRIERS", "1")
    rng, arch = random.Random(seed), None if ON_GPU else CHIPS[seed % len(CHIPS)]
    case, dynamic = random_case(rng), seed % 5 == 4
    print(case)

    def pick(ranked):
        config = rng.choice(ranked[:8])
        splits = config.block_k > 1 and rng.random() < 0.2
        return dataclasses.replace(config, split_k=3) if splits else config

    with choosing(pick):
        result = check(
            templates(lambda *args: case(*args), arch, dynamic=dynamic), case, *case.args
        )
    assert len(convs(launches)) == 1
    assert result.is_contiguous() or result.movedim(1, -1).is_contiguous()


@on("gfx1101", sweep=CHIPS[1:])
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["nchw", "nhwc"])
@needs_matrix_cores
def test_the_bias_and_what_follows_are_fused(arch, layout, launches):
    def block(x, weight, bias, scale, residual):
        y = functional.conv2d(x, weight, bias, padding=1)
        return functional.silu(y * scale[:, None, None] + residual)

    x, weight, residual = (
        layout(randn(*s)) for s in [(2, 16, 9, 7), (24, 16, 3, 3), (2, 24, 9, 7)]
    )
    result = check(templates(block, arch), block, x, weight, randn(24), randn(24), residual)
    assert launches[-1].template == "conv"
    assert len(launches) == (1 if layout is channels_last else 3)  # the two operands are packed
    assert ON_GPU or launches[-1].matrix_instructions
    assert result.stride() == residual.stride() or torch.version.hip


@on("gfx1201")
@needs_matrix_cores
def test_a_transposed_convolution_multiplies_no_zeros(arch, launches):
    up = layer(nn.ConvTranspose2d, 32, 16, 3, stride=2, padding=1, output_padding=1)
    with choosing(lambda ranked: tile(ranked[0], 16, 16, 32)):
        check(templates(up, arch), up, randn(1, 32, 8, 8))
    (launch,) = convs(launches)
    assert ON_GPU or launch.matrix_instructions == 8 * 8 * 9 * 32 * 16 // 16**3


def tile(config, m, n, k):
    settings = {"num_warps": 1, "num_stages": 1, "split_k": 1}
    return dataclasses.replace(config, block_m=m, block_n=n, block_k=k, **settings)


@on("gfx942", sweep=["gfx1101"])
def test_one_graph_serves_every_batch_and_image_size(arch, launches):
    model = nn.Sequential(
        layer(nn.Conv2d, 8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        layer(nn.Conv2d, 16, 16, 3, padding=1, groups=16),
        layer(nn.ConvTranspose2d, 16, 3, 4, stride=2, padding=1),
    )
    compiled = templates(model, arch, dynamic=True)
    check(compiled, model, randn(2, 8, 10, 13))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, model, randn(3, 8, 21, 6))
    assert len(convs(launches)) == 2 * 3


ODD_CALLS = {
    "unbatched": (lambda x, w: functional.conv2d(x, w), [(8, 6, 5), (4, 8, 3, 3)]),
    "same": (lambda x, w: functional.conv1d(x, w, padding="same"), [(2, 8, 11), (4, 8, 4)]),
    "of itself": (lambda x: functional.conv2d(x, x, padding=1), [(4, 8, 3, 3)]),
    "one pixel": (lambda x, w: functional.conv2d(x, w), [(1, 16, 1, 1), (1, 16, 1, 1)]),
    "views": (
        lambda x, w: functional.conv2d(x.permute(0, 3, 1, 2)[:, 1:17, ::2], w.transpose(0, 1)),
        [(2, 9, 5, 19), (16, 8, 3, 3)],
    ),
    "patches": (
        lambda x, w: functional.conv2d(x, w, stride=4).flatten(2).mT + 1,
        [(2, 3, 8, 12), (16, 3, 4, 4)],
    ),
    "into a cat": (
        lambda x, w: torch.cat([x, functional.conv2d(x, w, padding=1).relu()], 1),
        [(2, 8, 5, 5), (8, 8, 3, 3)],
    ),
    "strides read back": (
        lambda x, w: functional.conv2d(functional.conv2d(x, w), w).as_strided((4, 5), (7, 2)),
        [(1, 8, 7, 7), (8, 8, 3, 3)],
    ),
    "as traced by jit": (
        lambda x, w: torch._convolution(x, w, None, [2], [1], [1], False, [0], 1, *[False] * 4),
        [(1, 8, 7, 7), (8, 8, 3, 3)],
    ),
    "channels_last_3d": (
        lambda x, w: functional.conv3d(channels_last(x), channels_last(w), padding=1),
        [(1, 8, 3, 4, 5), (8, 8, 3, 3, 3)],
    ),
}


@on("gfx1101")
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name", [n if i < 1 else pytest.param(n, marks=sweep) for i, n in enumerate(ODD_CALLS)]
)
def test_odd_calls(arch, name, launches):
    function, shapes = ODD_CALLS[name]
    check(templates(function, arch), function, *(randn(*shape) for shape in shapes))
    assert convs(launches)


@on("gfx1101")
def test_an_empty_batch_launches_nothing(arch, launches):
    conv = layer(nn.Conv2d, 8, 4, 3)
    assert check(templates(conv, arch), conv, randn(0, 8, 5, 5)).shape == (0, 4, 3, 3)
    assert not convs(launches)


@on(sweep=["gfx942"])
def test_autocast(arch, launches):
    conv, x = (
        layer(nn.Conv2d, 8, 16, 3, dtype=torch.float32),
        randn(2, 8, 6, 6, dtype=torch.float32),
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        result, eager = templates(conv, arch)(x), conv(x)
    assert_accurate(result, eager, in_float64(conv)(x.double()))
    assert set(convs(launches)[0].dtypes[-3:]) == {torch.bfloat16}


@on("gfx1101")
def test_the_options_that_force_one_side(arch, launches):
    conv, x = layer(nn.Conv1d, 4, 4, 3), randn(1, 4, 9)
    check(ours(conv, arch, conv="miopen"), conv, x)
    assert not convs(launches)
    check(ours(conv, arch, kernels="triton"), conv, x)
    assert len(convs(launches)) == 1


@on("gfx1101")
def test_what_the_template_cannot_take_is_loud(arch, launches):
    conv = layer(nn.Conv2d, 4, 4, 3, bias=False, dtype=torch.float64)
    with pytest.warns(IgnoredOptionWarning, match="leaves aten.convolution to ATen"):
        templates(conv, arch, fx_graph_cache=False)(randn(1, 4, 5, 5, dtype=torch.float64))
    assert not convs(launches)


@on(sweep=["gfx1101"])
def test_freezing_does_not_fold_a_convolution_with_the_library(arch, launches):
    class LearnedInput(nn.Module):
        def __init__(self):
            super().__init__()
            self.start, self.conv = nn.Parameter(torch.randn(1, 8, 4, 4)), nn.Conv2d(8, 8, 3)

        def forward(self, style):
            return self.conv(self.start) * style

    model = LearnedInput().to(DEVICE, torch.float16).eval()
    with torch._inductor.config.patch(freezing=True):
        check(templates(model, arch), model, randn(2, 8, 1, 1))
    assert len(convs(launches)) == 1


@on(sweep=["gfx1101"])
def test_training_with_dynamic_sizes(arch, launches):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3)).to(DEVICE)
    compiled = ours(model.half(), arch, dynamic=True, conv="templates")
    assert_trains_like_eager(compiled, model, randn(2, 3, 6, 7))
    assert [launch.template for launch in launches].count("conv") == 2


@on(sweep=["gfx942", "gfx1101"])
def test_resnet18(arch, launches):
    timm = pytest.importorskip("timm", reason="it comes with the `dev` extra")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError:
        if not ON_GPU:
            raise
        model = timm.create_model("resnet18.a1_in1k")  # without a network, random weights
    model = model.eval().to(DEVICE, torch.float16)
    compiled = templates(model, arch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", IgnoredOptionWarning)
        check(compiled, model, randn(*((8, 3, 224, 224) if ON_GPU else (1, 3, 32, 32))))
    assert len(convs(launches)) == sum(isinstance(each, nn.Conv2d) for each in model.modules())


@on(sweep=["gfx1101", "gfx942"])
@pytest.mark.parametrize("gap", [2**30 + 1024, 2**31 + 1024], ids=["2 GiB", "2^31 elements"])
def test_images_that_lie_far_apart(arch, gap, launches):
    memory = torch.empty(gap + 16 * 25, device=DEVICE, dtype=torch.half)  # mostly never touched
    x = memory.as_strided((2, 16, 5, 5), (gap, 1, 80, 16)).copy_(randn(2, 16, 5, 5))
    conv = layer(nn.Conv2d, 16, 8, 3, padding=1).to(memory_format=torch.channels_last)
    check(templates(conv, arch), conv, x)
    (launch,) = launches
    assert x.data_ptr() in launch.addresses


@pytest.mark.rocm_requires("gpu", memory="12GiB")
@pytest.mark.parametrize("groups", [1, 16])
def test_an_image_of_more_than_2_to_the_31_elements(groups, launches):
    conv = layer(nn.Conv2d, 16, 16, 3, padding=1, groups=groups).to(
        memory_format=torch.channels_last
    )
    x = (
        torch.empty(1, 2**14 + 8, 2**13, 16, device=DEVICE, dtype=torch.half)
        .normal_()
        .movedim(-1, 1)
    )
    with torch.no_grad():
        result, edge = templates(conv, None)(x)[:, :, -15:], x[:, :, -16:]
        assert_accurate(result, conv(edge)[:, :, 1:], in_float64(conv)(edge.double())[:, :, 1:])
    assert "INDEX_DTYPE : tl.constexpr = tl.int64" in convs(launches)[0].source
