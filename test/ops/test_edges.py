"""Seeded properties of every template and rewrite: sizes of 0 and 1, writes in place, long graphs.

Each graph holds several independent calls, which is far quicker than a compile for each.
"""

import functools
import random
import time

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, forced, in_float64, on, ours, randn
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_rocm.ops.embedding import sparse

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 6))]
sdpa = F.scaled_dot_product_attention


def run_all(calls, inputs):
    return [call(*arguments) for call, arguments in zip(calls, inputs, strict=True)]


def assert_same(cases, arch, **options):
    """Compare the results, and the inputs afterwards. A case is a function and its arguments."""
    calls, inputs = zip(*cases, strict=True)
    function, outcomes = functools.partial(run_all, calls), []
    for run, given in (
        (ours(lambda x: function(x), arch, dynamic=False, **options), inputs),
        (function, inputs),
        (function, in_float64(inputs)),
    ):
        copies = tree_map_only(torch.Tensor, torch.clone, given)
        outcomes.append(tree_leaves([run(copies), copies]))
    for result, eager, reference in zip(*outcomes, strict=True):
        assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
        if result.numel() and result.is_floating_point():
            assert_accurate(result, eager, reference)
        else:
            assert torch.equal(result, eager)


def integers(low, high, *size, dtype=torch.int64):
    return torch.randint(low, high, size, dtype=dtype, device=DEVICE)


def gemm(size):
    batch, m, n, k = size(), size(), size(), size(19)
    return [
        (lambda x, w, b: F.linear(x, w, b).tanh(), [randn(m, k), randn(n, k), randn(n)]),
        (torch.baddbmm, [randn(batch, m, n), randn(batch, m, k), randn(batch, k, n)]),
        (
            lambda x, w, s: F.linear(x, w.to(x.dtype)) * s,
            [randn(m, k), integers(-9, 9, n, k, dtype=torch.int8), randn(n)],
        ),
    ]


def attention(size):
    batch, heads, queries, keys = size(), size() or 1, size(), size(19)
    width, value_width = size(16) or 1, size(16) or 1
    sizes = (queries, width), (keys, width), (keys, value_width)
    inputs = [randn(batch, heads, *each) for each in sizes]
    return [(lambda *x: sdpa(*x) + 1, inputs), (functools.partial(sdpa, is_causal=True), inputs)]


def convolution(size):
    inner, outer, side = size(9) or 1, size() or 1, size() or 1
    x, weight = randn(size(), inner, side, side), randn(outer, inner, side, side)
    return [
        (lambda *x: F.conv2d(*x).tanh(), [x, weight, randn(outer)]),
        (F.conv_transpose2d, [x, randn(inner, outer, 1, 1)]),
    ]


def bags(size):
    rows, count = size() or 1, size()
    inputs = [integers(0, rows, count), randn(rows, size() or 1), integers(0, 1, size() or 1)]
    return [(functools.partial(F.embedding_bag, mode=mode), inputs) for mode in ("sum", "max")]


@on("gfx1100", sweep=["gfx942"])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (gemm, "triton"),
        (gemm, "hip"),
        (attention, "triton"),
        (convolution, "triton"),
        (bags, "hip"),
    ],
)
def test_sizes_of_zero_and_one(arch, seed, make, kernels, launches):
    rng = random.Random(seed)
    cases = make(lambda usual=1: 1) + make(
        lambda usual=1: usual
    )  # each has an output of one element
    for _ in range(2):
        cases += make(lambda usual=3: rng.choice([0, 1, 1, usual]))
    assert_same(cases, arch, kernels=kernels)
    assert kernels == "hip" or any(launch.template for launch in launches)


@on("gfx942")
def test_the_gradients_of_one_element(arch, launches):
    inputs = [randn(1, 1, length, 1).requires_grad_() for length in (1, 9, 9)]
    inputs += [randn(1, 1, length, 1).requires_grad_() for length in (9, 1, 1)]

    def gradients(function, *x):
        return torch.autograd.grad(function(*x), x)

    def function(*x):
        return sdpa(*x[:3]).sum() + sdpa(*x[3:]).sum()

    results = gradients(ours(function, arch), *inputs)
    expected = gradients(function, *in_float64(inputs))
    torch.testing.assert_close(in_float64(results), expected, atol=2e-3, rtol=2e-3)
    assert sum(launch.template == "attention_dkdv" for launch in launches) == 2


# Each rewrite calls `write(tensors)` between its steps, which may change one of them in place.


