"""What tuning adds to a 4-layer Llama's time to first call, and how fast the result runs.

Each compile has a process and empty caches of its own. Needs `pip install transformers`.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import would make forking unsafe

import torch
import transformers
from common import describe_machine, gpu_seconds, import_before_forking, in_child

from inductor_rocm.tuning import job

COMPILERS = {
    "stock": {},
    "stock max-autotune": {"mode": "max-autotune-no-cudagraphs"},
    "ours, full": {"backend": "inductor_rocm", "options": {"tune": "full"}},
    "ours, full, with only the tuning cache warm": {
        "backend": "inductor_rocm",
        "options": {"tune": "full"},
    },
}
RIVALS = ("ours, full", "stock max-autotune")


def llama() -> tuple[torch.nn.Module, torch.Tensor]:
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
        return model, torch.randint(32000, (1, 2048))


@torch.no_grad()
def first_call(folder: str, name: str) -> tuple[float, int]:
    os.environ.update(caches(folder, name))
    model, tokens = llama()
    model(tokens)  # so that loading the libraries is not counted
    races, race = [], job.race
    job.race = lambda *args, **kwargs: races.append(1) or race(*args, **kwargs)
    start = time.perf_counter()
    torch.compile(model, **COMPILERS[name])(tokens)
    torch.cuda.synchronize()
    return time.perf_counter() - start, len(races)


@torch.no_grad()
def latencies(folder: str) -> dict[str, float]:
    """Reload each compile from its caches, so that all are timed in turn in one process."""
    model, tokens = llama()
    expected = model(tokens).logits
    calls: dict[str, Callable[[], object]] = {}
    for name in RIVALS:
        os.environ.update(caches(folder, name))
        compiled = torch.compile(model, **COMPILERS[name])
        error = (compiled(tokens).logits - expected).abs().max() / expected.abs().max()
        assert error < 0.05, f"{name} is wrong by {error:.1%}"
        calls[name] = lambda compiled=compiled: compiled(tokens)
    return gpu_seconds(calls, rounds=60)


def caches(folder: str, name: str) -> dict[str, str]:
    own = Path(folder, str(list(COMPILERS).index(name)))
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor"),
        "TRITON_CACHE_DIR": str(own / "triton"),
        "INDUCTOR_ROCM_CACHE_DIR": str(Path(folder, "tuning")),
    }


def main() -> None:
    import_before_forking()
    print(in_child("fork", describe_machine), flush=True)
    first = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in COMPILERS:
            first[name], races = in_child("fork", first_call, folder, name)
            print(f"{name}: first call in {first[name]:.1f} s; we timed {races} times", flush=True)
        ours, stock = (first[name] - first["stock"] for name in RIVALS)
        print(f"We add {ours / stock:.0%} of what max-autotune adds to stock's time.", flush=True)
        for name, seconds in in_child("fork", latencies, folder).items():
            print(f"{name}: runs in {seconds * 1e3:.3f} ms")


if __name__ == "__main__":
    main()
