"""A layer of Llama 3.2 1B as a package of AOTInductor's, beside the same under `torch.compile`.

The package is built under the switch, and then checked in a process that cannot import us.
"""

from __future__ import annotations

import argparse
import functools
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from common import describe_machine
from torch._inductor import aoti_compile_and_package, aoti_load_package

import inductor_rocm
from inductor_rocm.tools.compare import measure

_ELSEWHERE = """
import sys, torch
sys.modules["inductor_rocm"] = None
layer = torch._inductor.aoti_load_package(sys.argv[1] + "/layer.pt2")
torch.save(layer(torch.load(sys.argv[1] + "/input.pt")), sys.argv[1] + "/out.pt")
"""


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 8}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **heads)
        self.model = transformers.LlamaModel(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(inputs_embeds=x, use_cache=False).last_hidden_state


def make(tokens: int) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Layer().bfloat16().eval().requires_grad_(False), torch.randn(
            1, tokens, 2048
        ).bfloat16()


def build(tokens: int, folder: Path) -> None:
    model, x = make(tokens)
    torch.save(x, folder / "input.pt")
    with inductor_rocm.enable():
        program = torch.export.export(model, (x,))
        aoti_compile_and_package(program, package_path=str(folder / "layer.pt2"))


def templates_in(package: Path) -> list[str]:
    with zipfile.ZipFile(package) as archive:
        sources = (
            archive.read(name).decode() for name in archive.namelist() if name[-4:] == ".cpp"
        )
        return re.findall(r"TEMPLATE : tl.constexpr = '(\w+)'", "".join(sources))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--build", type=Path, metavar="FOLDER", help="only write the package there")
    args = parser.parse_args()
    if args.build:
        build(args.tokens, args.build)
        return
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--tokens={args.tokens}", f"--build={folder}"]
        with subprocess.Popen(
            command
        ) as builder:  # the two take turns to tune, by the cache's lock
            model, x = make(args.tokens)
            compiled = measure.compiled(model, "ours")
            outputs = {"eager": model(x), "torch.compile": compiled(x)}
        if builder.returncode:
            sys.exit("The package could not be built.")
        package = Path(folder, "layer.pt2")
        print("Our templates in the package:", *templates_in(package), flush=True)
        with subprocess.Popen([sys.executable, "-c", _ELSEWHERE, folder]):
            loaded = aoti_load_package(
                str(package), run_single_threaded=True
            )  # which allows a capture
            calls = {"torch.compile": compiled, "package": loaded}
            steps = {name: measure.captured(functools.partial(f, x)) for name, f in calls.items()}
        outputs["package"] = torch.load(Path(folder, "out.pt"))
        seconds = measure.latencies(SimpleNamespace(rewind=lambda: None), steps, rounds=50)
    exact = model.float()(x.float())
    for name, output in outputs.items():
        time = f", {seconds[name] * 1e6:.1f} us" if name in seconds else ""
        print(f"{name}: error {measure.error([output], [exact]):.2e}{time}", flush=True)


if __name__ == "__main__":
    main()
