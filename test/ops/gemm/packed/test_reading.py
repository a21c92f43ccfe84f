"""A recipe gives the very weights that the graph does. Nothing is compiled here."""

import random

import numpy as np
import pytest
import spellings
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_rocm.heuristics.config import WEIGHT_BITS
from inductor_rocm.ops.gemm.packed import labels, layouts, reference
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.reading.reader import Reader
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph

pytestmark = pytest.mark.usefixtures("launches")


def read(function, tensors):
    """Return the recipe and the N x K weights that it gives, or the reason why there is none."""
    functional = torch.func.functionalize(function)
    graph = make_fx(
        functional, select_decomp_table(), tracing_mode="fake", _allow_non_fake_inputs=True
    )(*tensors).graph
    reading = Reader().read(Subgraph(graph.output_node().args[0]), is_transposed=True)
    if isinstance(reading, str):
        return reading, None
    interpreter = torch.fx.Interpreter(graph.owning_module, garbage_collect_values=False)
    interpreter.run(*tensors)
    recipe, runs = reading.recipe, []
    lengths = [stored.length for stored in recipe.tensors if not stored.table]
    for node, source, length in zip(reading.tensors, reading.sources, lengths, strict=True):
        value = interpreter.env[node]
        value = value if node.op == "placeholder" else value.contiguous()
        runs.append(value.as_strided([length], [1], value.storage_offset() + source.start))
    runs = recipe.with_tables(runs, lambda table: table.constants(tensors[0].device))
    axes = torch.arange(recipe.k), torch.arange(recipe.n)
    return recipe, reference.weights(recipe, runs, *axes).T


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", spellings.SPELLINGS)
def test_a_spelling_is_read_exactly(name):
    function, make = spellings.SPELLINGS[name]
    recipe, weights = read(function, tensors := make())
    assert weights is not None, recipe
    assert_same(weights, function(*tensors))


@pytest.mark.parametrize("name", spellings.UNREAD)
def test_a_near_miss_is_not_read_and_says_why(name):
    function, make = spellings.UNREAD[name]
    reason, weights = read(function, make())
    assert weights is None
    assert reason.startswith("it")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_exactly_whatever_its_bits(name):
    row, n, k = FORMATS[name], 136, 768
    tensors = [
        spellings.bits(*size, dtype=t) if size else torch.rand(()).to(spellings.DEVICE)
        for size, t in row.tensors(n, k, torch.half)
    ]
    if name.startswith("gptq"):
        tensors[-1] = tensors[-1] % 12 - 6  # a negative index counts from the end
    _, weights = read(lambda *stored: row.weight(stored, n, torch.half), tensors)
    assert_same(weights, row.weight(tensors, n, torch.half))
    large = row.read(1024, 4096, torch.half).recipe
    assert 8 * large.nbytes / (1024 * 4096) == pytest.approx(WEIGHT_BITS[name], abs=0.04)


def test_the_ranking_knows_the_same_formats():
    assert list(WEIGHT_BITS) == list(FORMATS)


def test_two_spellings_of_one_format_give_one_recipe():
    names = ("stacked", "written_into_place", "through_the_mantissa", "by_a_table_of_pairs")
    recipes = {read(spellings.SPELLINGS[name][0], spellings.nibbles())[0] for name in names}
    assert len(recipes) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("q4_k", "Q4_K"),
        ("iq4_xs", "IQ4_XS"),
        ("iq4_nl", "IQ4_NL"),
        ("q4_0", "Q4_0"),
        ("int4", "int4/128"),
        ("int8", "int8"),
        ("mxfp4", "e2m1/32"),
        ("nf4", "table4/64"),
        ("fp8-blocks", "e4m3/128x128"),
    ],
)
def test_labels(name, expected):
    assert labels.label(FORMATS[name].read(512, 1024, torch.half).recipe) == expected


def random_chain(rng):
    """Ops on packed bytes, of which many chains are a format and some are nearly one."""
    n, k = 6, 32
    moves = [
        lambda x: x.flip(1),
        lambda x: x.flip(0),
        lambda x: x.view(n, 2, -1).transpose(1, 2).reshape(n, k),
        lambda x: x.roll(rng_shift, 1),
        lambda x: x.T.reshape(n, k),
        lambda x: x[:, : k // 2].repeat(1, 2),
        lambda x: torch.cat([x[:, 8:], x[:, :8]], 1),
    ]
    rng_shift, number = rng.choice([1, 8, 16]), rng.choice([1, 2, 3, 4, 7, 8, 100])
    arithmetic = [
        lambda x: x + number,
        lambda x: number - x,
        lambda x: x * number,
        lambda x: x // number,
        lambda x: x % number,
        lambda x: x.div(number, rounding_mode="trunc"),
        lambda x: x.fmod(number),
        lambda x: x ^ number,
        lambda x: x | number,
        lambda x: ~x,
        lambda x: x << number % 8,
        lambda x: x >> number % 8,
        lambda x: x.to(torch.int8),
        lambda x: x.to(torch.int32),
        lambda x: x.to(torch.uint8),
        lambda x: x.abs(),
        lambda x: torch.where(x > number, x, -x),
    ]
    steps = [
        rng.choice(rng.choice([moves, arithmetic, arithmetic])) for _ in range(rng.randint(1, 5))
    ]
    dtype = rng.choice([torch.uint8, torch.int8, torch.int16, torch.int32])
    count, early = 2 * dtype.itemsize, rng.choice(arithmetic)

    def chain(packed, zeros, scale):
        fields = [
            early(packed) >> 4 * i if i % 2 and rng_shift == 1 else packed >> 4 * i
            for i in range(count)
        ]
        x = torch.stack([field & 15 for field in fields], -1).view(n, k)
        for step in steps:
            x = step(x.contiguous())
        return ((x.reshape(n, 2, -1) - zeros[..., None]) * scale[..., None]).view(n, k)

    zeros = spellings.bits(n, 2, dtype=rng.choice([torch.uint8, torch.int8, torch.int32]))
    return chain, [
        spellings.bits(n, k // count, dtype=dtype),
        zeros,
        spellings.scales(n, 2, dtype=torch.float32),
    ]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.sweep) for s in range(1, 20))]
)
def test_whatever_is_read_is_read_exactly(seed):
    rng, read_count = random.Random(seed), 0
    for _ in range(40):
        chain, tensors = random_chain(rng)
        if (weights := read(chain, tensors)[1]) is not None:
            assert_same(weights, chain(*tensors))
            read_count += 1
    assert read_count > 15


def test_a_layout_is_found_from_its_values_or_not_at_all():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = rng.integers(2, 6, rng.integers(1, 4))
        places = np.indices(sizes).reshape(len(sizes), -1).T @ rng.integers(-9, 10, len(sizes))
        places = places[: rng.integers(1, len(places) + 1)]
        assert (layouts.locate(layouts.fit(places), np.arange(len(places))) == places).all()
        places[rng.integers(len(places))] += 1
        if (found := layouts.fit(places)) is not None:
            assert (layouts.locate(found, np.arange(len(places))) == places - places[0]).all()
