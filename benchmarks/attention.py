"""Our attention beside PyTorch's flash and cuDNN backends, and decoding beside a copy."""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import statistics
import types
from collections.abc import Callable

import torch
import torch._functorch.config
import torch.nn.functional as F
from common import describe_machine, gpu_seconds
from side_by_side import Case, results
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_rocm.backend import compile_graph
from inductor_rocm.support.tables import format_table

LENGTHS = (4096, 1024, 2048, 8192, 16384)  # the first is the one that is tuned for
TOKENS, WIDTH = 32768, 2048  # in every batch, and of all heads together
CACHES = [(1, 32768), (1, 131072), (8, 8192), (32, 4096)]  # of 8 KV heads for 32, as in Llama 3 8B
PASSES = ("forward", "backward")
PEERS = ("flash",) if torch.version.hip else ("flash", "cuDNN")


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def peers(causal: bool) -> dict[str, Callable[..., torch.Tensor]]:
    """ROCm's PyTorch has no cuDNN."""

    def peer(backend: SDPBackend, *inputs: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return attend(*inputs, causal)

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {name: functools.partial(peer, backends[name]) for name in PEERS}


def compiled(causal: bool) -> Callable[..., torch.Tensor]:
    """Lengths and batches are dynamic. The fused kernels may not compete."""
    own_code = types.FunctionType(attend.__code__.replace(), globals())  # no recompile limit
    ours = torch.compile(own_code, backend=compile_graph, options={"kernels": "triton"})
    return functools.partial(ours, causal=causal)


def randn(batch: int, heads: int, length: int, width: int) -> torch.Tensor:
    """Laid out as a projection leaves it."""
    tensor = torch.randn(
        batch, length, heads, width, device="cuda", dtype=torch.bfloat16
    ).transpose(1, 2)
    for axis in (0, 2):
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def training_calls(rivals: dict[str, Callable], length: int, width: int) -> dict[str, Callable]:
    *inputs, gradient = (randn(TOKENS // length, WIDTH // width, length, width) for _ in range(4))
    calls, outputs = {}, {}
    for name, rival in rivals.items():
        out = rival(*(x.requires_grad_() for x in inputs))
        backward = functools.partial(torch.autograd.grad, out, inputs, gradient, retain_graph=True)
        calls |= {
            f"{name} forward": functools.partial(rival, *inputs),
            f"{name} backward": backward,
        }
        outputs[name] = [out, *backward()]
    for theirs, ours in zip(outputs["flash"], outputs["ours"], strict=True):
        assert (ours - theirs).abs().max() < 0.02 * theirs.abs().max()
    return calls


def compile_training(width: int, causal: bool) -> Callable[[], dict[int, dict[str, float]]]:
    torch._functorch.config.donated_buffer = False  # so that one backward pass can be repeated
    rivals = peers(causal) | {"ours": compiled(causal)}
    for length in LENGTHS:  # cuDNN builds a kernel for each
        training_calls(rivals, length, width)
    torch.cuda.empty_cache()
    return lambda: {n: gpu_seconds(training_calls(rivals, n, width), 7) for n in sorted(LENGTHS)}


def compile_decoding(batch: int, length: int) -> Callable[[], dict[str, float]]:
    inputs = [randn(batch, *size, 128) for size in ((32, 1), (8, length), (8, length))]
    rivals = peers(False) | {"ours": compiled(False)}
    calls = {name: functools.partial(rival, *inputs) for name, rival in rivals.items()}
    for name in PEERS:
        torch.testing.assert_close(calls["ours"](), calls[name](), atol=1e-3, rtol=0.02)

    def measure() -> dict[str, float]:
        source = torch.zeros(2**30, dtype=torch.uint8, device="cuda")
        copy = functools.partial(torch.empty_like(source).copy_, source)
        seconds = gpu_seconds({**calls, "copy": copy}, rounds=21)
        bandwidth = 2 * source.nbytes / seconds["copy"]
        return seconds | {"bandwidth": bandwidth, "least": 2 * inputs[1].nbytes / bandwidth}

    return measure


def report_training(figures: dict[tuple, dict[int, dict[str, float]]]) -> None:
    rows, speed_ups = [], collections.defaultdict(list)
    for ((width, causal), times), part in itertools.product(figures.items(), PASSES):
        rows.append([width, "causal" if causal else "full", part])
        for seconds in times.values():
            ours = seconds[f"ours {part}"]
            for peer in PEERS:
                speed_ups[peer, part].append(seconds[f"{peer} {part}"] / ours)
            ratios = ", ".join(f"{speed_ups[peer, part][-1]:.2f}" for peer in PEERS)
            rows[-1].append(f"{ours * 1e3:.2f} ({ratios})")
    print(f"Our milliseconds (and the speed-up over {' and '.join(PEERS)})")
    print(format_table(["head", "", "", *map(str, sorted(LENGTHS))], rows))
    for (peer, part), ratios in sorted(speed_ups.items()):
        mean = statistics.geometric_mean(ratios)
        print(f"{peer}, {part}: geometric mean {mean:.2f}, least {min(ratios):.2f}", flush=True)


def report_decoding(figures: dict[tuple, dict[str, float]]) -> None:
    names = [*PEERS, "ours"]
    rows = [
        [
            *case,
            *(f"{each[name] * 1e6:.1f}" for name in names),
            f"{each['least'] / each['ours']:.0%}",
        ]
        for case, each in figures.items()
    ]
    bandwidth = statistics.median(each["bandwidth"] for each in figures.values())
    print(f"Decoding, in microseconds. A copy moves {bandwidth / 1e9:.0f} GB/s")
    print(format_table(["batch", "cache", *names, "of the copy's bandwidth"], rows), flush=True)


PARTS = {
    "training": (compile_training, [*itertools.product((64, 128), (False, True))], report_training),
    "decoding": (compile_decoding, CACHES, report_decoding),
}


def cases(part: str) -> dict[tuple, Case]:
    function, settings, _ = PARTS[part]
    return {each: functools.partial(function, *each) for each in settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=list(PARTS))
    args = parser.parse_args()
    print(f"{describe_machine()}; bf16; cold caches", flush=True)
    for part in args.parts:
        PARTS[part][2](dict(results(cases(part))))


if __name__ == "__main__":
    main()
