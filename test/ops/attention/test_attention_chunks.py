"""The calls that no fused kernel takes are computed in chunks, with memory linear in the length."""

import functools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.distributed as dist
from attention_helpers import TRAINING, assert_like_eager, by_math, qkv, sdpa, templates, tiled
from harness import DEVICE, on, ours, randn
from torch import nn
from torch.func import grad, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor

import inductor_rocm
from inductor_rocm.errors import QuadraticAttentionWarning
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.attention import chunks, subclasses

pytestmark = pytest.mark.filterwarnings("error::inductor_rocm.errors.QuadraticAttentionWarning")
F32, F64 = torch.float32, torch.float64


@pytest.fixture(autouse=True)
def chunk_rows(monkeypatch):
    """Rule out PyTorch's fused kernels, make the chunks small, and list their sizes."""
    rows, attend = [], chunks._attend
    monkeypatch.setattr(chunks, "_CHUNK_SCORES", 1)
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 8)
    monkeypatch.setattr(subclasses, "_CHUNK_ROWS", 8)
    monkeypatch.setattr(chunks, "_attend", lambda *x: rows.append(x[5].size(-2)) or attend(*x))
    with sdpa_kernel(SDPBackend.MATH):
        yield rows


@on("gfx1101")
@pytest.mark.parametrize(
    ("sizes", "mask", "flags", "options"),
    [
        ({"dtype": F64, "kv_heads": 1}, None, {"is_causal": True, "enable_gqa": True}, {}),
        ({"dtype": F64, "keys": 1}, (20, 1), {}, {}),
        ({"width": 520, "value_width": 8, "keys": 13}, (2, 1, 13), {"scale": 0.03}, {}),
        ({"dtype": torch.bfloat16}, "bool", {}, {"mode": "lite"}),
    ],
    ids=["float64", "one key", "wide head", "lite"],
)
def test_results_and_gradients(arch, sizes, mask, flags, options, chunk_rows, launches):
    inputs = qkv(2, queries=20, **sizes)
    if mask == "bool":
        inputs.append(randn(20, 20) > 0)
        inputs[3][5] = False
    elif mask:
        inputs.append(randn(*mask, dtype=inputs[0].dtype).requires_grad_())
    function = functools.partial(sdpa, **flags)
    compiled = ours(lambda *x: function(*x), arch, **options)
    if inputs[0].dtype == F64:
        results = [each(*inputs) for each in (compiled, function)]
        gradients = [torch.autograd.grad(out, inputs, out.detach()) for out in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]))
    else:
        assert_like_eager(compiled, function, *inputs)
    assert chunk_rows == [8, 8, 4] * 2


@on("gfx1101")
def test_one_graph_serves_every_length(arch, chunk_rows, launches):
    compiled = ours(lambda q: sdpa(q, q, q, is_causal=True), arch, dynamic=True)
    with torch.inference_mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for length in (9, 25):
            q = randn(2, 3, length, 4, dtype=F64)
            torch.testing.assert_close(compiled(q), sdpa(q, q, q, is_causal=True))
    assert chunk_rows == [8, 1, 8, 8, 8, 1]


def loss(x, bias):
    return sdpa(x, x.sin(), x.cos(), bias).square().sum()


def by_dual_numbers(x, bias):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x.cos()), bias)).tangent


TRANSFORMS = {
    "vmap": vmap(loss, (1, None)),
    "grad": grad(loss, (0, 1)),
    "grad for each sample": vmap(grad(loss, (0, 1)), (0, None)),
    "jvp": lambda *x: jvp(loss, x, x),
    "jvp of grad": lambda *x: jvp(grad(loss), x, x),
    "jacrev": jacrev(lambda x, bias: sdpa(x, x, x, bias)[0, 0, 0]),
    "dual numbers": by_dual_numbers,
}


@on("gfx942")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sweep] * (name in ("vmap", "grad", "jvp", "jacrev")))
        for name in TRANSFORMS
    ],
)
def test_transforms(arch, name, chunk_rows, launches):
    inputs = randn(2, 2, 12, 4, dtype=F64), randn(12, 12, dtype=F64)
    transform = TRANSFORMS[name]
    torch.testing.assert_close(ours(lambda *x: transform(*x), arch)(*inputs), transform(*inputs))
    assert set(chunk_rows) == {8, 4}


