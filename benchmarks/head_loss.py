"""A head and its cross entropy, forward and backward: time, memory and error.

Liger and Cut Cross Entropy join in if they are installed (`liger-kernel`, `cut-cross-entropy`).
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.util
import statistics
import time
import types
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from common import describe_machine, empty_tuning_cache

from inductor_rocm.backend import compile_graph
from inductor_rocm.support.tables import format_bytes, format_table
from inductor_rocm.tools.compare.measure import error

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def plain(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def contenders() -> dict[str, Loss]:
    settings = {
        "stock": {},
        "auto-chunker": {"options": {"auto_chunker.enable": True}},
        "ours": {"backend": compile_graph},
    }
    found = {
        name: torch.compile(types.FunctionType(plain.__code__.replace(), globals()), **each)
        for name, each in settings.items()
    }
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as liger

        found["Liger"] = liger
        found["Liger, fp32 sums"] = functools.partial(liger, accum_dtype=torch.float32)
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy as cut

        found["Cut Cross Entropy"] = cut  # which drops small gradients
        found["Cut Cross Entropy, unfiltered"] = functools.partial(cut, filter_eps=None)
    return found


def step(loss: Loss, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(loss(*inputs), [each for each in inputs if each.requires_grad])


def exact_gradients(
    x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
) -> list[torch.Tensor]:
    """In fp32, and a few rows at a time, so that a smaller card has room."""
    wide = [each.detach().float().requires_grad_(each.requires_grad) for each in (x, weight)]
    for rows, own in zip(wide[0].split(2048), labels.split(2048), strict=True):
        (plain(rows, wide[1], own) * len(own) / len(labels)).backward()
    return [each.grad for each in wide if each.grad is not None]


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """By the host's clock, since Liger waits for the GPU. The calls take turns.

    Each is timed after two runs of its own. Otherwise the call before would set the card's clock.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls] * rounds:
        for _ in range(2):
            calls[name]()
        torch.cuda.synchronize()
        start = time.perf_counter()
        calls[name]()
        torch.cuda.synchronize()
        samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=(16384, 4096, 151936), metavar="N")
    parser.add_argument("--frozen", action="store_true", help="the weight gets no gradient")
    args = parser.parse_args()
    print(describe_machine(), flush=True)
    tokens, hidden, classes = args.size
    with torch.device("cuda"):
        x = torch.randn(tokens, hidden).bfloat16().requires_grad_()
        weight = (torch.randn(classes, hidden) / 32).bfloat16().requires_grad_(not args.frozen)
        inputs = x, weight, torch.randint(classes, (tokens,))
    exact = exact_gradients(*inputs)
    # The gradients, and an fp32 sum for the weight's.
    allowed = x.nbytes + 3 * weight.nbytes * weight.requires_grad
    calls, figures = {}, {}
    with empty_tuning_cache():
        for name, loss in contenders().items():
            calls[name] = functools.partial(step, loss, *inputs)
            wrong = error(calls[name](), exact)
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            calls[name]()
            peak = torch.cuda.max_memory_allocated() - before
            figures[name] = format_bytes(peak), f"{(peak - allowed) / 2**30:.2f}", f"{wrong:.1e}"
            print(name, *figures[name], flush=True)
    seconds = median_seconds(calls)
    header = "", "ms", "beyond the inputs", "beyond gradients and a sum, GiB", "error"
    print(format_table(header, [[x, f"{seconds[x] * 1e3:.1f}", *figures[x]] for x in calls]))


if __name__ == "__main__":
    main()
