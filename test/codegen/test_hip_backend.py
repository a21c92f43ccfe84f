"""`kernels="hip"` as a user meets it: models, reports, fallbacks, caches and graph capture."""

import copy
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    ON_GPU,
    ROOT,
    assert_accurate,
    assert_trains_like_eager,
    in_float64,
    needs_clang,
    needs_gpu,
    on,
    ours,
    python,
    randn,
)
from hip_helpers import assert_same, check_exact, check_near, in_hip
from test_models import load
from torch import nn

import inductor_rocm
from inductor_rocm import templates
from inductor_rocm.errors import HipFallbackWarning, MissingDependency
from inductor_rocm.testing.models import TransformerBlock


def mlp(dtype):
    layers = nn.Linear(48, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 24), nn.Softmax(-1)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def train(forward, model, batches):
    """Return the output at each step, and the weights at the end."""
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []
    for x, labels in batches:
        outputs.append(forward(x))
        F.nll_loss(outputs[-1].log(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*outputs, *model.parameters()]


def check_training(arch, dtype, launched, **options):
    model = mlp(dtype)
    eager, wide = copy.deepcopy(model), in_float64(model)
    batches = [(randn(40, 48, dtype=dtype), torch.randint(24, (40,), device=DEVICE))] * 4
    compiled = in_hip(model, arch, **options)
    results = train(lambda x: compiled(x).clone(), model, batches)
    reference = train(wide, wide, in_float64(batches))
    assert_accurate(results, train(eager, eager, batches), reference)
    first, last = (F.nll_loss(results[step].log(), batches[0][1]) for step in (0, 3))
    assert last < first / 2
    launched.assert_all_hip()
    assert ON_GPU or not launched.triton  # NVIDIA has no HIP kernel for these products


@on("gfx1100", "gfx942", sweep=("gfx1201", "gfx90a", "gfx950"))
def test_an_mlp_trains(arch, launched):
    check_training(arch, torch.float16, launched)


@on(sweep=("gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950"))
def test_an_mlp_trains_in_bfloat16(arch, launched):
    check_training(arch, torch.bfloat16, launched)


@needs_gpu
def test_an_mlp_trains_under_graph_capture(launched):
    check_training(None, torch.float16, launched, mode="reduce-overhead", blas="auto")
    assert len(launched.hip) < 4 * len(set(launched.hip))  # not at each step, as a replay has none


@on(sweep=("gfx1201", "gfx950"))
def test_a_transformer_block_trains_with_dynamic_shapes(arch, launched):
    block = TransformerBlock(64, heads=2).to(DEVICE, torch.float16)
    compiled = in_hip(block, arch, dynamic=True)
    for size in ((2, 24, 64), (3, 17, 64)):
        assert_trains_like_eager(compiled, block, randn(*size))
    launched.assert_all_hip()


@on(sweep=("gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950"))
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_a_pretrained_model(arch, name, launched):
    import transformers

    if "gpt2" in name:
        kind, config = transformers.AutoModelForCausalLM, transformers.GPT2Config(n_layer=2)
    else:
        kind, config = transformers.AutoModel, transformers.BertConfig(num_hidden_layers=2)
    model, tokens = load(kind, name, config)
    model.half()  # fp32 products have only the Triton template
    with torch.no_grad():
        result = in_hip(model, arch, fullgraph=False)(**tokens)[0]
        assert_accurate(result, model(**tokens)[0], in_float64(model)(**tokens)[0])
    launched.assert_all_hip()
    assert ON_GPU or not launched.triton


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["hip", "triton"])
def test_a_saved_scalar_may_be_overwritten(arch, kernels):
    a, b = (torch.tensor(value, device=DEVICE, requires_grad=True) for value in (7.0, 2.0))
    result = in_hip(torch.fmod, arch, kernels=kernels)(a, b)
    assert [g.item() for g in torch.autograd.grad(result, [a, b])] == [1, -3]


@on("gfx1100")
def test_foreach_ops_and_branches(arch):
    def step(weights, gradients, flag):
        scaled = torch._foreach_add(torch._foreach_mul(gradients, 0.5), weights)
        return scaled, torch.cond(flag.sum() > 0, lambda x: x + 1, lambda x: x.relu(), [scaled[0]])

    tensors = [[randn(size).float() for size in (7, 64, 64, 1000)] for _ in range(2)]
    kernels = check_exact(step, arch, *tensors, randn(3))
    assert len(set(kernels)) < len(kernels)  # tensors of one size share a kernel


def partly_inexpressible(x):
    return x.cumsum(1), x.T.softmax(0).sum(1), torch.special.bessel_j0(x[0])