@on(sweep=["gfx942"])
def test_a_transform_under_autocast(arch, chunk_rows, launches):
    def function(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return vmap(lambda x: sdpa(x, x, x))(x)

    x = randn(2, 2, 12, 4, dtype=F32)
    torch.testing.assert_close(ours(function, arch)(x), sdpa(x, x, x).to(function(x).dtype))
    assert chunk_rows == [8, 4]


@on("gfx1101")
def test_dropout_is_the_same_in_both_passes(arch, chunk_rows, launches):
    """With the identity for values, the output is the weights, and their gradient follows."""
    q, k = qkv(queries=20, dtype=F32, trains=False)[:2]
    v = torch.eye(20, device=DEVICE).expand(1, 2, 20, 20).clone().requires_grad_()
    weights = ours(lambda *x: sdpa(*x, dropout_p=0.25), arch, mode="lite")(q, k, v)
    kept = weights != 0
    assert 0.68 < kept.float().mean() < 0.82
    torch.testing.assert_close(weights, sdpa(q, k, v) * kept / 0.75)
    torch.testing.assert_close(
        torch.autograd.grad(weights, v, kept.float())[0], weights.mT @ kept.float()
    )
    assert len(chunk_rows) == 6


@on("gfx1101")
def test_dropout_in_float64_is_not_silent(arch, launches):
    q = randn(1, 1, 8, 4, dtype=F64)
    for _ in range(2):  # nor when Inductor could have cached it
        torch.compiler.reset()
        with pytest.warns(QuadraticAttentionWarning, match="dropout"):
            assert not ours(lambda q: sdpa(q, q, q, dropout_p=1.0), arch)(q).any()


@on("gfx1101")
def test_a_deterministic_gradient_of_a_shared_mask(arch, chunk_rows, launches):
    inputs = *qkv(2, queries=20, width=16), randn(20).requires_grad_()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with tiled():
            assert_like_eager(ours(lambda *x: sdpa(*x), arch), sdpa, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert templates(launches) == TRAINING
    assert not any("atomic_add" in launch.source for launch in launches)
    assert chunk_rows == [8, 8, 4]


@on(sweep=["gfx1101"])
def test_a_wrapper_subclass_is_sliced(arch, launches):
    q = TwoTensor(*(randn(1, 2, 20, 4, dtype=F32) for _ in range(2)))
    result = ours(lambda q: sdpa(q, q, q, is_causal=True), arch)(q)
    for got, x in ((result.a, q.a), (result.b, q.b)):
        torch.testing.assert_close(got, sdpa(x, x, x, is_causal=True))
    assert len(launches.gemms) == 2 * 3 * 2


@on("gfx1101")
def test_a_dtensor_that_is_sharded_by_heads_gets_our_kernels(arch, launches, tmp_path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def function(*inputs):
        return sdpa(*(DTensor.from_local(x, mesh, [Shard(1)]) for x in inputs)).to_local()

    dist.init_process_group(init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh(DEVICE, (1,))
        with tiled():
            assert_like_eager(ours(function, arch), sdpa, *qkv(queries=20, width=16))
    finally:
        dist.destroy_process_group()
    assert templates(launches) == TRAINING


@on("gfx1101")
@pytest.mark.parametrize("training", [False, True])
def test_weights_that_nobody_reads_are_not_computed(arch, training, launches):
    """The second text is all padding, which gives NaN where the weights were asked for."""
    module = nn.MultiheadAttention(32, 2, batch_first=True).to(DEVICE).train(training)
    padding = torch.arange(20, device=DEVICE) >= torch.tensor([[13], [0]], device=DEVICE)

    def function(x):
        out, _ = module(x, x, x, key_padding_mask=padding)
        return out

    x = randn(2, 20, 32, dtype=F32)
    with torch.no_grad(), tiled():
        result, expected = ours(function, arch)(x), function(x)
    torch.testing.assert_close(result, expected, equal_nan=True)
    assert templates(launches) == ["attention"]


def test_the_report_shows_linear_memory():
    q = torch.empty(1, 4, 8192, 576, dtype=torch.bfloat16, device="meta", requires_grad=True)
    explain = functools.partial(inductor_rocm.explain, backward=True, arch="gfx1200")
    report = by_math(lambda q: explain(lambda q: sdpa(q, q, q), q))(q)
    assert report.peak_bytes < 8 * 36 * MIB  # the scores would take 1 GiB
    assert "in chunks" in report.notes[0]
    assert "not 576" in report.notes[0]
