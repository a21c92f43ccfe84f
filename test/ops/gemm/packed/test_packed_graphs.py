"""Packed weights among a model's other ops: siblings, adapters, training, aliases and odd sizes."""

import pytest
import spellings
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, assert_accurate, forced, in_float64, needs_gpu, on, ours, randn
from hip_helpers import recording
from packed_helpers import LANGUAGES, assert_like_a_matmul, packed_launches, run, sampled
from projection_helpers import only_configs

import inductor_rocm
from inductor_rocm.compat.inductor_fixes.asserts import have_messages
from inductor_rocm.emulator.errors import KernelTrap
from inductor_rocm.heuristics.gemm.packed import StreamConfig
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.siblings import Group

pytestmark = pytest.mark.usefixtures("strict_hip")

N, K = 40, 256
in_both = pytest.mark.parametrize("kernels", LANGUAGES)


def check(model, arch, kernels, args, stored, packed=1, **options):
    """`model` takes `args` and then N x K weights, which here are dequantised from `stored`."""

    def whole(args, tensors):
        return model(
            *args, *(dequantise(*own) for (dequantise, _), own in zip(stored, tensors, strict=True))
        )

    tensors = [own for _, own in stored]
    result, launched = run(whole, arch, kernels, args, tensors, **options)
    weights = [dequantise(*in_float64(own), dtype=torch.double) for dequantise, own in stored]
    assert_accurate(result, whole(args, tensors), model(*in_float64(args), *weights))
    assert len(packed_launches(launched)) == packed
    return launched


def count(launched):
    return len(launched.hip) + len(launched.triton)


@on("gfx1100")
@in_both
@pytest.mark.parametrize("rows", [1, 40])
def test_a_bias_and_an_epilogue_take_no_launch(arch, kernels, rows):
    def layer(x, bias, residual, w):
        return F.silu(F.linear(x, w, bias)) + residual

    args = randn(1, rows, K), randn(N), randn(1, rows, N)
    assert count(check(layer, arch, kernels, args, [sampled("q4_0", N, K)])) == 1


@on("gfx1201")
@pytest.mark.parametrize(
    ("kernels", "rows"), [("hip", 1), ("hip", 5), ("triton", 1), ("triton", 20)]
)
def test_siblings_of_different_formats_share_a_launch(arch, kernels, rows, monkeypatch):
    def project(x, b1, b2, b3, q, k, v):
        return F.linear(x, q, b1).relu(), F.linear(x, k, b2) * 2, F.linear(x, v, b3)

    monkeypatch.setattr(Group, "looks_faster", lambda *_: True)
    stored = [sampled("q4_k", 72, K), sampled("q4_k", 24, K), sampled("q6_k", 21, K)]
    args = randn(rows, K) / 64, randn(72), randn(24), randn(21)
    assert packed_launches(check(project, arch, kernels, args, stored))[0]["siblings"] == 2


@on("gfx942")
@in_both
def test_siblings_with_k_split(arch, kernels, monkeypatch):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    split = StreamConfig(
        block_m=2, block_n=8, block_k=32, num_warps=1, num_stages=1, split_k=2, lanes_n=2
    )
    monkeypatch.setattr(PackedTask, "hip_configs", lambda _: [split])
    monkeypatch.setattr(PackedTask, "takes_gates", False)
    with forced(grouped=True, split_k=2, block_k=64), only_configs(lambda _: False):
        launched = check(
            gated,
            arch,
            kernels,
            [randn(2, 1024)],
            [sampled("int4", N, 1024), sampled("nf4", N, 1024)],
        )
    assert count(launched) == 2
    assert packed_launches(launched)[0]["split_k"] == 2


@on("gfx1100")
@in_both
def test_one_compile_serves_any_number_of_rows(arch, kernels):
    dequantise, tensors = sampled("q5_k", N, K)
    layer = ours(
        lambda x, *t: F.linear(x, dequantise(*t)), arch, kernels=kernels, dynamic=True, blas="none"
    )
    with recording() as launched:
        for at, rows in enumerate((5, 2, 19, 70)):
            with torch._dynamo.config.patch(error_on_recompile=at > 0):
                x = randn(rows, K) / 64
                assert_like_a_matmul(layer(x, *tensors), x, dequantise(*tensors))
    assert len(packed_launches(launched)) == 4


