"""What `compare` can run, and how large our own models are for a card. This needs no torch."""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.errors import NoGpu
from inductor_rocm.heuristics.targets import GIB
from inductor_rocm.support.tables import format_bytes

COMPILERS = ("eager", "stock", "max-autotune", "ours")
BUILT_IN = ("prefill", "decode", "decode-q4_k", "training", "convolutions")


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    head_size: int
    tokens: int
    channels: int
    image_side: int


EMULATED = Size(layers=1, width=256, hidden=256, head_size=64, tokens=16, channels=32, image_side=8)
# By the free memory that each needs, most of it for the training step's reference in fp32.
_SIZES = (
    (10 * GIB, Size(2, 4096, 14336, 128, 2048, 256, 256)),  # Llama 3 8B's layers
    (3 * GIB, Size(2, 2048, 8192, 64, 1024, 128, 256)),  # Llama 3.2 1B's
    (1 * GIB, Size(2, 1024, 2816, 64, 512, 128, 128)),
)


def size_for(free_bytes: int) -> Size:
    for needed, size in _SIZES:
        if needed <= free_bytes:
            return size
    raise NoGpu(
        f"the GPU has {format_bytes(free_bytes)} free, and our smallest models need "
        f"{format_bytes(_SIZES[-1][0])}. End other programs on it, or name a model of your own."
    )