@on("gfx942")
def test_what_the_fuser_cannot_express_falls_back_alone(arch, launched):
    check = in_hip(partly_inexpressible, arch)
    x = randn(20, 50).float()
    torch.testing.assert_close(check(x), partly_inexpressible(x))
    assert launched.hip
    assert len(launched.generated_triton) == 2


@needs_clang
def test_the_report_has_hip_kernels_and_says_what_fell_back():
    report = inductor_rocm.explain(
        partly_inexpressible, randn(20, 50), arch="gfx942", kernels="hip"
    )
    reasons = {k.fallback_reason for k in report.kernels if k.language == "triton"}
    assert reasons == {"the fuser has no op 'scan'", "the fuser has no op 'bessel_j0'"}
    assert all(reason in str(report) for reason in reasons)
    kernels = [kernel for kernel in report.kernels if kernel.language == "hip"]
    assert kernels
    for kernel in kernels:
        assert "#include" not in kernel.source
        assert f"{kernel.name}:" in kernel.assembly
        assert f".vgpr_count:     {kernel.vgprs}\n" in kernel.assembly
        assert f".group_segment_fixed_size: {kernel.lds_bytes}\n" in kernel.assembly
        assert (kernel.template, kernel.fallback_reason, kernel.spills) == (None, None, 0)
        assert kernel.waves_per_simd == 8
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


@needs_clang
@pytest.mark.parametrize(
    "arch",
    [
        "gfx1201",
        *(
            pytest.param(arch, marks=pytest.mark.sweep)
            for arch in ("gfx1100", "gfx90a", "gfx942", "gfx950")
        ),
    ],
)
def test_a_training_step_has_no_triton_kernel(arch):
    model, x = mlp(torch.float16), randn(40, 48)
    report = inductor_rocm.explain(model, x, backward=True, arch=arch, kernels="hip")
    assert {(k.language, k.template) for k in report.kernels} == {("hip", None), ("hip", "gemm")}


@on("gfx1100")
def test_other_compiles_keep_triton(arch, launched):
    x = randn(64)
    for compile_with in (in_hip, ours, in_hip):
        torch.compiler.reset()
        assert_same(compile_with(torch.neg, arch)(x), -x)
    assert (len(launched.hip), len(launched.triton)) == (2, 1)


@on("gfx1100")
def test_without_a_compiler_kernels_are_triton_and_that_is_not_remembered(
    arch, launched, monkeypatch, tmp_path
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def refuse(backend):
        raise MissingDependency("there is no run-time compiler")

    x = randn(64)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ziglang", None)
        patch.setenv("ROCM_PATH", "/nonexistent")
        patch.setattr("inductor_rocm.runtime.gpu.find_rtc", refuse)
        with pytest.warns(HipFallbackWarning, match="pip install ziglang|no run-time compiler"):
            assert_same(in_hip(torch.abs, arch)(x), x.abs())
    assert (len(launched.hip), len(launched.triton)) == (0, 1)
    check_exact(torch.abs, arch, x)


@on("gfx1100")
def test_a_failed_build_falls_back_with_the_log(arch, launched, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = randn(64)
    with monkeypatch.context() as patch:
        patch.setattr(templates, "with_headers", lambda text: "#error a planted fault")
        with pytest.warns(HipFallbackWarning, match=r"(?s)\.hip for .*a planted fault"):
            assert_same(in_hip(torch.sign, arch)(x), x.sign())
    assert (len(launched.hip), len(launched.triton)) == (0, 1)
    check_exact(torch.sign, arch, x)  # the graph was not cached


@on("gfx1100")
def test_an_assertions_message_may_hold_anything(arch):
    def checked(x):
        torch._assert_async((x < 99).all(), "''' \" \\ 100%s é")
        return x.exp()

    check_near(checked, arch, randn(64))


RELOAD = """
import sys, torch
from unittest import mock
from harness import randn
from hip_helpers import in_hip, recording
from torch._dynamo.utils import counters
from inductor_rocm.runtime.hip import build

x = randn(5, 33).float().requires_grad_()
with recording() as launched, mock.patch.object(build, "_archive", wraps=build._archive) as built:
    y = in_hip(torch.nn.Softmax(1), sys.argv[1] or None, dynamic=True)(x)
    gradients = [torch.autograd.grad(out, x, x)[0] for out in (y, x.softmax(1))]
torch.testing.assert_close(*gradients)
launched.assert_all_hip()
print(counters["inductor"]["fxgraph_cache_hit"], built.call_count)
"""


@on("gfx942")
def test_a_new_process_reloads_both_graphs_and_builds_nothing(arch, tmp_path):
    def run():
        env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path}
        return python(
            "-c", RELOAD, arch or "", env=env, cwd=ROOT / "test" / "codegen"
        ).stdout.split()

    assert [run(), run()] == [["0", "2"], ["2", "0"]]
