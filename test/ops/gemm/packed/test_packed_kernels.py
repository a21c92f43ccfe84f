"""The kernels by themselves, in configs of every kind, against the recipe's reference."""

import dataclasses
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, in_float64, on, operands_of, randn, runtime_of
from packed_helpers import CHIPS, LANGUAGES, packed_launches, run, sampled

from inductor_rocm.heuristics.gemm.packed import Lanes, StreamConfig
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.packed.widening import WideningProblem, WideningTask
from inductor_rocm.ops.gemm.shapes import packed_problem
from inductor_rocm.options import Options
from inductor_rocm.tuning.untimed import misfit

pytestmark = pytest.mark.usefixtures("strict_hip")

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 30))]


def assert_right(task, config):
    operands = operands_of(task, task.scratch_bytes(config))
    with task.runtime.lowering():
        fault = operands.wrong_answer(task.candidate(config).load(task.runtime, operands))
    assert fault is None, f"{config} for {task.problem}: {fault}"


def random_problem(rng):
    name = rng.choice(list(FORMATS))
    row = FORMATS[name]
    n = (
        row.n_multiple * rng.choice([3, 5, 8, 17, 33])
        if row.n_multiple > 1
        else rng.choice([2, 7, 32, 67, 130])
    )
    k = (
        row.k_multiple * rng.choice([1, 2, 3, 5])
        if row.k_multiple > 1
        else rng.choice([17, 72, 256, 520])
    )
    m, dtype = rng.choice([1, 1, 2, 3, 7, 16, 21, 70]), rng.choice(["fp16", "bf16", "bf16", "fp32"])
    problem = packed_problem((m, n, k), dtype, name, bias=rng.random() < 0.5)
    aligned = [bool(stored.table) or rng.random() < 0.8 for stored in problem.recipe.tensors]
    return dataclasses.replace(problem, aligned=tuple(aligned))


@on(*CHIPS, sweep=("gfx908", "gfx90a", "gfx1151"))
@pytest.mark.parametrize("seed", SEEDS)
def test_any_config_at_ragged_sizes(arch, seed):
    rng, runtime, count = random.Random(f"{arch} {seed}"), runtime_of(arch), 0
    for kernels in ("hip", "hip", "hip", "triton"):
        problem, options = random_problem(rng), Options(kernels=kernels)
        for task in (
            PackedTask(problem, runtime, options),
            WideningTask(WideningProblem(problem), runtime, options),
        ):
            config = rng.choice(task.configs[:40])
            if misfit(task.candidate(config).spec.resources(), runtime.target.chip) is None:
                assert_right(task, config)
                count += 1
    assert count >= 4


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize("lanes", Lanes, ids=lambda lanes: lanes.name)
@pytest.mark.parametrize(
    "name",
    [
        "q4_k",
        "awq",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in FORMATS if x not in ("q4_k", "awq")),
    ],
)
def test_each_way_to_multiply_a_few_rows(arch, lanes, name):
    task = PackedTask(packed_problem((3, 72, 1280), "fp16", name), runtime_of(arch))
    across = (
        8 if ON_GPU and task.target.chip.backend == "cuda" else 16 if lanes == Lanes.MATRIX else 4
    )
    config = StreamConfig(
        block_m=4,
        block_n=2 * across,
        block_k=32,
        num_warps=2,
        num_stages=2,
        split_k=2,
        lanes_n=across,
        lanes=int(lanes),
    )
    if not task._serves(config) or (
        lanes == Lanes.MATRIX and "bf16" not in task.target.chip.matrix_dtypes
    ):
        pytest.skip("this format or chip has no such kernel")
    assert_right(task, config)
    instruction = {
        Lanes.VECTOR: "v_(pk_)?fma",
        Lanes.PAIRS: "v_dot2",
        Lanes.MATRIX: "v_wmma|v_mfma",
    }[lanes]
    assert ON_GPU or re.search(instruction, task.candidate(config).spec.build().assembly)


def one_hot_columns(dequantise, tensors, arch, kernels, dtype, rows):
    """Each row of A picks one weight of each column, so every weight can be seen by itself."""
    weights = dequantise(*tensors)
    picked = torch.randperm(weights.shape[1], device=DEVICE)[:rows]
    x = F.one_hot(picked, weights.shape[1]).to(dtype)
    result, launched = run(lambda x, *t: F.linear(x, dequantise(*t)), arch, kernels, x, *tensors)
    assert packed_launches(launched)
    return result, weights[:, picked].T, launched


