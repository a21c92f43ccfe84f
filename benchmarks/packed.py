"""Linear layers with packed weights, in the shapes of Llama 3 8B, with no weights in a cache.

    python benchmarks/packed.py [int4] [bandwidth] [prefill] [instructions]

int4          a few rows, beside PyTorch's `_weight_int4pack_mm`, and GemLite if it is installed
bandwidth     one row of the vocabulary's layer in each format, beside a copy
prefill       2,048 rows in each format, beside stock Inductor's better mode
instructions  vector instructions for each weight in AMD's assembly; needs no GPU
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import statistics
import tempfile
import types
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
from common import describe_machine, empty_tuning_cache, gpu_seconds
from few_rows import LAYERS, captured
from gemm_main_loop import loops, opcodes
from turns import share_cores, tune_in_turns

from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.shapes import packed_problem
from inductor_rocm.options import parse_options
from inductor_rocm.runtime.devices import device_target
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.memory import flush_bytes
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.ahead import AheadOfTime
from inductor_rocm.tuning.untimed import first_that_fits

T, GROUP, ROUNDS = torch.bfloat16, 128, 15
VOCABULARY, PREFILL = (128256, 4096), (2048, 14336, 4096)
STOCK_MODES = ("default", "max-autotune-no-cudagraphs")
ARCHS = ("gfx1100", "gfx1151", "gfx1201", "gfx942")


def compiled(name: str, n: int, **settings: str) -> Callable[..., torch.Tensor]:
    def layer(x: torch.Tensor, stored: Sequence[torch.Tensor]) -> torch.Tensor:
        return F.linear(x, FORMATS[name].weight(stored, n, x.dtype))

    # Code of its own has a recompile limit of its own.
    own = types.FunctionType(layer.__code__.replace(), globals(), closure=layer.__closure__)
    return torch.compile(own, dynamic=False, **settings)


def sampled(name: str, n: int, k: int) -> list[torch.Tensor]:
    stored = FORMATS[name].sample(n, k, T, "cuda")
    if name.startswith("gptq"):  # as a file without act-order has it
        stored[-1] = torch.arange(k, dtype=torch.int32, device="cuda") // GROUP
    return stored


def checked(name: str, x: torch.Tensor, n: int, stored: Sequence[torch.Tensor]) -> Callable:
    """Our layer, once it is known to be right."""
    ours = compiled(name, n, backend="inductor_rocm")
    expected = F.linear(x, FORMATS[name].weight(stored, n, T)).float()
    error = (ours(x, stored) - expected).abs().max() / expected.abs().max()
    assert error < 0.02, f"{name} is off by {error:.2g}"
    return ours


def cold(
    call: Callable, x: torch.Tensor, make: Callable[[], object], nbytes: int
) -> tuple[Callable, int, object]:
    """A graph of calls on so many layers that none is still cached when its turn comes again."""
    layers = [make() for _ in range(max(2 * flush_bytes(device_target(x.device)) // nbytes, 4))]
    call(x, layers[0])
    return captured(call, x, layers), len(layers), layers


def seconds_for_a_call(graphs: dict[str, tuple[Callable, int, object]]) -> dict[str, float]:
    seconds = gpu_seconds({name: graph[0] for name, graph in graphs.items()}, ROUNDS)
    return {name: seconds[name] / graph[1] for name, graph in graphs.items()}


def tune(problems: Sequence[object]) -> None:
    AheadOfTime(parse_options()).problems(problems)  # as a model's would be: all at once


def pytorchs_layer(n: int, k: int) -> tuple[torch.Tensor, int, torch.Tensor]:
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales_and_zeros = torch.rand(k // GROUP, n, 2, dtype=T, device="cuda")
    return torch._convert_weight_to_int4pack(codes, 8), GROUP, scales_and_zeros


def gemlites_layer(n: int, k: int) -> torch.nn.Module:
    import gemlite

    kinds = {"input_dtype": gemlite.DType.BF16, "output_dtype": gemlite.DType.BF16}
    layer = gemlite.GemLiteLinear(4, group_size=GROUP, in_features=k, out_features=n, **kinds)
    scales, zeros = torch.rand(2, n * k // GROUP, 1, dtype=T, device="cuda")
    layer.pack(torch.randint(16, (n, k), dtype=torch.uint8, device="cuda"), scales, zeros)
    return layer


def int4(_: argparse.Namespace) -> None:
    rivals = {"PyTorch": (lambda x, layer: torch._weight_int4pack_mm(x, *layer), pytorchs_layer)}
    if importlib.util.find_spec("gemlite"):
        rivals["GemLite"] = lambda x, layer: layer(x), gemlites_layer
    rows = (1, 4, 16)
    tune([packed_problem((m, n, k), "bf16", "int4") for m in rows for (n,), k in LAYERS.values()])
    table, speed_ups = [], {(rival, m): [] for rival in rivals for m in rows}
    for title, ((n,), k) in LAYERS.items():
        cells, stored = [], sampled("int4", n, k)
        for m in rows:
            x = torch.randn(m, k, dtype=T, device="cuda")
            copy = functools.partial(lambda stored: [each.clone() for each in stored], stored)
            graphs = {"ours": cold(checked("int4", x, n, stored), x, copy, n * k // 2)}
            for rival, (call, make) in rivals.items():
                graphs[rival] = cold(call, x, functools.partial(make, n, k), n * k // 2)
            seconds = seconds_for_a_call(graphs)
            cells.append(" / ".join(f"{each * 1e6:.1f}" for each in seconds.values()))
            for rival in rivals:
                speed_ups[rival, m].append(seconds[rival] / seconds["ours"])
        table.append([title, f"{n} x {k}", *cells])
    print(f"int4 in groups of {GROUP}: microseconds for {' / '.join(['us', *rivals])}")
    for rival in rivals:
        means = (statistics.geometric_mean(speed_ups[rival, m]) for m in rows)
        table.append([f"speed-up over {rival}", "geometric mean", *(f"{x:.2f}" for x in means)])
    print(format_table(["", "N x K", *(f"M = {m}" for m in rows)], table), flush=True)


def bandwidth(args: argparse.Namespace) -> None:
    (n, k), names = VOCABULARY, args.formats
    tune([packed_problem((1, n, k), "bf16", name) for name in names])
    source, x = torch.rand(2**27, device="cuda"), torch.randn(1, k, dtype=T, device="cuda")
    # A kernel copies faster than the copy engine that a captured `copy_` goes to.
    copy = cold(lambda x, out: torch.neg(x, out=out), source, source.clone, source.nbytes)
    table = []
    for name in names:
        stored = sampled(name, n, k)
        nbytes, clone = sum(each.nbytes for each in stored), lambda s=stored: [t.clone() for t in s]
        ours = cold(checked(name, x, n, stored), x, clone, nbytes)
        seconds = seconds_for_a_call({"ours": ours, "copy": copy})
        rate, most = nbytes / seconds["ours"], 2 * source.nbytes / seconds["copy"]
        table.append(
            [name, f"{seconds['ours'] * 1e6:.1f}", f"{rate / 1e9:.0f}", f"{rate / most:.0%}"]
        )
    print(f"One row of {n} x {k}. A copy moves {most / 1e9:.0f} GB/s.")
    print(format_table(["format", "us", "GB/s", "of the copy"], table), flush=True)


def prefill_row(name: str) -> list[str]:
    m, n, k = PREFILL
    x, stored = torch.randn(m, k, dtype=T, device="cuda"), sampled(name, n, k)
    layers = {mode: compiled(name, n, mode=mode) for mode in STOCK_MODES}
    layers["ours"] = checked(name, x, n, stored)
    for layer in layers.values():
        layer(x, stored)
    graphs = {by: (captured(layer, x, [stored]), 1, None) for by, layer in layers.items()}
    *stock, ours = seconds_for_a_call(graphs).values()
    return [name, *(f"{each * 1e6:.0f}" for each in (*stock, ours)), f"{min(stock) / ours:.2f}"]


def prefill(args: argparse.Namespace) -> None:
    share_cores(args.jobs)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(args.jobs, get_context("spawn"), tune_in_turns, [Path(folder)]) as pool,
    ):
        table = list(pool.map(prefill_row, args.formats))
    print("{} rows of {} x {}: microseconds".format(*PREFILL))
    print(format_table(["format", "stock", "max-autotune", "ours", "speed-up"], table), flush=True)


def step_opcodes(assembly: str) -> list[str]:
    """Of the main loop, or of the whole kernel where K takes one step and so there is no loop.

    The loop that computes an overflowed output again, which the kernel marks as rare, is left out.
    """
    by_loop = loops(assembly)
    rare = [text for text in by_loop.values() if "// rare" in text]
    usual = [text for text in by_loop.values() if text not in rare and "global_load_" in text]
    if decoding := [text for text in usual if "v_dot2" in text or "v_fma" in text]:
        return max(map(opcodes, decoding), key=len)
    return list((Counter(opcodes(assembly)) - Counter(opcodes("".join(rare)))).elements())


def instructions(_: argparse.Namespace) -> None:
    table = []
    for arch, name in itertools.product(ARCHS, ("int4", "q4_k", "mxfp4")):
        target, problem = find_target(arch), packed_problem((1, *VOCABULARY), "bf16", name)
        task = PackedTask(problem, EmulatedRuntime.of(target))
        config = first_that_fits(task)
        binary = task.candidate(config).spec.build()
        vector = [each for each in step_opcodes(binary.assembly) if each.startswith("v_")]
        count = len(vector) + sum(each.startswith("v_dual") for each in vector)
        used = count * config.lanes_n / (config.block_k * config.block_n)
        issued = target.cus * target.chip.vector_lanes * target.clock_ghz / target.bandwidth_gbs
        budget = issued * problem.bits / 8
        figures = f"{used:.2f}", f"{budget:.1f}", f"{used / budget:.0%}"
        table.append([target.product, name, *figures, binary.spills, str(config)])
    print("Vector instructions for each weight at one row, in bf16")
    header = ["card", "format", "ours", "in memory's time", "share", "spills", "config"]
    print(format_table(header, table))


PARTS = {each.__name__: each for each in (int4, bandwidth, prefill, instructions)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=list(FORMATS), metavar="FORMAT"
    )
    parser.add_argument("--jobs", type=int, default=1, help="formats that prefill compiles at once")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    if args.parts != ["instructions"]:
        print(describe_machine())
    with empty_tuning_cache():
        for part in args.parts or PARTS:
            print()
            PARTS[part](args)


if __name__ == "__main__":
    main()
