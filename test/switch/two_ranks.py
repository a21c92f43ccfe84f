"""One rank of the example's three runs. It saves its weights and launches in the given folder."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from watching import emulated_kernels

example, folder, *ways = sys.argv[1:]
train, mesh, found = runpy.run_path(example)["train"], init_device_mesh("cpu", (2,)), {}
for way in ways:
    torch.compiler.reset()
    with emulated_kernels() as launches:
        model, losses = train(way, mesh)
    weights = [getattr(each, "full_tensor", each.clone)().detach() for each in model.parameters()]
    found[way] = weights, losses, launches
torch.save(found, Path(folder, f"{dist.get_rank()}.pt"))
dist.destroy_process_group()
