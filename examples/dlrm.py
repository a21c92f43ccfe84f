"""Train a small DLRM through the backend, and compare its losses with eager's.

python examples/dlrm.py                   # on a GPU
python examples/dlrm.py --arch gfx1100    # emulated
"""

import argparse
import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

ROWS = (1000, 20, 5000, 300, 50, 10_000)  # of each table
DENSE_FEATURES, WIDTH, BATCH = 13, 16, 64


def mlp(*sizes):
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


class DLRM(nn.Module):
    """Dense features go through an MLP and sparse ones through tables. Each pair then interacts."""

    def __init__(self, sparse):
        super().__init__()
        self.bottom = mlp(DENSE_FEATURES, 32, WIDTH)
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=sparse) for rows in ROWS
        )
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        self.top = mlp(WIDTH + (len(ROWS) + 1) ** 2, 32, 1)[:-1]

    def forward(self, dense, features):
        x = self.bottom(dense)
        pooled = [table(*feature) for table, feature in zip(self.tables, features, strict=True)]
        vectors = torch.stack([x, *pooled], dim=1)
        pairs = (vectors @ vectors.mT).tril(-1)
        return self.top(torch.cat([x, pairs.flatten(1)], dim=1)).squeeze(1)


def random_batch(device):
    """Each bag has 0 to 5 indices, so their number changes from one batch to the next."""
    dense, features = torch.randn(BATCH, DENSE_FEATURES, device=device), []
    for rows in ROWS:
        lengths = torch.randint(6, (BATCH,), device=device)
        indices = torch.randint(rows, (int(lengths.sum()),), device=device)
        features.append((indices, lengths.cumsum(0) - lengths))
    clicks = (dense[:, :3].sum(1) > 1).float()
    return dense, features, clicks


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for dense, features, clicks in batches:
        loss = F.binary_cross_entropy_with_logits(model(dense, features), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def train_both(device, options, steps, sparse):
    """Return the compiled model's losses, and eager's."""
    torch.manual_seed(0)
    model = DLRM(sparse).to(device)
    batches = [random_batch(device) for _ in range(steps)]
    compiled = torch.compile(copy.deepcopy(model), backend="inductor_rocm", options=options)
    return train(compiled, batches), train(model, batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", help="emulate this chip, and use no GPU")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dense", action="store_true", help="give the tables dense gradients")
    args = parser.parse_args()
    if not args.arch and not torch.cuda.is_available():
        parser.error("there is no GPU, so name a chip to emulate: --arch gfx1100")
    device = "cpu" if args.arch else "cuda"
    losses, expected = train_both(device, {"arch": args.arch}, args.steps, not args.dense)
    print("step  compiled     eager")
    for step, pair in enumerate(zip(losses, expected, strict=True)):
        print("{:4}  {:.6f}  {:.6f}".format(step, *pair))
    torch.testing.assert_close(losses, expected)


if __name__ == "__main__":
    main()
