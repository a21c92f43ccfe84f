"""The configs that are timed beside Inductor's own, for kernels such as batch norm's."""

import pytest
import torch
from harness import ours

import inductor_rocm
from inductor_rocm.compat import generated_kernels
from inductor_rocm.heuristics import generated
from inductor_rocm.heuristics.chips import CHIPS


@pytest.fixture
def added(monkeypatch):
    """The blocks and the waves of the configs that were added to any generated kernel."""
    found, further = [], generated_kernels.further_blockings

    def note(*args):
        blockings = further(*args)
        found.extend((*each.blocks.values(), each.num_warps) for each in blockings)
        return blockings

    monkeypatch.setattr(generated_kernels, "further_blockings", note)
    with torch._inductor.utils.fresh_cache():
        yield found


def scaled(x, scale, shift):
    return (x * scale + shift).relu()


def column_sums(x):
    return x.float().sum(0)


def explain(function, *shapes, arch="gfx1100", **options):
    inputs = [torch.empty(shape, dtype=torch.half, device="meta") for shape in shapes]
    return inductor_rocm.explain(function, inputs, arch=arch, **options)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_a_lane_may_take_two_rows_of_the_columns_that_it_scales(arch, added):
    explain(scaled, (2**14, 256), (256,), (256,), arch=arch)
    assert added == [(4096, 256 // CHIPS[arch].wave_size)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2**14, 768), (768,), (768,)],  # a lane's second load is of other columns
        [(2**14, 256), (2**14, 1), (2**14, 1)],
        [(2**14, 256)] * 3,
        [(64, 256), (256,), (256,)],
    ],
)
def test_other_pointwise_kernels_keep_inductors_configs(shapes, added):
    assert explain(scaled, *shapes).kernels
    assert not added


def test_sums_of_columns_get_wider_tiles_unless_their_order_is_fixed(added):
    assert explain(column_sums, (2**18, 512), deterministic=True).kernels
    assert not added
    explain(column_sums, (2**18, 512))
    assert added == [(64, 8, 4), (128, 4, 4)]


@pytest.mark.parametrize(
    ("function", "shapes"), [(scaled, [(77, 64), (64,), (64,)]), (column_sums, [(5003, 200)])]
)
def test_the_further_configs_compute_the_same(function, shapes, added, launches, monkeypatch):
    monkeypatch.setattr(generated, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(generated, "_LEAST_COLUMNS", 1)
    stock = generated_kernels._stock_cached_autotune
    monkeypatch.setattr(
        generated_kernels,
        "_stock_cached_autotune",
        lambda sizes, configs, *args, **kwargs: stock(sizes, configs[-1:], *args, **kwargs),
    )
    inputs = [torch.randint(-9, 9, shape).half() for shape in shapes]
    assert torch.equal(ours(function, "gfx1100")(*inputs), function(*inputs))
    assert added
    assert launches
