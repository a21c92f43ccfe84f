"""Tune linear layers under a memory cap just above what eager needs, and check their answers."""

from __future__ import annotations

import gc
import itertools
import sys

import torch
from common import describe_machine, empty_tuning_cache

from inductor_rocm.cache.store import Store
from inductor_rocm.support.tables import format_bytes, format_table

MIB = 2**20

# Rows, inputs, outputs; MiB over eager's peak, or None for no cap; memory_budget in MiB.
CASES = [
    ((16000, 4096, 128256), 128, None),  # a Llama-3 head, where stock's tuning runs out of memory
    ((16384, 4096, 262144), None, None),  # 2^32 outputs, where stock picks a wrong kernel
    ((16000, 4096, 128256), None, 512),
    ((4096, 4096, 14336), None, 128),
    *(
        (shape, headroom, None)
        for shape, headroom in itertools.product(
            [
                (1, 4096, 128256),
                (8, 14336, 4096),
                (333, 768, 50257),
                (4096, 4096, 14336),
                (65536, 1024, 4096),
            ],
            [0, 32, 128, 1024],
        )
    ),
]


def fresh_peak() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def worst_error(result: torch.Tensor, layer: torch.nn.Linear, x: torch.Tensor) -> float:
    """Over every element, relative to the largest. Eager runs on slices, below 2^31 outputs."""
    pairs = zip(result.split(1024), x.split(1024), strict=True)
    errors = [(part - layer(rows)).abs().max() / part.abs().max() for part, rows in pairs]
    return torch.stack(errors).max().item()


@torch.no_grad()
def run(shape: tuple[int, int, int], headroom: int | None, budget: int | None) -> list[object]:
    rows, inputs, outputs = shape
    torch.compiler.reset()
    fresh_peak()
    layer = torch.nn.Linear(inputs, outputs, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(rows, inputs, device="cuda", dtype=torch.bfloat16)
    fresh_peak()
    layer(x)
    eager_peak = torch.cuda.max_memory_reserved()
    held = fresh_peak()
    tuning_peak = 0

    def backend(module: torch.fx.GraphModule, example_inputs: list[torch.Tensor]) -> object:
        nonlocal tuning_peak
        from inductor_rocm.backend import compile_graph

        options = {"memory_budget": budget and budget * MIB}
        compiled = compile_graph(module, example_inputs, options=options)
        tuning_peak = torch.cuda.max_memory_allocated() - held
        return compiled

    if headroom is not None:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((eager_peak + headroom * MIB + 1024) / total)
    with empty_tuning_cache():
        try:
            result = torch.compile(layer, backend=backend)(x)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        own = f" {rows}x{outputs}x{inputs} "  # a ragged size is also tuned with padding
        (entry,) = (each for _, each in Store().entries() if own in each.key.problem)
    error, winner = worst_error(result, layer, x), entry.winner()
    ok = error <= 2**-6 and (budget is None or tuning_peak <= budget * MIB)
    return [
        f"{rows}x{outputs}x{inputs}",
        format_bytes(eager_peak),
        headroom,
        budget,
        format_bytes(tuning_peak),
        entry.status.value,
        "template" if winner else "library",
        f"{error:.1e}",
        "ok" if ok else "FAILED",
    ]


def main() -> int:
    machine = describe_machine()
    rows = [run(*case) for case in CASES]
    header = ["MxNxK", "eager peak", "cap +MiB", "budget MiB", "tuning peak"]
    print(f"{machine}; bf16\n{format_table([*header, 'status', 'choice', 'error', ''], rows)}")
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
