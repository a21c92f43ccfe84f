"""transformers' own models decode in a few launches for each layer, and give eager's results."""

import pytest
import torch
from harness import DEVICE, ON_GPU, ROOT, assert_accurate, in_float64, needs_clang, on, ours
from hip_helpers import recording
from projection_helpers import projections

import inductor_rocm

transformers = pytest.importorskip("transformers")
sweep = pytest.mark.sweep

# The launches of a layer. Norms of Q and K take one more.
FAMILIES = {
    "Llama": 6,
    "Qwen3": 7,
    "Qwen2": 6,
    "Mistral": 6,
    "Gemma": 6,
    "Gemma2": 6,
    "Phi3": 6,
    "Granite": 6,
    "Glm": 6,
    "Cohere": 6,
    "StableLm": 6,
    "Starcoder2": 6,
    "GPTNeoX": 6,
    "Phi": 6,
}


def build(family, layers, width, heads, device):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads if family == "GPTNeoX" else heads // 2,
        head_dim=width // heads,
        pad_token_id=0,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def launches_of_a_step(model, arch):
    config = model.config
    cache = transformers.StaticCache(config, max_cache_len=2048)
    cache.early_initialization(
        1, config.num_key_value_heads, config.head_dim, torch.bfloat16, "meta"
    )
    for layer in cache.layers:
        layer.device = torch.device("cpu")
    token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    report = inductor_rocm.explain(model, (token,), {"past_key_values": cache}, arch=arch)
    assert not any(kernel.spills for kernel in report.kernels)
    return report.launches


@needs_clang
@pytest.mark.parametrize(
    ("family", "width", "weights", "arch"),
    [
        ("Qwen3", 4096, None, "gfx1100"),
        *(pytest.param(family, 2048, None, "gfx1100", marks=sweep) for family in FAMILIES),
        *(
            pytest.param(family, width, weights, arch, marks=sweep)
            for family, width in [("Llama", 2048), ("Qwen3", 4096), ("Llama", 8192)]
            for weights in (None, "int4")
            for arch in ("gfx1101", "gfx1151", "gfx1201", "gfx942")
        ),
    ],
)
def test_launches_of_a_layer(family, width, weights, arch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from models_quantised import quantised

    counts = []
    for layers in (2, 4):  # some families have two kinds of layer
        model = build(family, layers, width, 32 if width < 8192 else 64, "meta")
        with torch.device("meta"):
            quantised(model.base_model, weights, torch.bfloat16)
        counts.append(launches_of_a_step(model, arch))
    assert counts[1] - counts[0] <= 2 * FAMILIES[family]


def decode(model, step, tokens):
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(tokens[:, :3], past_key_values=cache)
    return [step(token, past_key_values=cache).logits for token in tokens[:, 3:].split(1, 1)]


@on(sweep=("gfx1201",))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("strict_hip")
@torch.no_grad()
def test_steps_match_eager(arch, family):
    model, tokens = build(family, 2, 128, 4, DEVICE), torch.randint(256, (2, 5), device=DEVICE)
    with recording() as launched:
        result = decode(model, ours(model, arch, kernels="auto", blas="none"), tokens)
    wide = in_float64(model)
    assert_accurate(result, decode(model, model, tokens), decode(wide, wide, tokens))
    assert sum(each["normalises"] for each in projections(launched)) >= 2 * 2


@sweep
@pytest.mark.skipif(ON_GPU, reason="downloads a model")
def test_generate_gives_eagers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.half).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Paris is", return_tensors="pt")
    settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**prompt, **settings, disable_compile=True)
    config = transformers.CompileConfig(
        backend="inductor_rocm", mode=None, options={"arch": "gfx1100"}, fullgraph=True
    )
    config._compile_all_devices = True  # transformers would compile only for a GPU
    with recording() as launched:
        tokens = model.generate(**prompt, **settings, compile_config=config)
    assert torch.equal(tokens, expected)
    assert len(projections(launched)) >= 4 * 2 * model.config.num_hidden_layers
