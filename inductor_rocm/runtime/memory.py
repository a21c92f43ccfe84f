"""How much GPU memory tuning may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import psutil
import torch

from inductor_rocm.compat import gpu
from inductor_rocm.heuristics.targets import Target

# Other processes keep allocating, and loading a kernel takes memory that PyTorch does not count.
_SHARE_OF_FREE = 0.9


def available_bytes(device: torch.device, limit: int | None) -> int:
    """Return what can be allocated on `device` right now, or `limit` if that is less."""
    free, total = torch.cuda.mem_get_info(device)
    free = min(free, total)  # an APU can report more free than it has
    if torch.cuda.get_device_properties(device).is_integrated:
        free = min(free, host_available_bytes())

    stats = torch.cuda.memory_stats(device)
    reserved = stats.get("reserved_bytes.all.current", 0)
    # The free part of a block that is partly in use cannot be handed back to make a larger one.
    pinned = sum(stats.get(f"{kind}_bytes.all.current", 0) for kind in ("active", "inactive_split"))
    under_cap = int(torch.cuda.get_per_process_memory_fraction(device) * total) - reserved
    available = max(int(_SHARE_OF_FREE * (min(free, under_cap) + reserved - pinned)), 0)
    return available if limit is None else min(available, limit)


def host_available_bytes() -> int:
    return psutil.virtual_memory().available  # unlike free memory, this counts the page cache


def flush_bytes(target: Target) -> int:
    """How much must be read to leave nothing else in the caches, Infinity Cache included."""
    return 2 * max(target.l2_bytes, target.infinity_cache_bytes)  # replacement is not exactly LRU


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or gpu.says_out_of_memory(str(error))


@contextlib.contextmanager
def returning(device: torch.device) -> Iterator[None]:
    """Hand back to the driver what the block made the allocator reserve.

    Left in the allocator's cache, a large block would be split by the model's small tensors, and
    could then not be given up for the model's large ones.
    """
    before = torch.cuda.memory_reserved(device)
    try:
        yield
    finally:
        if torch.cuda.memory_reserved(device) > before:
            torch.cuda.empty_cache()
