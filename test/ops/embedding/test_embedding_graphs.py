"""Which calls are merged, where their results go, and what is left to ATen."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from embedding_helpers import ROWS, assert_like_eager, batched, check, launching, ragged, table
from harness import DEVICE, needs_clang, needs_gpu, on, randn, runtime_of
from torch import nn
from torch._dynamo import utils
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import inductor_rocm
from inductor_rocm.errors import HipFallbackWarning, MissingDependency

sweep = pytest.mark.sweep


def pool(weight, feature, **settings):
    return F.embedding_bag(feature[0], weight, feature[1], **settings)


def pool_all(weights, features):
    return [pool(*each) for each in zip(weights, features, strict=True)]


def three():
    return [table() for _ in range(3)], [ragged() for _ in range(3)]


JOINS = {
    "stack": lambda parts: torch.stack(parts, 1),
    "cat of unsqueezed": lambda parts: torch.cat([part[:, None] for part in parts], 1),
    "cat": lambda parts: torch.cat(parts, -1),
    "cat of rows": lambda parts: torch.cat(parts[::-1]),
    "stack first": torch.stack,
    "stack last": lambda parts: torch.stack(parts, -1),
    "cat of views": lambda parts: torch.cat([part.view(4, 1, -1) for part in parts], 1),
}


@on("gfx1100")
@pytest.mark.parametrize(
    "join", [pytest.param(name, marks=sweep if at > 1 else ()) for at, name in enumerate(JOINS)]
)
def test_results_go_straight_into_a_join(arch, join):
    check(lambda *args: JOINS[join](pool_all(*args)), arch, *three(), tables=[3], alone=True)


@on("gfx942")
def test_a_cat_may_hold_other_tensors_and_its_parts_may_have_other_uses(arch):
    def model(dense, *args):
        first, *rest = pool_all(*args)
        return torch.cat([first, dense.relu(), *rest], 1), first.sum(1)

    launched = check(model, arch, randn(4, 13, dtype=torch.float32), *three(), tables=[3])
    assert len(launched.triton) == 2  # the ReLU and the sum


@on(sweep=["gfx1100"])
def test_a_result_may_be_joined_twice_or_not_be_used(arch):
    def model(*args):
        first, second, _ = pool_all(*args)
        return torch.cat([first, second, first], 1), torch.stack([second, first]), second

    check(model, arch, *three(), tables=[2])


@on("gfx1100")
def test_inputs_are_checked_by_dynamo_alone_which_still_sees_a_new_layout(arch):
    def model(dense, *args):
        return torch.cat([dense.relu(), *pool_all(*args)], 1)

    dense, (weights, features) = randn(4, 13, dtype=torch.float32), three()
    compiled = batched(model, arch)
    _, (code,) = run_and_get_code(compiled, dense, weights, features)
    (check_of_dense,) = re.findall(r"assert_size_stride\w*\(.*", code)
    assert "(4, 13)" in check_of_dense
    weights[1] = weights[1].T.contiguous().T
    with launching(3):
        assert_like_eager(compiled, model, dense, weights, features)


@on("gfx1100")
def test_a_bag_that_needs_another_waits_for_it(arch):
    def model(weights, features):
        first = pool(weights[0], features[0])
        second = F.embedding_bag((first > 0).long(), weights[1])
        return second, pool(weights[2], (features[2][0] // 2, features[2][1]))

    check(model, arch, *three(), tables=[2, 1])


@on(sweep=["gfx1100"])
def test_updates_in_place_keep_their_order(arch):
    def model(weight, feature):
        before = pool(weight, feature).relu_()
        weight.mul_(2)
        feature[0].floor_divide_(2)
        return before, pool(weight, feature)

    weight, feature = table(), ragged()
    copies = weight.clone(), [each.clone() for each in feature]
    with launching(2):
        result = batched(model, arch)(weight, feature)
    torch.testing.assert_close((result, weight, feature), (model(*copies), *copies))


@on(sweep=["gfx1100"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_counts_the_rows_that_the_table_had_at_the_call(arch, dynamic):
    def model(weight, feature, padding):
        weight = weight * 2
        return [pool(weight, feature, padding_idx=at) for at in (-1, padding)], weight.t_()

    args = table(rows=10), ragged([30, 40], rows=10), 8
    check(model, arch, *args, tables=[2], dynamic=dynamic)


UPDATES = {
    "parts": lambda parts, whole: parts,
    "whole": lambda parts, whole: [whole],
    "view of the whole": lambda parts, whole: [whole.view(2, -1)],
}


@on(sweep=["gfx1100"])
@pytest.mark.parametrize("updated", UPDATES)
def test_a_cat_and_its_parts_are_updated_apart(arch, updated):
    def model(row, *args):
        parts = pool_all(*args)
        whole = torch.cat(parts, 1)
        for tensor in UPDATES[updated](parts, whole):
            tensor[row] = 7.0
        return whole * 2, [part + whole[:, :8] for part in parts]

    check(model, arch, torch.tensor([1], device=DEVICE), *three(), tables=[3])


@on(sweep=["gfx1100"])
@pytest.mark.parametrize("tables", [[2], [1, 1]], ids=["noise", "dropout"])
def test_random_ops_keep_their_order(arch, tables):
    def model(weight, feature):
        first = pool(weight, feature)
        noise = torch.rand(4, device=DEVICE) if tables == [2] else F.dropout(first)
        return first, noise, F.embedding_bag(torch.randint(ROWS, (4, 3), device=DEVICE), weight)

    args, results = (table(), ragged()), []
    # On torch 2.11, Inductor's own reordering moves random ops too.
    in_order = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    compiled = batched(model, arch, fallback_random=True, **in_order)
    with launching(*tables):
        for function in compiled, model:
            torch.manual_seed(0)
            results.append(function(*args))
    torch.testing.assert_close(*results)


@on("gfx1100")
def test_the_trace_with_dynamic_lengths_may_take_other_steps(arch):
    def model(weight, feature, scales):
        if feature[0].shape != scales.shape:
            raise ValueError("each index needs a weight")
        first = pool(weight, feature, mode="sum", per_sample_weights=scales)
        torch._dynamo.graph_break()
        return first, pool(weight, feature)

    args = table(), ragged(), randn(9, dtype=torch.float32)
    check(model, arch, *args, tables=[1, 1], fullgraph=False)


@on(sweep=["gfx1100"])
def test_views_of_one_input_are_read_where_they_lie(arch):
    def model(weights, ids, scales):
        return [
            F.embedding_bag(ids[:, 0], weights[0][:, 1:4], mode="sum", per_sample_weights=scales.T),
            F.embedding_bag(ids[:, 1, ::2], weights[1][:, 4:]),
            F.embedding_bag(ids[:, 2, 1], weights[2], offsets[::2]),
        ]

    ids, offsets = torch.randint(ROWS, (4, 3, 5), device=DEVICE), torch.arange(4, device=DEVICE)
    scales = randn(5, 4, dtype=torch.float32)
    check(model, arch, three()[0], ids, scales, tables=[3], alone=True)


@on("gfx1100")
def test_a_replaced_weight_and_new_lengths_need_no_new_compile(arch):
    tables = nn.ModuleList(nn.EmbeddingBag(ROWS, 8, device=DEVICE) for _ in range(2))

    def model(features):
        return [
            bags(indices.long(), at) for bags, (indices, at) in zip(tables, features, strict=True)
        ]

    compiled = batched(model, arch)
    with torch.no_grad():
        compiled([ragged(dtype=torch.int32) for _ in tables])
        tables[0].weight = nn.Parameter(table())
        tables[1].weight.data = table()
        features = [
            ragged(lengths, dtype=torch.int32) for lengths in ([1, 1, 0, 0], [9, 900, 0, 2])
        ]
        with torch.compiler.set_stance("fail_on_recompile"), launching(2):
            torch.testing.assert_close(compiled(features), model(features))


@on(sweep=["gfx1100"])
def test_lengths_are_read_without_dynamos_wrapper_unless_a_mode_could_see_it(arch):
    compiled, weight = batched(pool, arch), table()
    for scope, calls in (contextlib.nullcontext(), 0), (torch.device(DEVICE), 1):
        with scope, mock.patch.object(utils, "call_size", wraps=utils.call_size) as wrapper:
            compiled(weight, ragged())
            wrapper.reset_mock()
            feature = ragged([1, 2, 3, 9])
            torch.testing.assert_close(compiled(weight, feature), pool(weight, feature))
        assert wrapper.call_count == calls


@on(sweep=["gfx1100"])
def test_static_shapes_are_kept_if_asked_for(arch):
    compiled, weight = batched(pool, arch, dynamic=False), table()
    compiled(weight, ragged([1, 2]))
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="recompile"),
    ):
        compiled(weight, ragged([1, 3]))


@on(sweep=["gfx942"])
def test_all_sizes_may_be_dynamic(arch):
    compiled = batched(lambda *args: torch.cat(pool_all(*args), 1), arch, dynamic=True)
    for stance, batch, widths in ("default", 3, (8, 12)), ("fail_on_recompile", 300, (70, 5)):
        weights = [table(width, ROWS + width, trains=True) for width in widths]
        features = [ragged([length] * batch) for length in (2, 5)]
        with torch.compiler.set_stance(stance), launching(2):
            assert_like_eager(compiled, lambda *a: torch.cat(pool_all(*a), 1), weights, features)


@on(sweep=["gfx1100"])
def test_lengths_may_depend_on_data(arch):
    def model(weights, indices, offsets, cuts):
        return pool_all(weights, zip(indices.split(cuts.tolist()), offsets, strict=True))

    weights, features = three()
    indices, offsets = zip(*features, strict=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(model, arch, weights, torch.cat(indices), offsets, torch.tensor([9] * 3), tables=[3])


@on(sweep=["gfx1100"])
def test_unbacked_lengths_cover_0_and_1_too(arch):
    compiled, weight = batched(pool, arch), table(trains=True)
    for step, lengths in enumerate([[2, 3], [0, 0], [1, 0]]):
        feature = ragged(lengths)
        torch._dynamo.decorators.mark_unbacked(feature[0], 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"), launching(1):
            assert_like_eager(compiled, pool, weight, feature)


@on(sweep=["gfx1100"])
def test_the_bags_in_a_branch_are_batched(arch):
    def model(flag, weights, features):
        def joined(order):
            return torch.cat(pool_all(weights[::order], features), 1)

        return torch.cond(flag, lambda: joined(1), lambda: joined(-1))

    check(model, arch, torch.tensor(False, device=DEVICE), *three(), tables=[3])


@on(sweep=["gfx942"])
def test_computed_arguments_and_the_hip_fuser(arch):
    def model(weight, indices, lengths):
        offsets = lengths.cumsum(0) - lengths
        parts = pool(weight * 2, (indices % 7, offsets)), pool(weight, (indices, offsets))
        return torch.cat([*parts, F.embedding_bag(indices[:1].expand(4, 3), weight)], 1).mul_(2)

    args = table(trains=True), ragged()[0], torch.tensor([3, 0, 5, 1], device=DEVICE)
    check(model, arch, *args, tables=[3], kernels="hip")


@on(sweep=["gfx1100"])
def test_a_nested_input_is_left_to_aten(arch):
    indices, offsets = ragged([3, 2, 0])
    nested, weight = torch.nested.nested_tensor_from_jagged(indices, offsets), table()
    with launching():
        result = batched(lambda: F.embedding_bag(nested, weight), arch)()
    torch.testing.assert_close(result, F.embedding_bag(nested, weight))


@on(sweep=["gfx1100"])
def test_a_cached_graph_is_found_again(arch):
    def model(weights, features):
        return [
            pool(*each, sparse=True, padding_idx=-2) for each in zip(weights, features, strict=True)
        ]

    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        check(
            model, arch, [table(trains=True), table(trains=True)], [ragged(), ragged()], tables=[2]
        )
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


FALLBACKS = {
    "max_norm": ({"max_norm": 1.0}, torch.float32, {}),
    "does not take torch.float64": ({}, torch.float64, {}),
    "kernels='triton'": ({}, torch.float32, {"kernels": "triton"}),
    "mode='lite'": ({}, torch.float32, {"mode": "lite"}),
}


@needs_clang
@pytest.mark.parametrize("reason", FALLBACKS)
def test_the_report_says_why_a_call_is_left_to_aten(reason):
    settings, dtype, options = FALLBACKS[reason]
    args = table(dtype=dtype), ragged()
    report = inductor_rocm.explain(pool, args, settings, arch="gfx1100", **options)
    (call,) = [call for call in report.library_calls if "embedding_bag" in call.op]
    assert reason in call.reason
    assert not any(each.template for each in report.kernels)


@on(sweep=["gfx1100"])
def test_the_other_tables_are_batched_beside_one_with_max_norm(arch):
    def model(weights, features):
        return pool(weights[0], features[0], max_norm=1.0), pool_all(weights, features)

    weights, features = three()
    copies = [weight.clone() for weight in weights]
    with launching(3):
        result = batched(model, arch)(weights, features)
    torch.testing.assert_close((result, weights), (model(copies, features), copies))


@on("gfx1100")
def test_without_a_compiler_aten_serves(arch):
    missing = mock.patch.object(
        type(runtime_of(arch)), "hip_compiler", side_effect=MissingDependency("no clang")
    )
    with missing, pytest.warns(HipFallbackWarning, match="left to ATen, because no clang"):
        check(pool, arch, table(), ragged(), tables=[])


@on(sweep=["gfx1100"])
def test_autocast_gives_eagers_types(arch):
    weights, features = [table(), table(dtype=torch.bfloat16)], [ragged(), ragged()]
    with torch.autocast(DEVICE, torch.bfloat16), launching(2):
        torch.testing.assert_close(
            batched(pool_all, arch)(weights, features), pool_all(weights, features)
        )


@needs_gpu
def test_a_captured_graph_reads_new_indices_and_never_waits():
    compiled, (weights, features) = batched(pool_all, None), three()
    compiled(weights, features)
    graph = torch.cuda.CUDAGraph()
    with launching(3, alone=True), torch.cuda.graph(graph):  # a wait would spoil the capture
        results = compiled(weights, features)
    for feature in features:
        torch._foreach_copy_(feature, ragged([0, 7, 1, 1]))
    graph.replay()
    torch.testing.assert_close(results, pool_all(weights, features))


@needs_gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_reduce_overhead_follows_replaced_weights_and_trains(sparse):
    tables = nn.ModuleList(nn.EmbeddingBag(ROWS, 8, sparse=sparse).cuda() for _ in range(3))

    def model(features):
        return torch.cat([bags(*x) for bags, x in zip(tables, features, strict=True)], 1).sin()

    compiled = batched(model, None, mode="reduce-overhead")
    counters.clear()
    for step in range(8):
        if step == 4:
            tables[1].weight = nn.Parameter(table())
        features, results = [ragged([3, 0, 5, step % 2]) for _ in tables], []
        for function in compiled, model:
            tables.zero_grad()
            output = function(features)
            output.sum().backward()
            gradients = [weight.grad.to_dense().clone() for weight in tables.parameters()]
            results.append((output.detach().clone(), gradients))
            assert tables[0].weight.grad.is_sparse == sparse
        torch.testing.assert_close(*results)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
