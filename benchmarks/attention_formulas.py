"""Windows, soft-capping and ALiBi from plain PyTorch, beside stock FlexAttention."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable

import torch
import torch._functorch.config
import torch.nn.functional as F
from common import describe_machine, gpu_seconds
from side_by_side import Case, results
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from inductor_rocm.backend import compile_graph
from inductor_rocm.support.tables import format_table

BATCH, LENGTH, WIDTH = 2, 8192, 2048  # the last is of all heads together
WINDOW, CAP = 1024, 50.0
FORMS = ("window", "soft-capping", "ALiBi")  # each is causal


def is_visible(form: str, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < WINDOW) if form == "window" else key <= query


def plain(form: str, slopes: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As a model would write it without FlexAttention."""
    key = torch.arange(LENGTH, device=q.device)
    visible = is_visible(form, key[:, None], key)
    if form == "window":
        return F.scaled_dot_product_attention(q, k, v, visible)
    scores = (q @ k.mT).float() * q.size(3) ** -0.5
    if form == "ALiBi":
        scores = scores + slopes[:, None, None] * (key - key[:, None])
    else:
        scores = CAP * torch.tanh(scores / CAP)
    return scores.masked_fill(~visible, -math.inf).softmax(-1).to(v.dtype) @ v


def flexible(form: str, slopes: Tensor) -> Callable[..., Tensor]:
    """Its block mask is made beforehand, and is not timed."""
    changes = {
        "soft-capping": lambda score, b, h, m, n: CAP * torch.tanh(score / CAP),
        "ALiBi": lambda score, b, h, m, n: score + slopes[h] * (n - m),
    }
    blocks = create_block_mask(
        lambda b, h, m, n: is_visible(form, m, n), None, None, LENGTH, LENGTH
    )
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=changes.get(form), block_mask=blocks)


def compile_case(form: str, width: int) -> Callable[[], dict[str, float]]:
    torch._functorch.config.donated_buffer = False  # so that one backward pass can be repeated
    heads = WIDTH // width
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    size = 4, BATCH, heads, LENGTH, width
    *inputs, gradient = map(Tensor.clone, torch.randn(size, device="cuda", dtype=torch.bfloat16))
    ours = functools.partial(
        torch.compile(plain, backend=compile_graph, dynamic=False), form, slopes
    )
    calls, outputs = {}, []
    for name, rival in {"flex": flexible(form, slopes), "ours": ours}.items():
        out = rival(*(x.requires_grad_() for x in inputs))
        backward = functools.partial(torch.autograd.grad, out, inputs, gradient, retain_graph=True)
        calls |= {
            f"{name} forward": functools.partial(rival, *inputs),
            f"{name} backward": backward,
        }
        outputs.append([out, *backward()])
    for theirs, own in zip(*outputs, strict=True):
        assert (own - theirs).abs().max() < 0.02 * theirs.abs().max()
    return functools.partial(gpu_seconds, calls, rounds=9)


def cases(widths: list[int]) -> dict[tuple[str, int], Case]:
    return {x: functools.partial(compile_case, *x) for x in itertools.product(FORMS, widths)}


def report(figures: dict[tuple[str, int], dict[str, float]]) -> None:
    rows, speed_ups = [], {"forward": [], "backward": []}
    for case, seconds in figures.items():
        rows.append([*case])
        for part, ratios in speed_ups.items():
            theirs, ours = seconds[f"flex {part}"], seconds[f"ours {part}"]
            ratios.append(theirs / ours)
            rows[-1].append(f"{ours * 1e3:.2f} ({theirs / ours:.2f})")
    print("Our milliseconds (and the speed-up over FlexAttention)")
    print(format_table(["", "head", *speed_ups], rows))
    for part, ratios in speed_ups.items():
        print(f"{part}: geometric mean {statistics.geometric_mean(ratios):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", type=int, nargs="+", default=[64, 128], metavar="SIZE")
    args = parser.parse_args()
    print(f"{describe_machine()}; bf16; cold caches", flush=True)
    report(dict(results(cases(args.head))))


if __name__ == "__main__":
    main()