@on("gfx1100", sweep=("gfx1201", "gfx942", "gfx950"))
@pytest.mark.parametrize(("kernels", "rows"), [("hip", 1), ("hip", 40), ("triton", 1)])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "q4_0"])
def test_extreme_scales(arch, name, kernels, rows):
    n, k = 64, 128
    dequantise, tensors = sampled(name, n, k, torch.bfloat16)
    powers = torch.linspace(-100, 120, n, device=DEVICE).round()[:, None]
    if name == "int4":
        tensors[1].copy_(-powers.exp2()), tensors[2].fill_(8)
        tensors[1][5] = 0
    elif name == "mxfp4":
        tensors[1].copy_(powers + 127)
    else:  # from the least subnormal fp16 to the largest number
        halves = torch.linspace(1, 0x7BFF, n, device=DEVICE).short()[:, None, None]
        tensors[0].view(n, -1, 18)[..., :2] = halves.view(torch.uint8)
    result, expected, _ = one_hot_columns(dequantise, tensors, arch, kernels, torch.bfloat16, rows)
    assert expected.isfinite().all()
    torch.testing.assert_close(result, expected, rtol=2**-7, atol=0)


@on("gfx1201", sweep=("gfx1100", "gfx942"))
@pytest.mark.parametrize(("kernels", "rows"), [("hip", 2), ("hip", 40), ("triton", 40)])
def test_a_scale_that_is_not_finite_spoils_its_own_column_alone(arch, kernels, rows):
    dequantise, tensors = sampled("int4", 21, 384)
    tensors[1][3, 1], tensors[1][20, 2] = math.nan, math.inf
    result, _ = run(
        lambda x, *t: F.linear(x, dequantise(*t)), arch, kernels, randn(rows, 384), *tensors
    )
    assert (~result.isfinite()).any(0).nonzero().flatten().tolist() == [3, 20]
    assert not result[:, [3, 20]].isfinite().any()


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    ("name", "kernels", "rows"),
    [("int4", "hip", 2), ("q4_k", "hip", 1), ("awq", "hip", 1), ("q4_1", "triton", 1)],
)
def test_an_infinite_or_huge_input_gives_what_eager_gives(arch, name, kernels, rows):
    dequantise, tensors = sampled(name, 24, 256, torch.bfloat16)
    weights = dequantise(*tensors)
    for value in (math.inf, 2.0**123):
        x = randn(rows, 256, dtype=torch.bfloat16)
        x[0, 3] = value
        result, launched = run(
            lambda x, *t: F.linear(x, dequantise(*t)), arch, kernels, x, *tensors
        )
        exact = F.linear(x.double(), dequantise(*in_float64(tensors), dtype=torch.double))
        assert result[0].sign().nan_to_num(2).equal(exact[0].sign().nan_to_num(2).to(result.dtype))
        assert result.isinf().equal(F.linear(x, weights).isinf())
        assert result.isnan().equal(exact.isnan())
        assert packed_launches(launched)


FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("kernels", ["hip", pytest.param("triton", marks=pytest.mark.sweep)])
def test_every_fp8_value(arch, dtype, kernels):
    if ON_GPU and kernels == "triton" and "fnuz" in str(dtype):
        pytest.skip("only AMD's compiler knows this family")
    stored = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    stored[torch.arange(256), torch.arange(256) % 16] = torch.arange(256, device=DEVICE).byte()
    stored, x = stored.view(dtype), torch.ones(1, 16, device=DEVICE).bfloat16()
    result, launched = run(lambda x, w: F.linear(x, w.to(x.dtype)), arch, kernels, x, stored)
    assert packed_launches(launched)
    torch.testing.assert_close(result[0], stored.bfloat16().sum(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(ON_GPU, reason="reads AMD's assembly")
@pytest.mark.parametrize("kernels", LANGUAGES)
@pytest.mark.parametrize("rows", [1, 40])
def test_gfx950_converts_mxfp4_with_its_own_instruction(kernels, rows):
    result, expected, launched = one_hot_columns(
        *sampled("mxfp4", 32, 128), "gfx950", kernels, torch.half, rows
    )
    assert torch.equal(result, expected)
    (assembly,) = [kernel.binary.assembly for kernel in launched.hip] or [
        k.assembly for k in launched.triton
    ]
    assert "v_cvt_scalef32_pk_f32_fp4" in assembly


@pytest.mark.skipif(ON_GPU, reason="reads AMD's assembly")
@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
@pytest.mark.parametrize("name", ["int4", "q4_0", "q6_k", "fp8-rows"])
def test_one_row_streams_its_weights_in_16_byte_loads(arch, name):
    task = PackedTask(packed_problem((1, 14336, 4096), "bf16", name), runtime_of(arch))
    config = task.configs[0]
    binary = task.candidate(config).spec.build()
    wide = len(re.findall(r"global_load_(?:b128|dwordx4)", binary.assembly)) - config.block_k // 8
    weights = config.block_k * config.block_n // config.lanes_n
    assert 16 * wide >= weights * task.problem.recipe.own_fields[0].width / 8
    assert not binary.spills
