"""What is read of a call of `scaled_dot_product_attention`: its mask, its heads and its cache."""

import math
import random

import pytest
import torch
import transformers
from attention_helpers import assert_like_eager, attention_launches, qkv, sdpa, tiled
from attention_readings import backend, read, traced
from harness import DEVICE, on, ours
from torch.utils.checkpoint import checkpoint

from inductor_rocm.ops.attention.formulas import bounds, terms


def summary(reading):
    return reading.kv_heads, reading.is_causal, reading.mask


def is_solved(reading):
    """Whether the kernels find each row's keys by themselves, with no survey."""
    return bounds.solve(reading.formula.sight.visible, terms.KEY).rest == terms.TRUE


def small(kind, **more):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, **sizes, **more)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("kind", "is_padded", "expected"),
    [
        ("llama", False, (2, True, None)),
        ("llama", True, (2, True, (2, 1, 1, 9))),
        ("gpt2", False, (4, True, None)),
        ("bert", True, (4, False, (2, 1, 1, 9))),
    ],
)
def test_hugging_face_models(kind, is_padded, expected, dynamic):
    model = small(kind, num_key_value_heads=2, use_cache=False)
    inputs = {"input_ids": torch.randint(50, (2, 9))}
    if is_padded:
        inputs["attention_mask"] = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    with torch.no_grad():
        compiled, readings = traced(model, dynamic)
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0])
    assert [*map(summary, readings)] == [expected]
    assert readings[0].formula.is_plain


def family(name, *more, sweep=True):
    return pytest.param(name, *more, id=name, marks=[pytest.mark.sweep] * sweep)


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, "sliding_window": 4}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("kind", "settings", "kv_heads"),
    [
        family("gemma2", {"attn_implementation": "eager", "head_dim": 8, "sliding_window": 4}, 2),
        family("gpt_oss", {"experts_implementation": "batched_mm", **EXPERTS}, 2, sweep=False),
        family("mistral", {"sliding_window": 4}, 2),
        family("llama", {"attn_implementation": "eager"}, 2),
        family("gpt2", {"attn_implementation": "eager"}, 4),
        family("gptj", {"rotary_dim": 4}, 4),
        family("bloom", {}, 4),
        family("mpt", {}, 4),
    ],
)
def test_a_padded_model_stores_no_mask(kind, settings, kv_heads, dynamic):
    model = small(kind, num_key_value_heads=2, use_cache=False, **settings)
    present = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    inputs = {"input_ids": torch.randint(50, (2, 9)), "attention_mask": present}
    with torch.no_grad():
        compiled, readings = traced(model, dynamic)
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0])
    (reading,) = readings
    assert reading.kv_heads in (kv_heads, 2 * kv_heads if kind == "bloom" else kv_heads)
    assert all(shape.count(9) <= 1 for shape in (reading.mask or (), *reading.leaves))
    assert (reading.has_sinks, bool(reading.formula.cap)) == (kind == "gpt_oss", kind == "gemma2")


def test_a_static_cache_is_bounded_by_its_length_before_the_step():
    model = small("llama", num_key_value_heads=2)
    compiled, readings = traced(model)
    results = []
    for forward in (model, compiled):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        cache.early_initialization(1, 2, 8, torch.float32, "cpu")
        with torch.no_grad():
            model(torch.arange(5)[None], past_key_values=cache)
            steps = [forward(torch.tensor([[n]]), past_key_values=cache)[0] for n in (7, 9)]
        results.append(steps)
    torch.testing.assert_close(*results)
    (reading,) = readings
    assert (summary(reading), reading.leaves, is_solved(reading)) == ((2, False, None), [()], True)


