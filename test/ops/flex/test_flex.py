"""FlexAttention with our configs. The emulator gets fewer heads, and in CI fewer cases."""

from unittest import mock

import pytest
import torch
from harness import ON_GPU, assert_accurate, in_float64, needs_gpu, on, ours, randn
from torch._inductor.choices import InductorChoices
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.virtualized import V
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from inductor_rocm.ops.flex import op as flex

pytestmark = on("gfx1100", sweep=["gfx1201", "gfx942"])
BATCH, FEWER = (2, 1) if ON_GPU else (1, 2)


@pytest.fixture(autouse=True)
def _chip(arch, monkeypatch):
    if arch:
        monkeypatch.setenv("INDUCTOR_ROCM_ARCH", arch)


def slow(*values):
    return pytest.param(*values, marks=[] if ON_GPU else pytest.mark.sweep)


def unchanged(score, b, h, m, n):
    return score


def alibi(score, b, h, m, n):
    return score - (m - n).abs() * (h + 1) / 256


def soft_cap(score, b, h, m, n):
    return 2 * torch.tanh(score / 2)


def causal(b, h, m, n):
    return m >= n


def window(b, h, m, n):
    return (m - n).abs() < 150


def most_keys(b, h, m, n):
    return n % 1024 < 700


def plain(q, k, v, score_mod, mask_mod):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    indices = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    scores = score_mod(scores, *indices)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*indices), -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def inputs(queries=384, keys=384, kv_heads=8, head_dim=64, value_dim=None, dtype=torch.bfloat16):
    sizes = (
        (8 // FEWER, queries, head_dim),
        (kv_heads // FEWER, keys, head_dim),
        (kv_heads // FEWER, keys, value_dim or head_dim),
    )
    return [randn(BATCH, *size, dtype=dtype) for size in sizes]


def check(
    tensors, score_mod=unchanged, mask_mod=None, block=128, train=True, pinned=None, **options
):
    q, k, _ = tensors
    sizes = None, None, q.shape[2], k.shape[2]
    mask = mask_mod and create_block_mask(mask_mod, *sizes, device=q.device, BLOCK_SIZE=block)

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, kernel_options=pinned)

    def reference(q, k, v):
        return plain(q, k, v, score_mod, mask_mod)

    gradient = torch.randn_like(reference(*tensors))

    def results(function, tensors):
        output = function(*(each.requires_grad_(train) for each in tensors))
        return [
            output,
            *(torch.autograd.grad(output, tensors, gradient.to(output)) if train else ()),
        ]

    assert_accurate(
        results(ours(attend, None, **options), tensors),
        results(reference, tensors),
        results(reference, in_float64(tensors)),
    )


@pytest.fixture
def offered():
    """Our configs for each template, in compiles that are not cached and may time no template."""
    found, real = {}, flex.flex_configs

    def spy(target, problem, triton):
        found[problem.kernel] = real(target, problem, triton)
        return found[problem.kernel]

    with (
        mock.patch.object(flex, "flex_configs", spy),
        mock.patch.object(
            AlgorithmSelectorCache, "get_inputs", side_effect=AssertionError("timed")
        ),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found


def launched(launches):
    """The constants of each FlexAttention kernel that ran."""
    kinds = {"SPLIT_KV": "decode", "BLOCK_M1": "backward", "BLOCK_M": "forward"}
    return {
        next(kind for name, kind in kinds.items() if name in launch.constants): launch.constants
        for launch in launches
        if "SPARSE_KV_BLOCK_SIZE" in launch.constants
    }


def assert_ours_ran(launches, offered, *kernels):
    ran = launched(launches)
    assert set(ran) == set(offered) == set(kernels)
    for kernel, constants in ran.items():
        blocks = [{k: v for k, v in config.items() if k.isupper()} for config in offered[kernel]]
        assert any(each.items() <= constants.items() for each in blocks), (constants, blocks)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        slow({}, {"score_mod": alibi}),
        slow({"head_dim": 128, "kv_heads": 2}, {"mask_mod": causal}),
        slow({"head_dim": 80, "value_dim": 48, "queries": 300, "keys": 411}, {"mask_mod": window}),
        slow(
            {"dtype": torch.float16}, {"score_mod": soft_cap, "mask_mod": causal, "block": (32, 16)}
        ),
        ({"dtype": torch.float32, "head_dim": 32}, {"mask_mod": causal}),
        slow({"head_dim": 256}, {"mask_mod": causal}),
    ],
    ids=["score_mod", "grouped", "ragged", "small blocks", "fp32", "wide"],
)
def test_results_and_gradients(launches, offered, shape, settings):
    check(inputs(**shape), **settings)
    assert_ours_ran(launches, offered, "forward", "backward")


@pytest.mark.parametrize(
    ("queries", "kv_heads", "settings"),
    [
        (1, 2, {"mask_mod": most_keys}),
        slow(3, 8, {"score_mod": soft_cap, "max_autotune": True}),
        slow(100, 2, {"mask_mod": most_keys}),
    ],
    ids=["one query", "three", "more rows than a block"],
)
def test_decoding(launches, offered, queries, kv_heads, settings):
    check(inputs(queries, 4000, kv_heads, head_dim=128), train=False, **settings)
    assert_ours_ran(launches, offered, "decode")
    assert launched(launches)["decode"]["SPLIT_KV"] > 1


def test_a_captured_bias_and_dynamic_lengths(launches, offered):
    bias = randn(384, 384, dtype=torch.float32)

    def biased(score, b, h, m, n):
        return score + bias[m, n]

    tensors = inputs(head_dim=128)
    for each in tensors:
        torch._dynamo.maybe_mark_dynamic(each, 2)
    check(tensors, biased, train=False)
    assert_ours_ran(launches, offered, "forward")


@pytest.mark.parametrize("pinned", [slow({"fwd_BLOCK_M": 16, "BLOCK_N": 16, "bwd_BLOCK_N1": 32})])
def test_the_users_kernel_options_hold(pinned, launches, offered):
    check(inputs(), mask_mod=causal, pinned=pinned)
    assert_ours_ran(launches, offered, "forward", "backward")
    ran = launched(launches)
    assert (ran["forward"]["BLOCK_M"], ran["forward"]["BLOCK_N"]) == (16, 16)
    assert ran["backward"]["BLOCK_N1"] == 32


@needs_gpu
def test_only_our_compiles_get_our_configs(launches, offered):
    unusual = {"BLOCK_M": 16, "BLOCK_N": 32, "num_warps": 2, "num_stages": 1}
    tensors = inputs()
    with mock.patch.object(flex, "flex_configs", lambda *_: [unusual]):
        check(tensors, train=False)
        assert launched(launches)["forward"]["BLOCK_M"] == 16
        torch.compile(flex_attention)(*tensors)
        assert launched(launches)["forward"]["BLOCK_M"] > 16


def test_the_users_own_choices_handler_holds(launches, offered):
    class Own(InductorChoices):
        def get_flex_attention_fwd_configs(self, *args):
            (usual,) = super().get_flex_attention_fwd_configs(*args)
            return [type(usual)(32, 16, 1, 2)]

    with V.set_choices_handler(Own()):
        check(inputs(), train=False)
    assert (launched(launches)["forward"]["BLOCK_M"], offered) == (32, {})