def repeated_heads(write, q, k, v):
    wide = [x[:, :, None].expand(-1, -1, 4 // x.size(1), -1, -1) for x in (k, v)]
    write(k, v)
    wide = [x.flatten(1, 2) for x in wide]
    write(k, v)
    wide = [x.contiguous() for x in wide]
    write(k, v)
    out = sdpa(q, *wide)
    write(q, v, out)
    return out


def causal_mask(write, q, padding):
    positions = torch.arange(q.size(2), device=q.device)
    write(positions, padding)
    mask = (positions[:, None] >= positions) & (padding > 0) | (positions == 0)
    write(positions, padding)
    return sdpa(q, q, q, mask)


def joined_heads(write, q):
    out = sdpa(q, q, q)
    joined = out.transpose(1, 2).contiguous()
    write(out, joined, q)
    return out, joined


def siblings(write, x, w1, w2, w3):
    first = F.linear(x, w1)
    write(x, w2[:2], first)
    second = F.linear(x, w2).relu()
    write(x, w3, second)
    return first, second, F.linear(x, w3) * x[:, :8]


def int8_weights(write, x, weight, scale):
    wide = weight.to(x.dtype)
    write(weight, scale)
    wide = wide * scale[:, None]
    write(weight, scale, wide)
    return F.linear(x, wide)


def merged_bags(write, indices, first, second):
    one = F.embedding_bag(indices, first)
    write(second, one, first)
    other = F.embedding_bag(indices, second)
    joined = torch.cat([one, other], 1)
    write(one, joined)
    return one, joined


def group_norm(write, x, weight):
    x = x.contiguous(memory_format=torch.channels_last)
    write(x, weight)
    out = F.group_norm(x, 2, weight)
    write(x, out)
    return out


REWRITES = {
    "one KV head": (repeated_heads, lambda: [randn(1, 4, 8, 16), *randn(2, 1, 1, 8, 16)]),
    "two KV heads": (repeated_heads, lambda: [randn(1, 4, 8, 16), *randn(2, 1, 2, 8, 16)]),
    "causal mask": (causal_mask, lambda: [randn(1, 2, 8, 16), randn(8)]),
    "joined heads": (joined_heads, lambda: [randn(1, 2, 8, 16)]),
    "siblings": (siblings, lambda: [randn(4, 32), *randn(3, 8, 32)]),
    "int8 weights": (
        int8_weights,
        lambda: [randn(4, 32), integers(-9, 9, 8, 32, dtype=torch.int8), randn(8)],
    ),
    "merged bags": (merged_bags, lambda: [integers(0, 5, 3, 2), *randn(2, 5, 8)]),
    "group norm": (group_norm, lambda: [randn(1, 8, 32, 32), randn(8)]),
}


def with_write(rewrite, step, choice, *inputs):
    steps = []

    def write(*tensors):
        if len(steps) == step:
            tensors[choice % len(tensors)].neg_()
        steps.append(None)

    return rewrite(write, *inputs)


@on("gfx1100")
@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.parametrize("name", REWRITES)
def test_writes_in_place_around_a_rewrite(arch, seed, name, launches):
    rewrite, make = REWRITES[name]
    steps = range(4 if rewrite is repeated_heads else 2)
    calls = [functools.partial(with_write, rewrite, step, seed + step + 1) for step in steps]
    with forced(grouped=True):
        assert_same([(call, make()) for call in calls], arch, kernels="auto")
    assert launches


@on("gfx1100")
@pytest.mark.parametrize("scale", [(2, 1, 8), (2, 4, 1), (4, 8), (1,), (3, 1, 1, 8)])
def test_int8_weights_with_a_scale_of_any_shape(arch, scale, launches):
    inputs = randn(2, 4, 32), integers(-9, 9, 8, 32, dtype=torch.int8), randn(*scale)
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    assert_same([(lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, inputs)], arch)
    assert launches[0].template == "packed_gemm"


@on("gfx1100")
@pytest.mark.parametrize("chain", ["views", pytest.param("products", marks=pytest.mark.sweep)])
def test_a_chain_that_is_longer_than_pythons_stack(arch, chain, launches):
    def function(x, w, decay):
        for _ in range(370):
            w = w.mT[0:].mT if chain == "views" else w * decay * decay * decay
        return x @ w.to(x.dtype)

    w = integers(-9, 9, 16, 16, dtype=torch.int8) if chain == "views" else randn(16, 16).float()
    inputs = randn(8, 16).float(), w, torch.full((16,), 0.999, device=DEVICE)
    torch.testing.assert_close(
        ours(function, arch)(*inputs), function(*inputs), atol=1e-4, rtol=1e-4
    )
    assert sum(each.template in ("gemm", "packed_gemm") for each in launches) == 1


def test_the_search_for_sparse_gradients_visits_each_node_once():
    graph = torch.fx.Graph()
    a, b = graph.placeholder("a"), graph.placeholder("b")
    for _ in range(2000):
        a, b = b, graph.call_function(torch.ops.aten.add.Tensor, (a, b))
    graph.output([b])
    for node in graph.nodes:
        node.meta["val"] = torch.ones(1).to_sparse() if node.op == "placeholder" else torch.ones(1)
    start = time.monotonic()
    sparse.make_gradients_sparse(graph)
    assert time.monotonic() - start < 5
    assert graph.output_node().all_input_nodes == [b]


def test_an_op_that_inductor_has_not_met_is_left_unknown():
    from torch._inductor import lowering

    from inductor_rocm.compat import hooks

    op = torch.ops.aten._cummax_helper.default
    with hooks.lowerings_in_force({op: lambda stock, *args: stock(*args)}):
        assert op in lowering.lowerings
    assert op not in lowering.lowerings
    assert op not in lowering.fallbacks
