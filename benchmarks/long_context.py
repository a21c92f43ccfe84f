"""Whole layers whose attention has sinks, a window or a long static cache, beside stock's."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from common import describe_machine, gpu_seconds
from side_by_side import Case, results

from inductor_rocm.backend import compile_graph
from inductor_rocm.support.tables import format_table

_ROUNDS = 15
_COMMON = {"vocab_size": 1024, "num_hidden_layers": 2, "num_key_value_heads": 8}
MODELS = {
    # The experts are tiny, so that attention is not hidden behind them.
    "gpt-oss-20b": lambda: transformers.GptOssConfig(
        intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, **_COMMON
    ),
    "Qwen3-8B": lambda: transformers.Qwen3Config(
        hidden_size=4096, intermediate_size=12288, num_attention_heads=32, head_dim=128, **_COMMON
    ),
    "Llama 3.2 1B": lambda: transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_attention_heads=32, **_COMMON
    ),
}


class Step(NamedTuple):
    compiler: str
    tokens: int
    cache: int = 0  # the length of the static cache, if there is one
    filled: int = 0
    stores_mask: bool = False  # as `generate` does, which builds it outside the compiled call


CASES = {
    "sinks": ("gpt-oss-20b", [Step("stock", 4096), Step("ours", 4096)]),
    "prefill": ("Qwen3-8B", [Step("stock", 2048, 32768), Step("ours", 2048, 32768)]),
    "step": ("Qwen3-8B", [Step("ours", 1, 512, 256), Step("ours", 1, 32768, 256)]),
    "small": ("Llama 3.2 1B", [Step("ours", 1, 512, 256), Step("ours", 1, 32768, 256)]),
    "stored": ("Qwen3-8B", [Step("ours", 1, 512, 256, True), Step("ours", 1, 32768, 256, True)]),
}


class _Compiled:
    def __init__(self, model: Any, step: Step) -> None:
        torch.manual_seed(0)
        tokens = torch.randint(1024, (1, step.filled + step.tokens), device="cuda")
        self._filled, self._cache, inputs = step.filled, None, {"use_cache": False}
        if step.cache:
            self._cache = transformers.StaticCache(model.config, max_cache_len=step.cache)
            inputs = {"past_key_values": self._cache}
            model(tokens[:, : max(step.filled, 1)], **inputs)
        if step.stores_mask:
            shown = torch.arange(step.cache, device="cuda") <= step.filled
            inputs["attention_mask"] = shown.view(1, 1, 1, -1)
        backend = compile_graph if step.compiler == "ours" else "inductor"
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, dynamic=False)
        call = functools.partial(compiled, tokens[:, step.filled :].clone(), **inputs)
        self.rewind()
        expected = model(*call.args, **inputs)[0].float()
        self.rewind()
        self.error = ((call()[0] - expected).norm() / expected.norm()).item()
        self.rewind()
        self.peak_bytes, self._call, self.replay = _peak_bytes(call), call, _captured(call)

    def rewind(self) -> None:
        for layer in self._cache.layers if self._cache else ():
            layer.cumulative_length.fill_(self._filled)


def _peak_bytes(call: Callable[[], object]) -> int:
    """Beyond the weights and the cache."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _captured(call: Callable[[], object]) -> Callable[[], object]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # the libraries set themselves up for each stream
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def _print_kernels(step: _Compiled) -> None:
    step.rewind()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step.replay()
        torch.cuda.synchronize()
    kernels = [(each.key, each.count, each.device_time_total) for each in profile.key_averages()]
    for name, count, microseconds in sorted(kernels, key=lambda each: -each[2]):
        print(f"{microseconds:9.1f} us {count:3} x {name[:110]}", flush=True)


@torch.no_grad()
def compile_case(name: str, profiles: bool) -> Callable[[], list[list[object]]]:
    kind, steps = CASES[name]
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(MODELS[kind]()).bfloat16().eval()
    compiled = {step: _Compiled(model, step) for step in steps}

    def measure() -> list[list[object]]:
        rounds = []
        for _ in range(_ROUNDS):
            for each in compiled.values():
                each.rewind()
            rounds.append(gpu_seconds({step: each.replay for step, each in compiled.items()}, 1))
        times = {step: statistics.median(each[step] for each in rounds) for step in steps}
        for step in steps if profiles else ():
            print(kind, step)
            _print_kernels(compiled[step])
        return [
            [
                kind,
                *step,
                f"{times[step] * 1e3:.3f}",
                f"{times[steps[0]] / times[step]:.2f}",
                f"{each.peak_bytes / 2**20:.0f}",
                f"{each.error:.4f}",
            ]
            for step, each in compiled.items()
        ]

    return measure


def cases(names: list[str], profiles: bool = False) -> dict[str, Case]:
    return {name: functools.partial(compile_case, name, profiles) for name in names}


def report(figures: dict[str, list[list[object]]]) -> None:
    header = ["two layers of", *Step._fields, "ms", "speed-up", "peak MiB", "off eager by"]
    print(format_table(header, [row for rows in figures.values() for row in rows]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--profile", action="store_true", help="list each step's kernels")
    args = parser.parse_args()
    print(f"{describe_machine()}; bf16; under graph capture", flush=True)
    report(dict(results(cases(args.cases, args.profile))))


if __name__ == "__main__":
    main()
