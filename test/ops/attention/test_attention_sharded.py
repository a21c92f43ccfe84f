"""Attention on `DTensor`s, as one rank of four sees it. PyTorch's fused kernels are allowed."""

import pytest
import torch.distributed as dist
from attention_helpers import TRAINING, assert_like_eager, qkv, sdpa, templates, tiled
from harness import DEVICE, on, ours, randn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from inductor_rocm.ops.attention.subclasses import _has_own_heads

BY_BATCH_AND_HEADS = Shard(0), Shard(1)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield init_device_mesh(DEVICE, (2, 2))
    dist.destroy_process_group()


@on("gfx1101")
def test_a_rank_runs_our_kernels_on_its_own_heads(arch, launches, mesh):
    def sharded(q, k, v, mask):
        inputs = (DTensor.from_local(x, mesh, BY_BATCH_AND_HEADS) for x in (q, k, v))
        mask = DTensor.from_local(mask, mesh, [Replicate()] * 2)
        return sdpa(*inputs, mask, enable_gqa=True).to_local()

    def local(*inputs):
        return sdpa(*inputs, enable_gqa=True)

    with tiled():
        inputs = *qkv(queries=20, width=16, kv_heads=1), randn(20, 20)
        assert_like_eager(ours(sharded, arch), local, *inputs)
    assert templates(launches) == TRAINING


@pytest.mark.parametrize(
    ("size", "placements", "is_own"),
    [
        ((2, 2, 8, 16), BY_BATCH_AND_HEADS, True),
        ((2, 1, 8, 8), (Shard(0), Replicate()), True),
        ((4, 8, 8), (Replicate(), Shard(0)), True),
        ((2, 3, 8, 16), BY_BATCH_AND_HEADS, False),
        ((2, 4, 8, 16), (Shard(0), Replicate()), False),
        ((2, 4, 8, 16), (Shard(0), Shard(2)), False),
        ((2, 4, 8, 16), (Shard(1), Shard(0)), False),
    ],
)
def test_a_part_is_used_only_if_it_has_all_that_its_queries_need(size, placements, is_own, mesh):
    def tensor(size, placements):
        whole = DTensor.from_local(randn(*size), mesh, [Replicate()] * 2)
        return whole.redistribute(mesh, placements)

    query = tensor((2, 4, 8, 16), BY_BATCH_AND_HEADS)
    assert _has_own_heads(tensor(size, placements), query) == is_own
