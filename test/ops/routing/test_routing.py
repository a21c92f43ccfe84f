"""`topk`, `sort` and `histc`, as routers use them, launch nothing of ATen's."""

import pytest
import torch
from harness import DEVICE, on, ours

import inductor_rocm


def assert_no_library(function, arch, *args):
    assert not arch or not inductor_rocm.explain(function, args, arch=arch).library_calls


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize("largest", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_topk_with_ties_infinities_and_nan(arch, largest, launches):
    scores = torch.randint(4, (6, 20), device=DEVICE).half()
    scores[0, 7], scores[1, 3:5], scores[2], scores[3] = torch.nan, torch.inf, -torch.inf, torch.nan

    def route(x):
        return x.topk(3, largest=largest)

    values, indices = ours(route, arch)(scores)
    torch.testing.assert_close(values, route(scores).values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(scores.gather(1, indices), values, rtol=0, atol=0, equal_nan=True)
    assert all(len({*row}) == 3 for row in indices.tolist())
    assert indices.is_contiguous()
    assert_no_library(route, arch, scores)


def by_expert(ids):
    ordered, order = ids.sort(stable=True)
    return ordered, order, torch.histc(ordered.float(), 5, 0, 4).cumsum(0, dtype=torch.int32)


@on("gfx942", sweep=("gfx1100",))
@pytest.mark.parametrize(
    "dtype", [torch.int64, pytest.param(torch.int32, marks=pytest.mark.sweep)], ids=str
)
def test_any_keys_are_sorted_and_counted(arch, dtype, launches):
    compiled, limits = ours(by_expert, arch, dynamic=True), torch.iinfo(dtype)
    for count in (150, 700):
        ids = torch.randint(5, (count,), device=DEVICE, dtype=dtype)
        ids[ids == 2] = 3
        ids[:8] = torch.tensor([5, -1, limits.max, limits.min, 5, 9, limits.max, -7])
        assert all(map(torch.equal, compiled(ids), by_expert(ids)))
    assert [each.template for each in launches].count("sort") == 2
    assert_no_library(by_expert, arch, ids)


@on("gfx1100")
def test_other_bins_are_left_to_aten(arch):
    def count(ids):
        return torch.histc(ids.float(), 4, 0, 4), torch.histc(ids / 2, 5, 0, 4)

    ids = torch.arange(9, device=DEVICE)
    assert all(map(torch.equal, ours(count, arch)(ids), count(ids)))
