"""The virtual device gets the code that a card does, and takes a model's own Triton kernels."""

import json

import pytest
import torch
import triton
import triton.language as tl
import virtual_cases
from harness import DEVICE, ON_GPU, assert_matches_eager, on, ours, python, randn
from torch.nn.attention.flex_attention import flex_attention

import inductor_rocm

emulated = pytest.mark.skipif(ON_GPU, reason="is about CPU tensors")


@pytest.fixture(scope="module")
def on_a_card():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a GPU build of torch")
    variables = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return json.loads(python(virtual_cases.__file__, env=variables).stdout)


@emulated
def test_cpu_tensors_get_the_code_of_a_card(on_a_card):
    virtual = {case: virtual_cases.code_of(case, "cpu", arch="RX 7700 XT") for case in on_a_card}
    assert virtual == on_a_card


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["triton", "hip"])
def test_a_scatter_that_rocm_partitions(kernels, arch):
    def scatter(x, index, values):
        return x.index_put([index], values, accumulate=True)

    index = torch.randint(16, (2**14,), device=DEVICE)
    args = (
        torch.zeros(16, 8, device=DEVICE),
        index,
        torch.randint(-9, 9, (2**14, 8)).to(DEVICE).float(),
    )
    counters = torch._dynamo.utils.counters
    counters.clear()
    result = ours(scatter, arch, kernels=kernels, fx_graph_cache=False)(*args)
    assert torch.equal(result, scatter(*args))
    if arch and hasattr(torch._inductor.config, "_partitioned_scatter_default"):
        assert counters["inductor"]["partitioned_scatter_applied"] == 1


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["count"])
@triton.jit
def scale_and_add(x, total, factor, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        total + i, tl.load(total + i, i < count) + tl.load(x + i, i < count) * factor, i < count
    )


def with_own_kernel(x):
    total, count = x.cos(), x.numel()
    scale_and_add[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, total, 0.5, count)
    return total.relu()


@on("gfx1100", sweep=["gfx942"])
@pytest.mark.parametrize("kernels", ["triton", "hip"])
def test_a_models_own_kernel_runs(kernels, arch, launches):
    compiled = ours(with_own_kernel, arch, kernels=kernels, dynamic=True)
    for count in (300, 77):
        x = randn(count, dtype=torch.float32)
        assert_matches_eager(compiled, lambda x: (x.cos() + x * 0.5).relu(), x)
    assert sum(launch.name.startswith("scale_and_add") for launch in launches) == 2


@pytest.mark.sweep
def test_explain_builds_flex_attention_and_a_models_own_kernel():
    def model(x):
        y = with_own_kernel(x)
        return flex_attention(y, y + 1, y + 2, lambda score, b, h, m, n: score + (n - m) / 8)

    x = torch.empty(1, 2, 128, 64, device="meta", dtype=torch.half)
    kernels = inductor_rocm.explain(model, x, arch="gfx1201").kernels
    assert any(kernel.name.startswith("scale_and_add") for kernel in kernels)
    assert ["flex" in k.name for k in kernels if "v_wmma" in k.assembly] == [True]


@emulated
@pytest.mark.parametrize("backend", ["eager", "inductor_rocm"])
def test_without_an_arch_the_cpu_is_the_cpu(backend):
    torch.compiler.reset()
    x = torch.randn(1, 1, 128, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        torch.compile(flex_attention, backend=backend)(x, x, x)


@on("gfx1100")
def test_no_frame_repeats_in_a_compiles_stack(arch):
    """A profile of the compile would have cycles."""
    options = {"check_stack_no_cycles_TESTING_ONLY": True, "fx_graph_cache": False}
    assert_matches_eager(ours(torch.neg, arch, **options), torch.neg, randn(8))
