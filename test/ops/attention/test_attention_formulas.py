"""The kernels compute masks and biases from formulas, and skip the blocks that those hide."""

import functools
import math
import random

import pytest
import torch
import transformers
from attention_helpers import (
    TRAINING,
    assert_like_eager,
    attention_launches,
    qkv,
    sdpa,
    templates,
    tiled,
)
from harness import DEVICE, ON_GPU, on, ours, randn, runtime_of
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inductor_rocm
from inductor_rocm.ops import launching
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.attention.task import AttentionTask
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.tensors import Dim
from inductor_rocm.tuning.untimed import first_that_fits

SURVEY = "attention_survey"
FP8 = torch.float8_e4m3fn


def positions(q, k):
    rows, columns = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    return torch.arange(q.size(1), device=q.device).view(-1, 1, 1), rows[:, None], columns


def with_mask(form):
    def function(q, k, v, *data):
        mask = form(*positions(q, k), *data)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return sdpa(q, k, v, mask, enable_gqa=True)

    return function


def written_out(form, cap=None, fill=None):
    """As gpt-oss and Gemma write it."""

    def function(q, k, v, sinks, *data):
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        scores = q @ k.mT * 0.25
        scores = (scores / cap).tanh() * cap if cap else scores
        hidden = torch.finfo(q.dtype).min if fill is None else fill
        scores = scores + torch.where(form(*positions(q, k), *data), q.new_zeros(()), hidden)
        if sinks is None:
            return scores.softmax(-1) @ v
        both = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    return function


def window(h, m, n):
    return (n <= m) & (n > m - 20)


def documents(h, m, n, numbers):
    return (n <= m) & (numbers[:, None, :, None] == numbers[:, None, None, :])


def padded(h, m, n, present):
    return window(h, m, n) & present[:, None, None]


def in_cache(h, m, n, length):
    return n <= m + length


def tensor(data):
    return torch.tensor(data, device=DEVICE)


def matrix_work(launches):
    return [
        each.matrix_instructions for each in attention_launches(launches) if each.template != SURVEY
    ]


@on("gfx1101", sweep=["gfx942", "gfx1201", "gfx950"])
def test_a_window_with_alibi_needs_no_survey(arch, launches):
    def form(h, m, n, slopes):
        return (slopes.view(-1, 1, 1) * (n - m)).masked_fill(~window(h, m, n), -math.inf)

    def function(q, k, v):
        return with_mask(form)(q, k, v, 2.0 ** -torch.arange(1, 3, device=q.device))

    with tiled(16, 16):
        assert_like_eager(ours(function, arch), function, *qkv(1, 2, 70, width=16, kv_heads=1))
    assert templates(launches) == TRAINING


@on("gfx942", sweep=["gfx1101", "gfx1201", "gfx950"])
def test_sinks_and_a_cap_with_rows_of_padding(arch, launches):
    function = written_out(padded, cap=3.0)
    present = torch.arange(70, device=DEVICE) >= tensor([[0], [19]])
    inputs = qkv(2, 2, 70, width=16, kv_heads=1, dtype=torch.bfloat16)
    sinks = randn(2, dtype=torch.bfloat16).requires_grad_()
    with tiled():
        assert_like_eager(ours(function, arch), function, *inputs, sinks, present)
    assert [name for name in templates(launches) if name != SURVEY] == TRAINING