def random_mask(rng, depth):
    """The source of a mask over `b`, `q` and `k`, which are indices, and `data`."""

    def number():
        index = rng.choice(["q", "k", "k", "b", "q.mT", "k.flip(-1)", "data[b, k]", "k.cumsum(-1)"])
        changes = ["{} + 0", "{} - 1", "{} % 3", "({} - 2) // 2", "({} - q).abs()", "2 * {} - k"]
        changes += ["{}.clamp(1, 3)", "({} * 100).char()", "{} + data[0, 0]", *["{}"] * 6]
        index = f"({rng.choice(changes).format(index)})"
        return rng.choice([index, index, index, f"{index}.int()", f"({index} + 0.5)"])

    if depth == 0:
        whole = "torch.ones(6, 6, dtype=torch.bool)"
        return rng.choice(
            [
                "(k <= q)",
                "(q >= 0)",
                "(q + 1 > k)",
                "data.bool()[:, None, None]",
                f"{whole}.{rng.choice(['tril', 'triu'])}({rng.choice([0, 0, 1, -1])})",
                f"q.new_ones(8, 8).bool().tril()[{rng.choice([':6', '1:7', '-6:'])}, :6]",
                f"({number()} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {number()})",
                "(torch.diff(k, prepend=k[..., :1] - " + rng.choice("12") + ") == 1)",
            ]
        )
    one, other = (random_mask(rng, rng.randrange(depth)) for _ in range(2))
    forms = ["({} & {})"] * 4 + ["({} | {})", "(~{})", "({} ^ {})", "({} + {})", "({} * {})"]
    forms += ["{}.expand(2, 1, 6, 6).transpose(2, 3)", "{}.long().bool()", "{}.clone()"]
    return rng.choice(forms).format(one, other)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 12))]
)
def test_any_mask_hides_the_same_keys(seed):
    rng, torch_rng = random.Random(seed), torch.Generator().manual_seed(seed)
    sources = [random_mask(rng, rng.randrange(4)) for _ in range(40)]
    masks = eval(f"lambda b, q, k, data: [{', '.join(sources)}]", {"torch": torch})

    def function(x, data):
        indices = torch.arange(2).view(2, 1, 1, 1), torch.arange(6)[:, None], torch.arange(6)[None]
        return [sdpa(x, x, x, mask.expand(2, 1, 6, 6)) for mask in masks(*indices, data)]

    inputs = (
        torch.randn(2, 1, 6, 4, generator=torch_rng),
        torch.randint(3, (2, 6), generator=torch_rng),
    )
    compiled, readings = traced(function)
    for source, result, expected in zip(sources, compiled(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(result, expected, msg=source)
    assert any(each.is_causal for each in readings)
    assert sum(not each.formula.is_plain for each in readings) > 5


def filled(q, k, data):
    mask = torch.ones(6, 6, dtype=torch.bool).tril()
    mask[:, :2] = True
    mask[4, 1:3] = False
    return mask


# The mask of the indices and of some data, and whether it is solved for each row's keys.
FORMS = {
    "window": (lambda q, k, data: (k <= q) & (q - k < 3), True),
    "both sides": (lambda q, k, data: (q - k).abs() <= 1, True),
    "chunks": (lambda q, k, data: (k <= q) & ((k - data[0]) // 2 == (q - data[0]) // 2), True),
    "prefix": (lambda q, k, data: (k <= q) | (k < data[4]), True),
    "offset": (lambda q, k, data: k <= q + data[3], True),
    "added": (lambda q, k, data: torch.full((6, 6), -math.inf).triu(2), True),
    "logarithm": (lambda q, k, data: torch.ones(6, 6).tril(1).log(), True),
    "alibi": (lambda q, k, data: (data[3].float() * (k - q)).masked_fill(k > q, -math.inf), True),
    "a list": (lambda q, k, data: torch.tensor([0.5, 0.25]).view(2, 1, 1) * (k - q), True),
    "documents": (lambda q, k, data: (k <= q) & (data[q] == data[k]), False),
    "table": (lambda q, k, data: data.view(2, 3)[q // 3, k // 2 - 3] > 0, False),
    "padded": (lambda q, k, data: torch.nn.functional.pad(data[:4], (2, 0)) + k > q, False),
    "filled": (filled, False),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_each_usual_mask_becomes_a_formula(dynamic):
    def function(x, data):
        k = torch.arange(x.size(2))
        masks = [form(k[:, None], k, data) for form, _ in FORMS.values()]
        masks = [mask.to(x.dtype) if mask.is_floating_point() else mask for mask in masks]
        return torch.stack([sdpa(x, x, x, mask) for mask in masks])

    x, data = torch.randn(1, 2, 6, 4), torch.tensor([1, 1, 0, 2, 2, 2])
    readings = dict(zip(FORMS, read(function, x, data, dynamic=dynamic), strict=True))
    for name, reading in readings.items():
        assert reading.mask is None, name
        assert (6, 6) not in reading.leaves, name
        assert is_solved(reading) == FORMS[name][1], name


WRITES = {
    "to the mask": lambda mask, keys: mask.__setitem__((0, 3), True),
    "to a view of it": lambda mask, keys: mask[1].fill_(True),
    "to its data": lambda mask, keys: mask.data.logical_not_(),
    "by foreach": lambda mask, keys: torch._foreach_copy_([mask], [mask.mT.clone()]),
    "by a library's op": lambda mask, keys: torch.ops.test_shortcuts.invert(mask),
    "to a source's shape": lambda mask, keys: keys.unsqueeze_(1),
}
LIBRARY = torch.library.Library("test_shortcuts", "DEF")
LIBRARY.define("invert(Tensor(a!) mask) -> ()")
LIBRARY.impl("invert", lambda mask: (mask.logical_not_(), None)[1], "CPU")
LIBRARY.impl("invert", lambda mask: None, "Meta")


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_mask_counts(write):
    def function(x):
        keys = torch.arange(6)
        mask = keys <= keys[:, None]
        WRITES[write](mask, keys)
        return sdpa(x, x, x, mask)

    (reading,) = read(function, torch.randn(1, 1, 6, 4))
    assert reading.is_causal == (write == "to a source's shape")


def test_a_tensor_that_changes_between_two_reads_does_not_cancel():
    def function(x, count):
        before = torch.arange(6) + count
        count.add_(2)
        return sdpa(x, x, x, before <= torch.arange(6)[:, None] + count)

    (reading,) = read(function, torch.randn(1, 1, 6, 4), torch.tensor(1))
    assert reading.mask is None


def test_a_formula_does_not_grow_without_end():
    def function(x, a, b):
        mask = torch.ops.aten.add.Scalar(torch.arange(6), 1, 2) > 3
        for _ in range(150):
            mask = (mask | a) & (b | ~mask)
        return sdpa(x, x, x, mask.expand(6, 6))

    inputs = torch.randn(1, 1, 6, 4), torch.arange(6) < 3, torch.arange(6) % 2 == 0
    (reading,) = read(function, *inputs)
    assert summary(reading) == (1, False, (1, 1, 1, 6))


def spread(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(x.size(0), -1, *x.shape[2:])


REPEATS = {
    "expand": (spread, 2),
    "interleave": (lambda x: x.repeat_interleave(3, dim=1), 2),
    "by position": (lambda x: torch.repeat_interleave(x.transpose(1, 2), 3, 2).transpose(1, 2), 2),
    "tiled": (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2), 6),
    "then scaled": (lambda x: spread(x).mul_(torch.arange(6.0)[:, None, None]), 6),
}


@pytest.mark.parametrize("how", REPEATS)
def test_only_a_repeat_of_each_head_is_undone(how):
    repeat, heads = REPEATS[how]

    def function(q, k, v):
        k, v = k.clone(), v.clone()
        keys, values = repeat(k), repeat(v)
        k.zero_()
        return sdpa(q, keys, values)

    inputs = torch.randn(2, 6, 5, 4), torch.randn(2, 2, 7, 4), torch.randn(2, 2, 7, 4)
    assert [each.kv_heads for each in read(function, *inputs)] == [heads]


def test_a_repeat_of_one_head_is_a_view_and_sees_a_later_write():
    def function(q, k):
        k = k.clone()
        keys, values = spread(k), spread(k)
        k[:, :, -1] = 5
        return sdpa(q, keys, values)

    inputs = torch.randn(2, 3, 5, 4), torch.randn(2, 1, 7, 4)
    assert len(read(function, *inputs)) == 1


@pytest.mark.parametrize("how", ["expand", "interleave"])
def test_a_repeat_under_no_grad_still_stops_gradients(how):
    def function(q, k):
        with torch.no_grad():
            keys, values = (REPEATS[how][0](k) for _ in range(2))
        return sdpa(q, keys, values)

    compiled, _ = traced(function)
    assert not compiled(
        torch.randn(2, 6, 5, 4), torch.randn(2, 2, 7, 4).requires_grad_()
    ).requires_grad


def test_an_exported_graph_is_read_too():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            mask = torch.ones(5, 5, dtype=torch.bool).tril()
            written_out = (q @ spread(k).mT).where(mask, -math.inf).softmax(-1) @ spread(v)
            return sdpa(q, spread(k), spread(v), mask) + written_out

    inputs, readings = (torch.randn(1, 6, 5, 4), *map(torch.clone, torch.randn(2, 1, 2, 5, 4))), []
    (result,) = backend(readings, torch.export.export(Model(), inputs).graph_module, inputs)(
        *inputs
    )
    torch.testing.assert_close(result, Model()(*inputs))
    assert [*map(summary, readings)] == [(2, True, None)] * 2


FP8 = torch.float8_e4m3fn
# How keys are restored from bytes and a scale for each, and whether the kernels can do that.
CACHES = {
    "plain": (lambda x, scale: spread(x.to(scale.dtype)), True),
    "repeated first": (lambda x, scale: spread(x).to(scale.dtype) * 0.5, True),
    "by key": (lambda x, scale: spread(x.to(scale.dtype) * scale), True),
    "by channel": (lambda x, scale: spread(x.to(scale.dtype) * scale[:, :, :4].mT), False),
    "by query head": (lambda x, s: spread(x.to(s.dtype)) * s[0, 0, :6, None], False),
    "shifted": (lambda x, scale: spread(x.to(scale.dtype) + scale), False),
}


def test_a_cache_of_bytes_is_read_as_it_is_stored():
    def function(q, cache, scale):
        cache = cache.to(FP8)
        return torch.stack([sdpa(q, *[how(cache, scale)] * 2) for how, _ in CACHES.values()])

    readings = read(
        function, torch.randn(2, 6, 1, 4), torch.randn(2, 2, 7, 4), torch.rand(2, 2, 7, 1)
    )
    assert [each.cache == FP8 for each in readings] == [is_read for _, is_read in CACHES.values()]


def padded_and_causal(q, k, v, present):
    position = torch.arange(q.size(2), device=q.device)
    mask = (position <= position[:, None]) & present[:, None, None]
    return sdpa(q, spread(k), spread(v), mask)


@on("gfx1101", sweep=["gfx942"])
def test_the_kernels_get_the_shorter_call(arch, launches):
    present = torch.arange(40, device=DEVICE) < torch.tensor([[40], [17]], device=DEVICE)
    inputs = *qkv(batch=2, heads=6, kv_heads=2, width=16), present
    with tiled():
        assert_like_eager(ours(padded_and_causal, arch), padded_and_causal, *inputs)
    settings = [each.constants for each in attention_launches(launches)]
    assert [(c["GROUP"], c["CAUSAL"], c["MASK_BY_QUERY"]) for c in settings] == [
        (3, True, False)
    ] * 3


NESTED = {
    "checkpoint": (lambda *x: checkpoint(padded_and_causal, *x, use_reentrant=False), 3),
    "branch": (lambda *x: torch.cond(x[3].any(), padded_and_causal, padded_and_causal, x), 1),
}


@on(sweep=["gfx942"])
@pytest.mark.parametrize("where", NESTED)
def test_a_checkpoint_is_read_and_a_branch_is_right(arch, launches, where):
    function, group = NESTED[where]
    present = torch.arange(40, device=DEVICE) < torch.tensor([[40], [17]], device=DEVICE)
    inputs = *qkv(batch=2, heads=6, kv_heads=2, width=16), present
    with tiled():
        assert_like_eager(ours(function, arch), padded_and_causal, *inputs)
    assert {each.constants["GROUP"] for each in attention_launches(launches)} == {group}
