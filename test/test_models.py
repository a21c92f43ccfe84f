"""Whole models against eager."""

import pytest
import torch
from harness import (
    DEVICE,
    FAMILIES,
    ON_GPU,
    ROOT,
    assert_accurate,
    assert_trains_like_eager,
    in_float64,
    needs_matrix_cores,
    on,
    ours,
    python,
    randn,
)

import inductor_rocm
from inductor_rocm.testing.models import TransformerBlock

SENTENCE = "A compiler should never change the answer."


def check_block(arch, dtype, launches):
    block = TransformerBlock(64, heads=2).to(DEVICE, dtype)
    assert_trains_like_eager(ours(block, arch), block, randn(2, 24, 64, dtype=dtype))
    assert len(launches.gemms) == 3 * 4  # four layers, and two more for each in the backward pass
    assert sum((each.template or "").startswith("attention") for each in launches) == 3
    if not ON_GPU and dtype != torch.float32:
        assert all(gemm.matrix_instructions for gemm in launches.gemms)


@on("gfx1100", "gfx942", sweep=["gfx1151", "gfx1201", "gfx90a", "gfx950"])
@needs_matrix_cores
def test_a_transformer_block_trains(arch, launches, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_CHECK_BARRIERS", "1")
    check_block(arch, torch.float16, launches)


@on(sweep=FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@needs_matrix_cores
def test_a_transformer_block_trains_in_other_dtypes(arch, dtype, launches):
    check_block(arch, dtype, launches)


def load(auto_class, name, offline_config):
    """Return the model and a sentence's tokens. Without a network, a GPU gets random weights."""
    import transformers

    try:
        model = auto_class.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    except OSError:
        if not ON_GPU:
            raise
        model, tokens = (
            auto_class.from_config(offline_config),
            {"input_ids": torch.randint(999, (1, 9))},
        )
    return model.eval().to(DEVICE), {key: value.to(DEVICE) for key, value in tokens.items()}


def check_pretrained(model, tokens, output, arch, launches):
    from transformers.pytorch_utils import Conv1D

    with torch.no_grad():
        result = ours(model, arch, fullgraph=False)(**tokens)[output]
        assert_accurate(result, model(**tokens)[output], in_float64(model)(**tokens)[output])
    linear_layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    products = [1 + g.constants["SIBLINGS"] for g in launches.gemms if not g.constants["BATCHED"]]
    assert sum(products) == len(linear_layers)
    assert [launch.template for launch in launches].count("attention") == 6
    if not ON_GPU:
        report = inductor_rocm.explain(model, (), tokens, arch=arch)
        assert "attention" in [kernel.template for kernel in report.kernels]
        assert not [call for call in report.library_calls if "attention" in call.op]
        assert not report.notes


@on("gfx1101", sweep=["gfx942"])
def test_minilm(arch, launches):
    from transformers import AutoModel, BertConfig

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model, tokens = load(AutoModel, "sentence-transformers/all-MiniLM-L6-v2", BertConfig(**sizes))
    check_pretrained(model, tokens, "last_hidden_state", arch, launches)


@on(sweep=["gfx942", "gfx1101"])
def test_distilgpt2(arch, launches):
    from transformers import AutoModelForCausalLM, GPT2Config

    model, tokens = load(AutoModelForCausalLM, "distilbert/distilgpt2", GPT2Config(n_layer=6))
    check_pretrained(model, tokens, "logits", arch, launches)


@pytest.mark.sweep
def test_the_example():
    assert "matches eager" in python(ROOT / "examples" / "sentence_similarity.py").stdout
