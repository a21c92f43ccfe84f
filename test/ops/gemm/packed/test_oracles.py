"""Each format against code that we did not write. The packages are needed only here."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, needs_gpu, on, randn
from packed_helpers import CHIPS, LANGUAGES, assert_like_a_matmul, packed_launches, run, sampled

from inductor_rocm.ops.gemm.packed.gguf import BLOCK_TYPES

pytestmark = pytest.mark.usefixtures("strict_hip")

N, K = 40, 512
WAYS = [(chip, kernels, rows) for rows in (1, 40, 3) for kernels in LANGUAGES for chip in CHIPS]


def across_chips(names, start=0):
    """The sweep takes each name on every chip in every way, and the main suite in one."""
    ways = list(dict.fromkeys((None, *way[1:]) for way in WAYS)) if ON_GPU else WAYS
    cases = [
        pytest.param(
            name, *way, marks=() if at == (start + 7 * number) % len(ways) else pytest.mark.sweep
        )
        for number, name in enumerate(names)
        for at, way in enumerate(ways)
    ]
    return pytest.mark.parametrize(("name", "arch", "kernels", "rows"), cases)


def check(layer, weights, arch, kernels, rows, bias=None):
    x = randn(rows, K, dtype=weights.dtype) / (weights.float().std().item() * K**0.5)
    with torch.no_grad():
        result, launched = run(layer, arch, kernels, x)
    assert_like_a_matmul(result, x, weights, bias)
    assert [each["language"] for each in packed_launches(launched)] == [kernels]


def gguf_blocks(name):
    gguf = pytest.importorskip("gguf")
    dequantise, (blocks,) = sampled("gguf-mxfp4" if name == "MXFP4" else name.lower(), N, K)
    kind = gguf.GGMLQuantizationType[name]
    return (
        dequantise,
        blocks,
        kind,
        torch.from_numpy(gguf.quants.dequantize(blocks.cpu().numpy(), kind)),
    )


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_our_block_types_are_ggmls(name):
    _, blocks, _, expected = gguf_blocks(name)
    assert np.array_equal(BLOCK_TYPES[name].dequantise(blocks.cpu()), expected)


@across_chips(BLOCK_TYPES)
def test_gguf(name, arch, kernels, rows):
    dequantise, blocks, _, expected = gguf_blocks(name)
    check(lambda x: F.linear(x, dequantise(blocks)), expected.half(), arch, kernels, rows)


@across_chips([name for name in BLOCK_TYPES if name != "MXFP4"], start=11)
def test_diffusers_layer(name, arch, kernels, rows):
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")
    _, blocks, kind, _ = gguf_blocks(name)
    layer = utils.GGUFLinear(K, N, bias=True, compute_dtype=torch.bfloat16, device=DEVICE)
    layer.weight = utils.GGUFParameter(blocks, quant_type=kind)
    weights = utils.dequantize_gguf_tensor(layer.weight).bfloat16()
    check(layer, weights, arch, kernels, rows, layer.bias.detach().bfloat16())


@across_chips(["int4", "int4 with zeros", "int8 groups", "int8", "fp8"], start=3)
def test_torchao(name, arch, kernels, rows):
    q = pytest.importorskip("torchao.quantization")
    groups = {"granularity": q.PerGroup(64)}
    config = {
        "int4": lambda: q.IntxWeightOnlyConfig(torch.int4, **groups),
        "int4 with zeros": lambda: q.IntxWeightOnlyConfig(
            torch.int4, mapping_type=q.MappingType.ASYMMETRIC, **groups
        ),
        "int8 groups": lambda: q.IntxWeightOnlyConfig(torch.int8, **groups),
        "int8": lambda: q.Int8WeightOnlyConfig(set_inductor_config=False),
        "fp8": lambda: q.Float8WeightOnlyConfig(set_inductor_config=False),
    }[name]()
    layer = torch.nn.Linear(K, N, bias=False, device=DEVICE, dtype=torch.bfloat16)
    q.quantize_(layer, config)
    with torch._inductor.config.patch(coordinate_descent_tuning=True):  # as torchao would set it
        check(layer, layer.weight.dequantize().bfloat16(), arch, kernels, rows)


@across_chips(["nf4", "nf4 nested", "fp4", "nf4 in bf16 storage"], start=5)
def test_bitsandbytes(name, arch, kernels, rows):
    bnb = pytest.importorskip("bitsandbytes")
    storage = torch.bfloat16 if "storage" in name else torch.uint8
    settings = {"quant_type": name[:3], "compress_statistics": "nested" in name}
    codes, state = bnb.functional.quantize_4bit(randn(N, K), **settings, quant_storage=storage)
    weights, bias = bnb.functional.dequantize_4bit(codes, state), randn(N)
    check(
        lambda x: bnb.matmul_4bit(x, codes.t(), state, bias=bias),
        weights,
        arch,
        kernels,
        rows,
        bias,
    )


def pack_in_words(values, axis, order=range(8)):
    """With numpy, as GPTQ's and AWQ's packers do."""
    nibbles = np.moveaxis(values.cpu().numpy().astype(np.uint32), axis, -1)
    nibbles = nibbles.reshape(*nibbles.shape[:-1], -1, 8)
    words = sum(nibbles[..., source] << 4 * at for at, source in enumerate(order))
    return torch.from_numpy(np.moveaxis(words, -1, axis).astype(np.int32).copy()).to(DEVICE)


@across_chips(["gptq", "gptq in act order", "awq", "compressed-tensors"], start=2)
def test_integers_that_are_packed_by_the_published_rule(name, arch, kernels, rows):
    values, zeros = torch.randint(16, (K, N)), torch.randint(1, 16, (K // 128, N))
    scales, groups = (torch.rand(K // 128, N) / 16).half(), torch.arange(K) // 128
    groups = groups[torch.randperm(K)] if "act order" in name else groups
    if name == "awq":
        tensors = [
            *(pack_in_words(x, 1, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (values, zeros)),
            scales,
        ]
    elif name == "compressed-tensors":
        tensors, zeros = [pack_in_words(values.T, 1), scales.T.contiguous()], zeros * 0 + 8
    else:
        tensors = [pack_in_words(values, 0), pack_in_words(zeros - 1, 1), scales, groups.int()]
    dequantise, tensors = sampled(name.split()[0], N, K)[0], [x.to(DEVICE) for x in tensors]
    weights = ((values - zeros[groups]) * scales[groups]).T
    check(lambda x: F.linear(x, dequantise(*tensors)), weights, arch, kernels, rows)


@across_chips(["mxfp4"], start=19)
def test_torchaos_mxfp4(name, arch, kernels, rows):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    exponents, codes = mx.to_mx(torch.randn(N, K), torch.float4_e2m1fn_x2, 32)
    weights = mx.to_dtype(codes, exponents, torch.float4_e2m1fn_x2, 32, torch.float32).half()
    dequantise = sampled(name, N, K)[0]
    tensors = [each.view(torch.uint8).view(N, -1).to(DEVICE) for each in (codes, exponents)]
    check(lambda x: F.linear(x, dequantise(*tensors)), weights, arch, kernels, rows)


def int4_weights(n, group):
    values = torch.randint(16, (n, K), dtype=torch.uint8, device=DEVICE)
    scales_and_zeros = randn(K // group, n, 2, dtype=torch.bfloat16) / 16
    scales, zeros = scales_and_zeros.float().repeat_interleave(group, 0).permute(2, 1, 0)
    return values, scales_and_zeros, ((values.float() - 8) * scales + zeros).bfloat16()


@needs_gpu
@pytest.mark.parametrize(
    ("inner", "group", "kernels", "rows"),
    [(8, 128, "hip", 1), (2, 32, "triton", 40), (4, 64, "hip", 9)],
)
def test_pytorchs_int4_op(inner, group, kernels, rows):
    values, scales_and_zeros, weights = int4_weights(48, group)
    words = torch._convert_weight_to_int4pack(values[:, ::2] << 4 | values[:, 1::2], inner)
    check(
        lambda x: torch._weight_int4pack_mm(x, words, group, scales_and_zeros),
        weights,
        None,
        kernels,
        rows,
    )


@pytest.mark.skipif(ON_GPU, reason="packs as PyTorch does on CDNA")
@on("gfx942", sweep=("gfx90a", "gfx950"))
@pytest.mark.parametrize(("inner", "kernels"), [(8, "hip"), (2, "triton")])
def test_pytorchs_int4_op_on_cdna(arch, inner, kernels):
    """Lane t of 64 holds column t % 16, and of each 16 along K, the four from t // 16 * 4 on."""
    values, scales_and_zeros, weights = int4_weights(48, 128)
    tile, outer, lane, word = np.indices((3, K // 16 // inner, 64, inner // 2))
    words = np.zeros(lane.shape, np.uint32)
    for at in range(8):
        k = (outer * inner + 2 * word + at // 4) * 16 + lane // 16 * 4 + at % 4
        words |= (
            values.numpy()[tile * 16 + lane % 16, k].astype(np.uint32) << at // 2 * 4 + at % 2 * 16
        )
    words = torch.from_numpy(words.view(np.int32)).view(6, -1, 32, inner // 2)
    check(
        lambda x: torch._weight_int4pack_mm(x, words, 128, scales_and_zeros),
        weights,
        arch,
        kernels,
        2,
    )