def int4(packed, scale):
    return (spellings.pairs(packed).unflatten(1, (-1, 64)) * scale[..., None]).flatten(1)


@on("gfx1100")
def test_weights_of_another_size_are_compiled_for(arch):
    layer = ours(
        lambda x, *t: F.linear(x, int4(*t)), arch, kernels="hip", dynamic=True, blas="none"
    )
    with recording() as launched:
        for n, k in ((24, 128), (32, 192)):
            x, tensors = randn(3, k), (spellings.bits(n, k // 2), spellings.scales(n, k // 64))
            assert_like_a_matmul(layer(x, *tensors), x, int4(*tensors))
    assert len(packed_launches(launched)) == 2


@on("gfx1100")
def test_a_zero_point_and_a_mask_that_are_dynamic_numbers(arch):
    def dequantised(packed, scale, zero):
        return ((packed & 2 * zero - 1).to(scale.dtype) - zero) * scale

    layer = ours(
        lambda x, *t: F.linear(x, dequantised(*t)), arch, kernels="hip", dynamic=True, blas="none"
    )
    x, tensors = randn(3, K), (spellings.bits(N, K), spellings.scales(N, 1))
    with recording() as launched:
        for zero in (8, 32):
            assert_like_a_matmul(layer(x, *tensors, zero), x, dequantised(*tensors, zero))
    assert len(packed_launches(launched)) == 2


@on("gfx1100")
def test_sizes_stay_dynamic_near_the_recompile_limit_and_only_there(arch):
    def packed_calls(widths):
        torch.compiler.reset()
        layer = ours(lambda x, *t: F.linear(x, int4(*t)), arch, dynamic=True, blas="none")
        with recording() as launched, torch._dynamo.config.patch(recompile_limit=3):
            for n in widths:
                x, tensors = randn(3, 192), (spellings.bits(n, 96), spellings.scales(n, 3))
                assert_like_a_matmul(layer(x, *tensors), x, int4(*tensors))
        return len(packed_launches(launched))

    assert packed_calls([24, 32, 40]) == 1
    assert packed_calls([48]) == 1  # and not from the graph that Inductor has cached


@on("gfx1100")
def test_one_compile_serves_any_batch_that_shares_the_weights(arch):
    tensors = spellings.bits(N, K // 2), spellings.scales(N, K // 64)
    layer = ours(lambda x, *t: x.transpose(0, 1) @ int4(*t).T, arch, blas="none")
    with recording() as launched:
        for batch in (2, 5):
            x = randn(3, batch, K)
            torch._dynamo.mark_dynamic(x, 1)
            assert_like_a_matmul(layer(x, *tensors), x.transpose(0, 1), int4(*tensors))
    assert len(packed_launches(launched)) == 2


@on("gfx1100")
def test_a_write_between_two_matmuls_of_weights_that_are_not_read(arch):
    def model(x, values, scale):
        weights = (values.to(x.dtype) * scale).tanh()
        first = x @ weights
        weights[:, 7] = 0
        return first, x @ weights

    args = randn(2, K), spellings.bits(K, N, dtype=torch.int8), spellings.scales(N) / 4
    assert_accurate(ours(model, arch)(*args), model(*args), model(*in_float64(args)))


@on("gfx1100")
def test_a_size_that_the_user_marks_stays_dynamic(arch):
    layer = ours(lambda x, *t: F.linear(x, int4(*t)), arch)
    for at, n in enumerate((24, 33)):
        x, tensors = randn(3, 128), (spellings.bits(n, 64), spellings.scales(n, 2))
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(error_on_recompile=at > 0):
            assert_like_a_matmul(layer(x, *tensors), x, int4(*tensors))


FORMS = {
    "on the left": lambda x, w: w @ x.T,
    "on the left, with a bias": lambda x, w: torch.addmm(x[:, 0], w, x.T, beta=0.5, alpha=2),
    "with factors": lambda x, w: torch.addmm(x[:, :N], x, w.T, beta=-2, alpha=0.25),
    "a bias that is not read": lambda x, w: torch.addmm(x[:, :N] / 0, x, w.T, beta=0),
    "einsum": lambda x, w: torch.einsum("bsk,nk->bsn", x.view(2, 3, K), w),
    "a batch that shares it": lambda x, w: torch.bmm(x.view(2, 3, K), w.T.expand(2, K, N)),
    "along its other axis": lambda x, w: x[:, :N] @ w,
    "a part of it": lambda x, w: F.linear(x[:, 128:], w[8:, 128:]),
    "returned too": lambda x, w: (F.linear(x, w), w),
}


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_matmul(arch, form):
    check(FORMS[form], arch, "hip", [randn(6, K)], [sampled("int4", N, K)])


@on("gfx1100")
@pytest.mark.parametrize("size", [(0, N, K), (3, 0, K), (3, N, 0), (3, 1, K), (1, 2, 64)], ids=str)
def test_sizes_of_0_and_1(arch, size):
    m, n, k = size

    def layer(x, bias, packed, scale):
        return F.linear(
            x, (spellings.pairs(packed).view(n, k // 64, 64) * scale[..., None]).view(n, k), bias
        )

    args = (
        randn(m, k),
        randn(n),
        spellings.bits(n * k // 2 + 1)[1:].view(n, k // 2),
        spellings.scales(n, k // 64),
    )
    torch.testing.assert_close(
        run(layer, arch, "triton", *args)[0], layer(*args), rtol=2e-3, atol=2e-2
    )


WRITES = {
    "before": lambda x, p, s: F.linear(x, int4(p.bitwise_xor_(0x5A), s.mul_(2))),
    "between": lambda x, p, s: F.linear(x, (int4(p, s), p.zero_(), s.add_(1))[0]),
    "after": lambda x, p, s: (F.linear(x, int4(p, s)), p.zero_(), s.add_(1))[0],
    "between siblings": lambda x, p, s: [
        F.linear(x, int4(p, s)),
        p.index_fill_(0, s[0].long(), 7),
        F.linear(x, int4(p, s)),
    ][::2],
    "through an alias": lambda x, p, s: F.linear(x, (int4(p, s), p.view(-1)[::3].fill_(1))[0]),
    "to unread weights": lambda x, p, s: F.linear(
        x, (int4(p, s).sin(), p.index_fill_(0, s[0].long(), 7))[0]
    ),
}


@on("gfx1100")
@pytest.mark.parametrize("when", WRITES)
def test_a_write_to_the_packed_tensors(arch, when, monkeypatch):
    monkeypatch.setattr(Group, "looks_faster", lambda *_: True)
    x, tensors = randn(2, K) / 8, spellings.nibbles()
    expected_tensors = [each.clone() for each in tensors]
    expected = WRITES[when](x, *expected_tensors)
    torch.testing.assert_close(
        run(WRITES[when], arch, "triton", x, *tensors)[0], expected, rtol=4e-3, atol=4e-3
    )
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


@on("gfx1100")
@in_both
def test_new_values_are_read_at_each_call(arch, kernels):
    function, make = spellings.SPELLINGS["with_its_table_in_a_buffer"]
    layer = ours(lambda x, *t: F.linear(x, function(*t)), arch, kernels=kernels, blas="none")
    x, tensors = randn(2, K), make()
    for _ in range(2):
        assert_like_a_matmul(layer(x, *tensors), x, function(*tensors))
        tensors[0].bitwise_not_(), tensors[2].copy_(tensors[2].flip(0) * 3)


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the GPU's context")
@in_both
def test_a_group_that_does_not_exist_is_an_error(kernels, capfd):
    dequantise, tensors = sampled("gptq", N, K)
    tensors[3][77] = K // 128
    with pytest.raises(KernelTrap) as raised:
        run(lambda x, *t: F.linear(x, dequantise(*t)), "gfx1100", kernels, randn(1, K), *tensors)
    if kernels == "hip" or have_messages():
        message = str(raised.value) + capfd.readouterr().err
        assert "an index of a packed weight is out of bounds" in message


ADAPTERS = {
    "plain": lambda w, up, down, s: w + 0.5 * up @ down,
    "as ComfyUI": lambda w, up, down, s: w.clone().add_(
        (0.7 * torch.mm(up.float(), down.float())).reshape(w.shape).type(w.dtype)
    ),
    "two, and a tensor": lambda w, up, down, s: (up @ down) * s + (w - (down.T @ up.T).T / 3),
    "addmm": lambda w, up, down, s: torch.addmm(w, up, down, alpha=0.25),
}


@on("gfx1100")
@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, None) for name in ADAPTERS), ("as ComfyUI", True)]
)
def test_an_adapter_leaves_the_weights_packed(arch, name, dynamic):
    def layer(x, up, down, strength, bias, w):
        return F.linear(x, ADAPTERS[name](w, up, down, strength), bias)

    args = randn(3, K), randn(N, 4) / 8, randn(4, K) / 8, randn(1) + 2, randn(N)
    check(layer, arch, "triton", args, [sampled("q4_1", N, K)], dynamic=dynamic)


NEAR_ADAPTERS = {
    "a scale for each row": lambda w, up, down: w + up[:, :1] * (up @ down),
    "subtracted from": lambda w, up, down: up @ down - w,
    "multiplied": lambda w, up, down: w * (up @ down),
    "normalised after": lambda w, up, down: F.normalize(w + up @ down, dim=1),
    "reshaped": lambda w, up, down: w + (down.T @ up.T).reshape(w.shape),
    "a row for all": lambda w, up, down: w + up[:1] @ down,
}


@on("gfx1100")
@pytest.mark.parametrize("name", NEAR_ADAPTERS)
def test_what_only_resembles_an_adapter(arch, name):
    dequantise, tensors = sampled("q4_1", N, K)
    x, up, down = randn(3, K), randn(N, 4) / 4, randn(4, K) / 4

    def layer(x, up, down, *stored):
        return F.linear(x, NEAR_ADAPTERS[name](dequantise(*stored), up, down))

    exact = F.linear(
        x.double(), NEAR_ADAPTERS[name](dequantise(*tensors).double(), up.double(), down.double())
    )
    assert_accurate(
        run(layer, arch, "triton", x, up, down, *tensors)[0], layer(x, up, down, *tensors), exact
    )


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
@pytest.mark.parametrize(("rounded_to", "is_read"), [(torch.float, True), (torch.bfloat16, False)])
def test_an_adapter_is_not_taken_out_of_a_coarser_rounding(rounded_to, is_read):
    def layer(x, up, down, *stored):
        return F.linear(x, (int4(*stored) + up @ down).to(rounded_to).half())

    args = randn(3, K), randn(N, 4), randn(4, K), spellings.bits(N, K // 2), spellings.scales(N, 4)
    report = str(inductor_rocm.explain(layer, args, arch="gfx1100"))
    assert ("is read as it is stored" in report) == is_read


def qlora(x, up, down, w):
    return F.linear(x, w) + x @ down.T @ up.T


@on("gfx1100", sweep=("gfx942", "gfx1201"))
@pytest.mark.parametrize(
    ("name", "kernels"), [("nf4-nested", "hip"), ("q4_k", "triton"), ("gptq", "hip")]
)
def test_the_inputs_gradient_reads_the_packed_weights(arch, name, kernels):
    dequantise, tensors = sampled(name, 64, K)
    leaves, gradient = [randn(20, K) / 8, randn(64, 8) / 8, randn(8, K) / 8], randn(20, 64) / 8

    def step(model, leaves, last):
        leaves = [each.detach().requires_grad_() for each in leaves]
        output = model(*leaves, last)
        return [output, *torch.autograd.grad(output, leaves, gradient.to(output.dtype))]

    def model(x, up, down, stored):
        return qlora(x, up, down, dequantise(*stored))

    saved = []
    with (
        recording() as launched,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        result = step(ours(model, arch, kernels=kernels, blas="none"), leaves, tensors)
    exact = step(qlora, [each.double() for each in leaves], dequantise(*tensors).double())
    assert_accurate(result, step(model, leaves, tensors), exact)
    assert len(packed_launches(launched)) == 2
    assert not any(each.is_floating_point() and each.numel() >= 64 * K for each in saved)


@on("gfx1100")
@pytest.mark.parametrize("writes", [False, True])
def test_a_scale_can_be_trained_and_the_codes_changed_meanwhile(arch, writes):
    def model(x, scale, packed):
        output = F.linear(x, int4(packed, scale))
        if writes:
            packed.bitwise_not_()
        return output

    def step(model, *leaves):
        leaves = [each.detach().requires_grad_() for each in leaves]
        return torch.autograd.grad(model(*leaves, packed.clone()).square().sum(), leaves)

    x, (packed, scale) = randn(5, K) / 16, spellings.nibbles()
    assert_accurate(
        step(ours(model, arch), x, scale),
        step(model, x, scale),
        step(model, x.double(), scale.double()),
    )


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
@pytest.mark.parametrize("name", ["q4_k", "nf4"])
def test_training_with_an_adapter_writes_no_weight(name):
    n, k = 4096, 4096
    row = FORMATS[name]
    with torch.device("meta"):
        stored = [torch.empty(size, dtype=dtype) for size, dtype in row.tensors(n, k, torch.half)]
        leaves = [
            torch.empty(size, dtype=torch.half, requires_grad=True)
            for size in ((256, k), (n, 16), (16, k))
        ]

    def model(x, up, down, *stored):
        return qlora(x, up, down, row.weight(stored, n, torch.half))

    report = inductor_rocm.explain(model, (*leaves, *stored), backward=True, arch="gfx1100")
    assert report.peak_bytes - sum(each.nbytes for each in stored) < n * k
    assert sum(kernel.template == "packed_gemm" for kernel in report.kernels) == 2


@on("gfx1100")
def test_under_autocast_and_with_the_option_that_torchao_sets(arch):
    dequantise, tensors = sampled("q8_0", N, K, torch.float32)
    x = randn(1, K, dtype=torch.float32)
    with (
        torch.autocast(DEVICE, torch.bfloat16),
        torch._inductor.config.patch(coordinate_descent_tuning=True),
    ):
        result, launched = run(lambda x, *t: F.linear(x, dequantise(*t)), arch, "hip", x, *tensors)
    assert_like_a_matmul(result, x.bfloat16(), dequantise(*tensors).bfloat16())
    assert len(packed_launches(launched)) == 1


@on("gfx1100")
def test_a_users_own_pass_still_runs(arch):
    seen, (dequantise, tensors) = [], sampled("int8", N, K)
    _, launched = run(
        lambda x, *t: F.linear(x, dequantise(*t)),
        arch,
        "hip",
        randn(1, K),
        *tensors,
        joint_custom_pre_pass=seen.append,
    )
    assert len(seen) == len(packed_launches(launched)) == 1


@needs_gpu
@pytest.mark.parametrize("rows", [1, 200])
def test_a_tuned_step_is_captured(rows):
    stored = [sampled(name, 256, 1024) for name in ("q4_k", "q6_k", "iq4_xs")]

    def project(x):
        return [F.linear(x, dequantise(*tensors)) for dequantise, tensors in stored]

    for tensor in (each for _, tensors in stored for each in tensors):
        torch._dynamo.mark_static_address(tensor)
    compiled, counters = (
        torch.compile(project, backend="inductor_rocm", mode="reduce-overhead"),
        torch._dynamo.utils.counters,
    )
    counters.clear()
    for _ in range(4):
        for result, (dequantise, tensors) in zip(
            compiled(x := randn(rows, 1024) / 256), stored, strict=True
        ):
            assert_like_a_matmul(result, x, dequantise(*tensors))
    assert not counters["inductor"]["cudagraph_skips"]


@on("gfx1100")
def test_a_matmul_of_two_dtypes_raises_as_in_eager(arch):
    x, integers = (
        randn(2, 8, dtype=torch.float32),
        torch.ones(8, 8, dtype=torch.long, device=DEVICE),
    )
    with pytest.raises(RuntimeError, match="same dtype"):
        ours(torch.mm, arch)(x, integers)


def test_explain_without_tuning_keeps_our_kernel_for_a_few_rows():
    weight, stored = sampled("int4", 64, 256)
    report = inductor_rocm.explain(
        lambda x, *stored: F.linear(x, weight(*stored)),
        (randn(1, 256), *stored),
        arch="gfx1100",
        tune="off",
    )
    assert [kernel.template for kernel in report.kernels] == ["packed_gemm"]


def test_the_embeddings_of_tokens_are_no_packed_weights():
    """An int64 has a bit for each of 64 columns."""

    def model(tokens, table, gain, weights):
        return F.linear(F.embedding(tokens, table) * gain, weights)

    args = (
        torch.zeros(2, dtype=torch.long),
        *(torch.empty(x).half() for x in [(99, 64), 64, (8, 64)]),
    )
    report = inductor_rocm.explain(model, args, arch="gfx1100")
    assert not report.notes
    assert [kernel.template for kernel in report.kernels if kernel.template] == ["gemm"]
