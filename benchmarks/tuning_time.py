"""What tuning adds to a 4-layer Llama's time to first call, and how fast the result runs.

Each compile has a process and empty caches of its own. Needs `pip install transformers`.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from common import describe_machine, gpu_seconds

from inductor_rocm.autotune import job
from inductor_rocm.tables import format_table

COMPILERS = {
    "stock": {},
    "stock max-autotune": {"mode": "max-autotune-no-cudagraphs"},
    "ours, off": {"backend": "inductor_rocm", "options": {"tune": "off"}},
    "ours, full": {"backend": "inductor_rocm", "options": {"tune": "full"}},
}
WARM = "ours, full, warm tuning cache"


def llama() -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16().eval(), torch.randint(32000, (1, 2048))


def first_call(name: str) -> dict[str, float]:
    model, tokens = llama()
    model(tokens)  # so that loading the libraries is not counted
    races, race = [], job.race
    job.race = lambda *args, **kwargs: races.append(1) or race(*args, **kwargs)
    start = time.perf_counter()
    torch.compile(model, **COMPILERS[name])(tokens)
    torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - start, "races": len(races)}


def latencies(folder: str) -> dict[str, float]:
    """Reload each compile from its caches, so that all are timed in turn in one process."""
    model, tokens = llama()
    expected = model(tokens).logits
    calls: dict[str, Callable[[], object]] = {}
    for name, arguments in COMPILERS.items():
        os.environ.update(caches(folder, name))
        compiled = torch.compile(model, **arguments)
        error = (compiled(tokens).logits - expected).abs().max() / expected.abs().max()
        assert error < 0.05, f"{name} is wrong by {error:.1%}"
        calls[name] = lambda compiled=compiled: compiled(tokens)
    return gpu_seconds(calls, rounds=60)


def caches(folder: str, name: str) -> dict[str, str]:
    own = Path(folder, str([*COMPILERS, WARM].index(name)))
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor"),
        "TRITON_CACHE_DIR": str(own / "triton"),
        "INDUCTOR_ROCM_CACHE_DIR": str(Path(folder, "tuning")),
    }


def in_child(step: Callable[[str], object], argument: str, env: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, __file__, step.__name__, argument]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    machine = describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        first = {name: in_child(first_call, name, caches(folder, name)) for name in COMPILERS}
        first[WARM] = in_child(first_call, "ours, full", caches(folder, WARM))
        latency = in_child(latencies, folder, {})
    rows = [
        (
            name,
            f"{row['seconds']:.1f}",
            row["races"],
            f"{latency[name] * 1e3:.3f}" if name in latency else None,
        )
        for name, row in first.items()
    ]
    print(machine, format_table(("", "first call, s", "our races", "latency, ms"), rows), sep="\n")
    untuned = first["stock"]["seconds"]
    ours, stock = (
        first[name]["seconds"] - untuned for name in ("ours, full", "stock max-autotune")
    )
    print(f"Over an untuned stock compile we add {ours / stock:.1%} of what max-autotune adds.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        step = {"first_call": first_call, "latencies": latencies}[sys.argv[1]]
        with torch.no_grad():
            print(json.dumps(step(sys.argv[2])))
    else:
        main()
