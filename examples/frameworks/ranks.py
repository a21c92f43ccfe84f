"""Train a small transformer on several ranks, in each of three ways.

INDUCTOR_ROCM_ENABLE=1 torchrun --standalone --nproc-per-node 2 ranks.py ddp fsdp tensor
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width: int = 64, head_size: int = 16) -> None:
        super().__init__()
        self.head_size, self.norm = head_size, nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(heads.transpose(1, 2).flatten(2))


def train(way: str, mesh: DeviceMesh | None = None) -> tuple[nn.Module, list[float]]:
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).to(DEVICE)
    x, wanted = torch.randn(2, 4, 16, 64, device=DEVICE)
    for block in model:
        if way == "tensor":
            heads = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
            parallelize_module(block, mesh, {**heads, "out": RowwiseParallel()})
        block.compile()
        if way == "fsdp":
            fully_shard(block, mesh=mesh)
    if way == "fsdp":
        fully_shard(model, mesh=mesh)
    if way in ("ddp", "fsdp"):  # each rank takes its share of the batch
        x, wanted = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in (x, wanted))
    step = nn.parallel.DistributedDataParallel(model) if way == "ddp" else model

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False), []
    for _ in range(3):
        loss = F.mse_loss(step(x), wanted)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    ranks = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),))
    for name in sys.argv[1:]:
        print(f"rank {dist.get_rank()}, {name}: losses {train(name, ranks)[1]}")
    dist.destroy_process_group()
