"""Whether a QLoRA step of Llama 3.1 8B fits a card, by `explain`. It needs no GPU."""

from __future__ import annotations

import argparse
import sys

import torch
import transformers
from models_training import with_adapters

import inductor_rocm
from inductor_rocm.support.tables import format_bytes
from inductor_rocm.tools.packed_layers import pack


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="RX 9070 XT")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    config = transformers.LlamaConfig(num_hidden_layers=args.layers, num_key_value_heads=8, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        for layer in [x for x in model.model.modules() if isinstance(x, torch.nn.Linear)]:
            pack(layer, "weight", "nf4")
        model, tokens = with_adapters(model), torch.zeros(1, args.tokens, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    with torch.autocast("cpu", torch.bfloat16):
        report = inductor_rocm.explain(model, (), inputs, backward=True, arch=args.arch)
    moments = 2 * sum(each.nbytes for each in model.parameters() if each.requires_grad)
    print(*report.notes, sep="\n")
    peak, card = report.peak_bytes + moments, report.memory_bytes
    print(f"With AdamW's state, the peak is {format_bytes(peak)} of {format_bytes(card)}.")
    return peak > card


if __name__ == "__main__":
    sys.exit(main())