@on(sweep=["gfx1101", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("how", ["padding", "solved", "stored"])
def test_a_query_that_sees_no_key_attends_to_the_hidden_ones(arch, how, dtype, launches):
    length = 530 if how == "stored" else 70
    present = torch.arange(length, device=DEVICE) >= tensor([[19]])
    inputs = qkv(1, 1, 40, length, width=16, dtype=dtype)
    if how == "stored":
        mask = torch.where(padded(*positions(*inputs[:2]), present), 0, -(2.0**120)).to(dtype)
        function, more = sdpa, [mask]
    else:
        form = padded if how == "padding" else in_cache
        function, more = (
            written_out(form, 20.0),
            [None, present if how == "padding" else tensor(-19)],
        )
    with tiled():
        assert_like_eager(ours(lambda *x: function(*x), arch), function, *inputs, *more)
    assert [name for name in templates(launches) if name != SURVEY] == TRAINING


# A mask, whether it needs a survey, and the largest share of the blocks that may be computed.
SPARSE = {
    "window": (window, False, 0.4),
    "chunks": (lambda h, m, n: m // 32 == n // 32, False, 0.2),
    "documents": (lambda h, m, n: documents(h, m, n, (n * n // 5000)[None]), True, 0.3),
    "gaps": (lambda h, m, n: (n < 4) | window(h, m, n), True, 0.75),
    "by head": (lambda h, m, n: (n <= m) & (m - n < 8 + 16 * h), True, 0.4),
}


@on(sweep=["gfx1101", "gfx942"])
@pytest.mark.parametrize("name", SPARSE)
def test_hidden_blocks_are_skipped(arch, name, launches):
    form, is_surveyed, share = SPARSE[name]
    inputs = qkv(1, 2, 256 if name == "gaps" else 160, width=16)
    with tiled(16, 16):
        assert_like_eager(ours(with_mask(form), arch), with_mask(form), *inputs)
        assert templates(launches).count(SURVEY) == 3 * is_surveyed  # one for each kernel
        sparse = matrix_work(launches)
        launches.clear()
        ours(lambda *x: sdpa(*x), arch)(*inputs).sum().backward()
    assert ON_GPU or all(
        0 < a <= share * b for a, b in zip(sparse, matrix_work(launches), strict=True)
    )


@on("gfx1101", sweep=["gfx942"])
@pytest.mark.parametrize(
    ("queries", "is_stored"),
    [(1, False), (1, True), *(pytest.param(40, x, marks=pytest.mark.sweep) for x in (False, True))],
)
def test_a_static_cache_costs_its_filled_length(arch, queries, is_stored, launches):
    q, k, v = qkv(1, 4, queries, 640, width=16, kv_heads=2, trains=False)

    def layers(q, k, v, given):
        mask = given if is_stored else in_cache(*positions(q, k), given)
        return sdpa(q, k, v, mask, enable_gqa=True) + sdpa(q, v, k, mask, enable_gqa=True)

    work = []
    with tiled(16, 16, splits=2):
        compiled = ours(layers, arch)
        for length in map(tensor, (5, 590)):
            launches.clear()
            given = in_cache(*positions(q, k), length) if is_stored else length
            assert_like_eager(compiled, layers, q, k, v, given)
            work.append(sum(matrix_work(launches)) if not ON_GPU else None)
    assert templates(launches).count(SURVEY) == is_stored  # which both layers share
    assert ON_GPU or 0 < 8 * work[0] < work[1]


@on("gfx1101", sweep=["gfx942", "gfx1201", "gfx950"])
@pytest.mark.parametrize("queries", [1, pytest.param(40, marks=pytest.mark.sweep)])
def test_a_cache_of_fp8_is_read_as_it_is_stored(arch, queries, launches):
    def function(q, k, v, scales, length):
        k, v = k.to(q.dtype) * scales.to(q.dtype), v.to(q.dtype)
        return with_mask(in_cache)(q, k, v, length)

    q, k, v = qkv(1, 4, queries, 70, width=16, kv_heads=2, dtype=torch.bfloat16, trains=False)
    inputs = (
        q,
        k.to(FP8),
        v.to(FP8),
        2.0 ** torch.randint(-2, 2, (2, 70, 1), device=DEVICE),
        tensor(25),
    )
    with tiled():
        assert_like_eager(ours(function, arch), function, *inputs)
    (launch,) = [each for each in launches if FP8 in each.dtypes]
    assert (launch.template, launch.dtypes.count(FP8)) == ("attention", 2)


def random_form(rng):
    """The source of an additive or a boolean mask over `h`, `m`, `n` and some `data`."""

    def condition():
        size, shift = rng.choice([3, 16, 24, 40]), rng.choice(["0", "data[0]", "-7", "30"])
        return rng.choice(
            [
                f"(n <= m + {shift})",
                f"(n > m - {size})",
                f"((m - n + {shift}).abs() < {size})",
                f"((m + {shift}) // {size} == n // {size})",
                f"(n < {size} * data[1])",
                f"(2 * n >= 3 * m - {size})",
                f"((m - n) % {size} < 2)",
                "(data.cumsum(0)[m] // 40 == data.cumsum(0)[n] // 40)",
                "(data[n] != 0)",
                f"(data[m // 32 * 4 + n // 32] + h > 1)",  # noqa: F541
            ]
        )

    mask = condition()
    for _ in range(rng.randrange(3)):
        mask = f"({mask} {rng.choice('&&|')} {rng.choice(['', '', '', '~'])}{condition()})"
    bias = rng.choice(["0.0", "(n - m).abs() / -16 / (h + 1)", "data[n] * 0.5"])
    return (
        rng.choice([mask, f"torch.where({mask}, {bias}, -math.inf)"]) + ".expand(2, len(m), len(n))"
    )


@on(sweep=["gfx1101", "gfx942"])
@pytest.mark.parametrize("seed", range(16))
def test_a_random_mask(arch, seed, launches):
    rng = random.Random(seed)
    source = random_form(rng)
    function = with_mask(eval(f"lambda h, m, n, data: {source}", {"torch": torch, "math": math}))
    queries, keys, trains = rng.choice(
        [(70, 70, True), (33, 100, True), (96, 50, True), (3, 128, False)]
    )
    inputs = qkv(1, 2, queries, keys, width=16, kv_heads=1, trains=trains)
    data = torch.randint(4, (128,), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    with tiled(*rng.choice([(16, 16), (32, 16), (16, 32)]), splits=rng.choice([1, 3])):
        assert_like_eager(ours(function, arch, dynamic=seed % 4 == 3), function, *inputs, data)
    assert "attention" in templates(launches), source


@pytest.mark.sweep
@pytest.mark.parametrize("form", [window, documents])
def test_no_mask_of_length_by_length_is_stored(form):
    inputs = [torch.empty(1, 2, 32768, 64, dtype=torch.half, device="meta") for _ in range(3)]
    inputs += [torch.empty(1, 32768, dtype=torch.long, device="meta")] * (form is documents)
    report = inductor_rocm.explain(with_mask(form), inputs, arch="gfx1100")
    assert report.peak_bytes < 5 * inputs[0].nbytes


@on(sweep=["gfx1101"])
def test_dropout_of_written_out_weights_stores_none(arch, launches):
    def function(q, k, v):
        scores = (q @ k.mT).masked_fill(~window(*positions(q, k)), -math.inf)
        return torch.nn.functional.dropout(scores.softmax(-1), 0.25) @ v

    q, k, _ = qkv(1, 2, 64, width=16)
    v = torch.eye(64, device=DEVICE, dtype=q.dtype).expand(1, 2, 64, 64).clone().requires_grad_()
    with tiled():
        weights = ours(function, arch)(q, k, v)
        (by_key,) = torch.autograd.grad(weights.sum(), v)
    is_seen = window(*positions(q, k))
    whole = (q @ k.mT).float().masked_fill(~is_seen, -math.inf).softmax(-1)
    is_kept = weights != 0
    assert 0.2 < 1 - is_kept[whole > 1e-4].float().mean() < 0.3
    torch.testing.assert_close(weights.float(), whole * is_kept / 0.75, atol=1e-2, rtol=0)
    torch.testing.assert_close(by_key[..., 0], weights.sum(2), atol=2e-2, rtol=1e-2)
    assert [each.template for each in launches if "rand" in each.source] == [None]  # for the seed
    assert templates(launches) == TRAINING


@on("gfx1101", sweep=["gfx1201", "gfx1030"])
def test_backward_kernels_that_read_their_rows_in_slices(arch, launches):
    inputs = qkv(1, 2, 40, width=80, value_width=32, kv_heads=1)
    with tiled(16, 16, slice_width=32):
        assert_like_eager(ours(with_mask(window), arch), with_mask(window), *inputs)
    assert [each.constants["SLICE"] for each in attention_launches(launches)[1:]] == [32, 32]


@pytest.mark.sweep
@pytest.mark.parametrize("width", [80, 128, 256])
@pytest.mark.parametrize("arch", ["gfx1030", "gfx1100", "gfx1201"])
def test_backward_kernels_do_not_spill_on_rdna(arch, width):
    sizes = dict.fromkeys(["queries", "keys"], Dim(4096)) | {"batch": Dim(2), "heads": Dim(32)}
    settings = {"head_dim": width, "value_dim": width, "group": 4, "causal": True, "trains": True}
    for problem in AttentionProblem(dtype="bf16", **sizes, **settings).kernels()[1:]:
        task = AttentionTask(problem, runtime_of(arch))
        assert task.candidate(first_that_fits(task)).spec.resources().spills == 0


@on(sweep=["gfx942"])
@pytest.mark.parametrize("is_selective", [False, True])
def test_a_mask_from_outside_a_checkpoint_is_a_formula_inside(arch, is_selective, launches):
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    settings = {"use_reentrant": False} | ({"context_fn": saving} if is_selective else {})

    def layer(q, k, v, mask):
        return sdpa(q, k, v, mask) + (q @ k.mT / 4).where(mask, -math.inf).softmax(-1) @ v

    def function(q, k, v, layer=layer):
        mask = in_cache(*positions(q, k), k.size(2) - q.size(2))
        return layer(layer(q, k, v, mask), k, v, mask)

    def with_checkpoints(*inputs):
        return function(*inputs, lambda *x: checkpoint(layer, *x, **settings))

    inputs = qkv(1, 2, 20, 37, width=16)
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 2)
    with tiled():
        assert_like_eager(ours(with_checkpoints, arch), function, *inputs)
    assert {
        (x.constants["SKIPS"], x.constants["MASK_KIND"]) for x in attention_launches(launches)
    } == {(True, "None")}


@on(sweep=["gfx1101"])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
@torch.no_grad()
def test_a_model_that_writes_attention_out_decodes_with_a_static_cache(arch, kind, launches):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    experts = {
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "batched_mm",
    }
    config = transformers.AutoConfig.for_model(kind, sliding_window=8, **sizes, **heads, **experts)
    model = (
        transformers.AutoModel.from_config(config, attn_implementation="eager").to(DEVICE).eval()
    )
    tokens, results = torch.randint(50, (2, 21), device=DEVICE), []
    with tiled(16, 16, splits=2):
        for step in (model, ours(model, arch)):
            cache = transformers.StaticCache(config, max_cache_len=64)
            model(tokens[:, :19], past_key_values=cache)
            results.append([step(x, past_key_values=cache)[0] for x in tokens[:, 19:].split(1, 1)])
    torch.testing.assert_close(*results)
    assert templates(launches) == ["attention", "attention_merge"] * 4


@on(sweep=["gfx1030", "gfx1101", "gfx1201", "gfx942", "gfx950"])
@pytest.mark.parametrize("name", ["window", "gaps"])
def test_the_best_ranked_configs(arch, name, launches):
    function = written_out(SPARSE[name][0], cap=5.0, fill=-math.inf)
    inputs = *qkv(1, 2, 300, width=64, kv_heads=1), randn(2).requires_grad_()
    assert_like_eager(ours(function, arch), function, *inputs)
    assert [each for each in templates(launches) if each != SURVEY] == TRAINING


@on(sweep=["gfx942"])
def test_the_check_at_full_size_knows_formulas_and_sinks(arch, launches, monkeypatch):
    """It follows a kernel that was tuned on a smaller problem, and raises if that is wrong."""
    verdicts, verdict = [], verify.verdict
    monkeypatch.setattr(launching, "is_checked_at_first_run", lambda *_: True)
    monkeypatch.setattr(verify, "verdict", lambda *x: verdicts.append(verdict(*x)))
    function, present = written_out(padded, cap=3.0), torch.arange(40, device=DEVICE)[None] >= 19
    with tiled():
        ours(function, arch)(*qkv(width=16), randn(2).requires_grad_(), present).sum().backward()
    assert verdicts == [None] * 3
