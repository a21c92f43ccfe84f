"""Chat with a GGUF model whose blocks stay packed, on the GPU if there is one and else emulated.

    python examples/gguf_chat.py FILE.gguf "What is the capital of France?"

The layers below are plain PyTorch: they dequantise their weights and multiply. The backend reads
that code, and its kernels then read the blocks as they are stored.

Needs `pip install transformers gguf`. It knows the architectures of Llama, Mistral and Qwen.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from inductor_rocm import dequantize_gguf
from inductor_rocm.errors import InvalidValue

try:
    import gguf
    import transformers
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}: run `pip install transformers gguf`.")

ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPE = torch.bfloat16


class PackedLinear(torch.nn.Module):
    def __init__(self, blocks, kind, bias=None):
        super().__init__()
        self.blocks = torch.nn.Parameter(blocks, requires_grad=False)
        self.kind, self.bias = kind, bias

    def forward(self, x):
        return F.linear(x, dequantize_gguf(self.blocks, self.kind).to(x.dtype), self.bias)


class PackedEmbedding(PackedLinear):
    def forward(self, tokens):
        return dequantize_gguf(self.blocks[tokens], self.kind).to(DTYPE)


def read_tensors(path, device):
    """Return the file's architecture, and each tensor with its type. Blocks stay as bytes."""
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        if "GGMLQuantizationType" in str(error):
            raise InvalidValue(
                f"it has an unknown block type ({error}). Choose a Q4_K_M file."
            ) from None
        problem = "is cut short or damaged" if starts_as_gguf(path) else "is not a GGUF file"
        raise InvalidValue(f"it {problem}. Download it again.") from None
    architecture = (
        reader.fields["general.architecture"].contents()
        if "general.architecture" in reader.fields
        else None
    )
    if architecture not in ARCHITECTURES:
        raise InvalidValue(
            f"it is a {architecture} model, and this example knows {', '.join(ARCHITECTURES)}."
        )
    if "split.count" in reader.fields and reader.fields["split.count"].contents() > 1:
        raise InvalidValue(
            "it is one part of a model. Join the parts with `llama-gguf-split --merge`."
        )
    tensors = {}
    for tensor in reader.tensors:
        kind, data = tensor.tensor_type.name, torch.tensor(tensor.data, device=device)
        if kind in FLOATS:
            data = data.view(FLOATS[kind])
        else:
            dequantize_gguf(data[:1], kind)  # which raises if it does not know the type
        tensors[tensor.name] = data, kind
    return architecture, tensors


def starts_as_gguf(path):
    with open(path, "rb") as file:
        return b"GGUF".startswith(file.read(4))


def load(path, device):
    architecture, tensors = read_tensors(path, device)
    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[ARCHITECTURES[architecture]], config.num_hidden_layers
    )
    tensors.setdefault("output.weight", tensors.get("token_embd.weight"))  # the two are tied
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}

    for name, module in list(model.named_modules()):
        for part, _ in reversed(list(module.named_parameters(recurse=False))):  # the bias first
            if not tensors.get(stored := f"{names.get_name(name)}.{part}"):
                raise InvalidValue(f"it has no tensor {stored}. Download it again.")
            data, kind = tensors[stored]
            if architecture == "llama" and (count := heads.get(name.rpartition(".")[2])):
                # llama.cpp interleaves the two halves of each head. Rows are whole blocks.
                data = data.unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)
            if kind in FLOATS:
                setattr(module, part, torch.nn.Parameter(data.to(DTYPE), requires_grad=False))
            elif isinstance(module, torch.nn.Embedding):
                model.set_submodule(name, PackedEmbedding(data, kind))
            else:
                model.set_submodule(name, PackedLinear(data, kind, module.bias))

    rotary = model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    if "rope_freqs.weight" in tensors:  # Llama 3's longer context
        rotary.inv_freq /= tensors["rope_freqs.weight"][0]
    return model.eval()


@torch.no_grad()
def generate(model, step, prompt, count, stops):
    """Yield the likeliest tokens. The prompt goes through the same step, which compiles once."""
    cache = transformers.StaticCache(model.config, max_cache_len=len(prompt) + count)
    config = model.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache.early_initialization(1, config.num_key_value_heads, width, DTYPE, prompt.device)
    for token in prompt[:-1]:
        step(token.view(1, 1).clone(), past_key_values=cache)
    token = prompt[-1]
    for _ in range(count):
        token = step(token.view(1, 1).clone(), past_key_values=cache).logits.argmax()
        if token.item() in stops:
            return
        yield token.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=lambda text: Path(text).expanduser(), metavar="FILE.gguf")
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument("--check", action="store_true", help="compare the tokens with eager's")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"triton.cudagraphs": True} if device == "cuda" else {"arch": "gfx1101"}
    try:
        model = load(args.file, device)
    except (InvalidValue, OSError) as error:
        sys.exit(f"Cannot load {args.file}: {getattr(error, 'strerror', None) or error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        args.file.parent, gguf_file=args.file.name
    )
    is_chat, text = tokenizer.chat_template and not args.raw, args.prompt
    if is_chat:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    prompt = torch.tensor(tokenizer.encode(text, add_special_tokens=not is_chat), device=device)
    if not len(prompt):
        sys.exit("The prompt is empty. Give some text to continue.")
    settings = prompt, args.tokens, {model.config.eos_token_id}

    compiled = torch.compile(model, backend="inductor_rocm", options=options)
    streamer, tokens = transformers.TextStreamer(tokenizer), []
    for token in generate(model, compiled, *settings):
        streamer.put(torch.tensor([token]))
        tokens.append(token)
    streamer.end()

    if args.check:
        if tokens != (expected := list(generate(model, model, *settings))):
            sys.exit(f"Eager says something else: {tokenizer.decode(expected)!r}")
        print(
            "On the GPU," if device == "cuda" else "Emulated for gfx1101,",
            "the tokens match eager's.",
        )


if __name__ == "__main__":
    main()
