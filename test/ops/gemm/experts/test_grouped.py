"""Grouped matmuls, whose offsets stay on the device."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    in_float64,
    on,
    ours,
    randn,
    runtime_of,
    trapping,
)

from inductor_rocm.ops.gemm.experts import fallback

sweep = pytest.mark.sweep
BF16 = torch.bfloat16


def ends_of(*counts):
    return torch.tensor([*itertools.accumulate(counts)], dtype=torch.int32, device=DEVICE)


def in_a_loop(a, b, ends=None):
    """What `_grouped_mm` computes, in any dtype. What lies past the last offset is left out."""
    if ends is None:
        return a @ b
    parts = [*enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))]
    if a.dim() == b.dim():
        return torch.stack([a[:, part] @ b[part] for _, part in parts])
    if a.dim() == 2:
        return torch.cat([a[part] @ b[expert] for expert, part in parts])
    return torch.cat([a[expert] @ b[:, part] for expert, part in parts], 1)


def assert_grouped(result, *operands):
    eager = in_a_loop(*operands)
    covered = result[tuple(map(slice, eager.shape))]
    assert_accurate(covered, eager, in_a_loop(*in_float64(operands)))


def experts_launches(launches):
    return [each for each in launches if each.template == "experts_gemm"]


def matrix(*size, by_columns=False):
    return (
        randn(*size[:-2], *size[:-3:-1], dtype=BF16).mT if by_columns else randn(*size, dtype=BF16)
    )


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize(
    "form", ["rows", "depth", *(pytest.param(x, marks=sweep) for x in ("columns", "batch"))]
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=sweep) for seed in (1, 2))])
def test_every_form(arch, form, seed, launches):
    rng = random.Random(f"{arch} {form} {seed}")
    counts = [0, *rng.choices([0, 1, 7, 16, 45], k=4), 3]
    total, (m, n, k) = -(-(sum(counts) + 5) // 8) * 8, rng.choices([8, 40, 72], k=3)
    sizes = {
        "rows": [(total, k), (6, k, n)],
        "depth": [(m, total), (total, n)],
        "columns": [(6, m, k), (k, total)],
        "batch": [(6, m, k), (6, k, n)],
    }[form]
    operands = [matrix(*size, by_columns=rng.random() < 0.5) for size in sizes]
    operands += [ends_of(*counts)] * (form != "batch")
    assert_grouped(ours(torch._grouped_mm, arch)(*operands), *operands)
    assert len(experts_launches(launches)) == 1


@on("gfx1100", sweep=("gfx942", "gfx950"))
@pytest.mark.parametrize("rows", [24, pytest.param(1, marks=sweep)])
def test_an_experts_part_of_k_takes_nothing_from_the_next(arch, rows, launches):
    """The last step of the loop overhangs it, where a product with zero would still be NaN."""
    a, b, ends = matrix(rows, 320), matrix(320, 40), ends_of(1, 9, 0, 277, 11)
    for poisoned in (slice(1, 10), slice(287, None)):
        a[:, poisoned], b[poisoned] = torch.nan, torch.inf
    result, clean = ours(torch._grouped_mm, arch)(a, b, ends), [0, 2, 3]
    eager, exact = in_a_loop(a, b, ends), in_a_loop(*in_float64([a, b, ends]))
    assert_accurate(result[clean], eager[clean], exact[clean])
    assert len(experts_launches(launches)) == 1


@on("gfx1100")
@pytest.mark.parametrize("form", ["rows", "depth", "columns", "batch"])
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=sweep)])
def test_every_size_dynamic(arch, form, trains, launches):
    def step(multiply, a, b, *ends):
        a, b = (each.detach().requires_grad_(trains) for each in (a, b))
        result = multiply(a, b, *ends)
        return result, torch.autograd.grad(result.float().sin().sum(), [a, b]) if trains else ()

    compiled = ours(lambda *operands: torch._grouped_mm(*operands), arch, dynamic=True)
    for m, n, k, counts in [(16, 24, 32, (8, 0, 32)), (40, 56, 24, (16, 24, 8))]:
        sizes = {
            "rows": [(sum(counts), k), (3, k, n)],
            "depth": [(m, sum(counts)), (sum(counts), n)],
            "columns": [(3, m, k), (k, sum(counts))],
            "batch": [(3, m, k), (3, k, n)],
        }[form]
        operands = [matrix(*size) / 4 for size in sizes] + [ends_of(*counts)] * (form != "batch")
        wide = step(in_a_loop, *in_float64(operands))
        assert_accurate(step(compiled, *operands), step(in_a_loop, *operands), wide)
    assert len(experts_launches(launches)) == 2 * (3 if trains else 1)
    assert compiled(*operands).stride() == torch._grouped_mm(*operands).stride()


@on("gfx1201", sweep=("gfx942",))
def test_both_gradients_and_one_compile_for_any_routing(arch, launches):
    def step(multiply, a, b, ends):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = multiply(a, b.mT, ends)
        return [result, *torch.autograd.grad(result.float().sin().sum(), [a, b])]

    compiled = ours(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), arch)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for counts in [(9, 0, 31), (0, 40, 0), (30, 25, 17)]:
            operands = matrix(sum(counts), 24) / 4, matrix(3, 16, 24), ends_of(*counts)
            torch._dynamo.mark_dynamic(operands[0], 0)
            wide = step(in_a_loop, *in_float64(operands))
            a = operands[0].requires_grad_()
            result = compiled(a, (b := operands[1].requires_grad_()).mT, operands[2])
            gradients = torch.autograd.grad(result.float().sin().sum(), [a, b])
            assert_accurate([result, *gradients], step(in_a_loop, *operands), wide)
    assert len(experts_launches(launches)) == 3 * 3


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("dtype", [torch.half, pytest.param(torch.float32, marks=sweep)], ids=str)
@pytest.mark.parametrize("is_older", [False, True], ids=["as installed", "with no backward op"])
def test_transformers_fallback_with_odd_sizes(arch, dtype, is_older, launches, monkeypatch):
    pytest.importorskip("transformers.integrations.moe")
    if is_older:
        monkeypatch.setattr(fallback, "_ITS_BACKWARD", "an_op_that_it_lacks")

    def step(multiply, a, b, ends):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = multiply(a, b, ends)
        return [result, *torch.autograd.grad(result.sin().sum(), [a, b])]

    def layer(a, b, ends):
        return torch.ops.transformers.grouped_mm_fallback(a, b.mT, ends)

    operands = randn(23, 19, dtype=dtype) / 4, randn(3, 13, 19, dtype=dtype), ends_of(4, 0, 15)
    result, eager = step(ours(layer, arch), *operands), step(layer, *operands)
    assert_accurate(result, eager, step(layer, *in_float64(operands)))
    assert not result[0][19:].any()
    assert result[2].stride() == eager[2].stride()
    assert len(experts_launches(launches)) == 3


@on("gfx1100")
@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [(torch.half, False), (torch.half, True), pytest.param(torch.float32, False, marks=sweep)],
    ids=str,
)
def test_pytorchs_op_in_any_dtype_and_alignment(arch, dtype, dynamic, launches):
    def step(multiply, a, b, ends):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = multiply(a, b, ends)
        return [result, *torch.autograd.grad(result.sin().sum(), [a, b])]

    compiled = ours(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), arch, dynamic=dynamic)
    operands = randn(23, 19, dtype=dtype) / 4, randn(3, 19, 13, dtype=dtype), ends_of(4, 0, 19)
    wide = step(in_a_loop, *in_float64(operands))
    assert_accurate(step(compiled, *operands), step(in_a_loop, *operands), wide)
    assert len(experts_launches(launches)) == 3
    with pytest.raises(RuntimeError, match="int32"):
        compiled(*operands[:2], operands[2].long())


def by_recipe(a, b, scale_a, scale_b, ends):
    rows = F.ScalingType.RowWise
    return F.scaled_grouped_mm(a, b, scale_a, rows, scale_b, rows, offs=ends)


@on("gfx1201", sweep=("gfx1100", "gfx950"))
@pytest.mark.parametrize(
    "form", ["rows", *(pytest.param(x, marks=sweep) for x in ("depth", "recipe"))]
)
def test_fp8_with_a_scale_for_each_row(arch, form, launches):
    if runtime_of(arch).target.chip.fp8_family == "fnuz":
        pytest.skip("its fp8 types are the other family")
    if form == "recipe" and torch.__version__ < "2.14":
        pytest.skip("this torch cannot trace F.scaled_grouped_mm")
    ends, is_rows = ends_of(16, 0, 32), form != "depth"
    a, b = (randn(48, 32), randn(3, 16, 32)) if is_rows else (randn(32, 48), randn(16, 48))
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).mT
    scales = [torch.rand(size, device=DEVICE) for size in ([48, (3, 16)] if is_rows else [96, 48])]
    result = ours(by_recipe if form == "recipe" else torch._scaled_grouped_mm, arch)(
        a, b, *scales, ends
    )
    if is_rows:
        exact = in_a_loop(a.double() * scales[0][:, None], b.double() * scales[1][:, None], ends)
    else:
        exact = in_a_loop(a.double(), b.double(), ends)
        exact = exact * scales[0].view(3, -1, 1) * scales[1].view(3, 1, -1)
    assert_accurate(result, exact.to(BF16), exact)
    assert len(experts_launches(launches)) == 1


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the process's use of a GPU")
@on("gfx1100")
def test_bad_offsets_give_an_error(arch):
    compiled, a, b = ours(torch._grouped_mm, arch), matrix(16, 8), matrix(3, 8, 8)
    for ends in ([8, 4, 16], [4, 8, 17], [-1, 4, 8]):
        with trapping("offsets of a grouped matmul must not fall"):
            compiled(a, b, torch.tensor(ends, dtype=torch.int32))


@on("gfx1100")
@pytest.mark.parametrize("scores", [3, 4])
def test_a_mask_for_experts_that_the_router_cannot_name(arch, scores, launches):
    def block(multiply, x, w, logits):
        ids = logits.topk(2).indices.flatten().sort(stable=True).values
        ends = (ids < torch.arange(1, 4, device=DEVICE)[:, None]).sum(1).int()
        y = multiply(x, w, ends)
        y = y if len(y) == len(x) else F.pad(y, (0, 0, 0, len(x) - len(y)))
        gate, up = y.masked_fill((ids >= 3)[:, None], 1).chunk(2, -1)
        return gate * up

    args = matrix(16, 8), matrix(3, 8, 16), torch.randn(8, scores, device=DEVICE)
    result = ours(block, arch)(torch._grouped_mm, *args)
    assert_accurate(result, block(in_a_loop, *args), block(in_a_loop, *in_float64(args)))
    assert experts_launches(launches)[0].constants["GATED"] == (scores == 3)
