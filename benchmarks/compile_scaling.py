"""How the time to compile grows with the graph. It needs no GPU.

Each model is compiled once before it is timed, which leaves out what a process pays only once:
imports, and building each distinct kernel. What remains is tracing, our passes and Inductor's.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import inductor_rocm
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.decoder import KV_GROUP, DecoderLayer

WIDTH, HIDDEN, HEAD_SIZE = 1024, 4096, 64
FACTOR, ALLOWED = 10, 12
REPEATS = 3  # of the small model, as only some of its compiles meet a full garbage collection

Case = tuple[nn.Module, tuple[object, ...]]


class Decoder(nn.Sequential):
    def __init__(self, layers: int) -> None:
        super().__init__(*(DecoderLayer(WIDTH, HIDDEN, HEAD_SIZE) for _ in range(layers)))

    def forward(self, x: Tensor, *caches: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            x = layer(x, caches[index] if caches else None)
        return x


class Heads(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [head(x) for head in self]


def prefill(layers: int) -> Case:
    return Decoder(layers), (torch.empty(1, 512, WIDTH),)


def decoding(layers: int) -> Case:
    heads = WIDTH // HEAD_SIZE // KV_GROUP
    caches = [torch.empty(2, 1, heads, 512, HEAD_SIZE) for _ in range(layers)]
    return Decoder(layers), (torch.empty(1, 1, WIDTH), *caches)


def packed(layers: int) -> Case:
    model, inputs = decoding(layers)
    for layer in model.children():
        layer.pack("q4_k")
    return model, inputs


def chain(gemms: int) -> Case:
    layers = (each for _ in range(gemms) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    return nn.Sequential(*layers), (torch.empty(512, WIDTH),)


def siblings(gemms: int) -> Case:
    return Heads(nn.Linear(WIDTH, WIDTH) for _ in range(gemms)), (torch.empty(16, WIDTH),)


# Each has the smaller of its two sizes.
CASES: dict[str, tuple[Callable[[int], Case], int]] = {
    "prefill": (prefill, 4),
    "decoding": (decoding, 4),
    "packed": (packed, 2),
    "training": (prefill, 2),
    "chain": (chain, 40),
    "siblings": (siblings, 40),
}


def seconds(name: str, size: int, arch: str) -> float:
    with torch.device("meta"):
        model, inputs = CASES[name][0](size)
    gc.collect()
    with torch.set_grad_enabled(trains := name == "training"):
        start = time.process_time()
        inductor_rocm.explain(model, inputs, backward=trains, arch=arch)
        return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--arch", default="gfx1100")
    args = parser.parse_args()
    torch.set_default_dtype(torch.bfloat16)
    rows, worst = [], 0.0
    for name in args.cases or CASES:
        size = CASES[name][1]
        _, *smalls = (seconds(name, size, args.arch) for _ in range(1 + REPEATS))
        small, large = statistics.mean(smalls), seconds(name, size * FACTOR, args.arch)
        worst = max(worst, large / small)
        rows.append([name, size, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(format_table(("case", "size", "CPU seconds", f"at {FACTOR} times", "ratio"), rows))
    return worst > ALLOWED


if __name__ == "__main__":
    sys.exit(main())
