"""examples/gguf_chat.py, as a user runs it."""

import runpy
import struct
import sys

import pytest
import torch
from harness import ROOT
from hip_helpers import recording
from packed_helpers import packed_launches

transformers = pytest.importorskip("transformers", minversion="5")
gguf = pytest.importorskip("gguf")
from gguf_files import write_gguf  # noqa: E402

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*arguments):
        torch.compiler.reset()
        monkeypatch.setattr(sys, "argv", ["gguf_chat.py", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / "gguf_chat.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """One layer with random weights, and a token for each byte."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    bytewise = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="<s>"
    )
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config = transformers.LlamaConfig(
        vocab_size=len(tokens), num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("gguf") / "tiny model.gguf"
    write_gguf(path, model := transformers.LlamaForCausalLM(config), tokenizer)
    return path, model


def test_the_loaded_model_is_the_one_that_was_written(tiny):
    path, model = tiny
    loaded = runpy.run_path(str(ROOT / "examples" / "gguf_chat.py"))["load"](path, "cpu")
    tokens = torch.randint(258, (1, 9))
    logits, expected = loaded(tokens).logits.flatten().float(), model(tokens).logits.flatten()
    assert torch.cosine_similarity(logits, expected, dim=0) > 0.9  # 4 bits lose the rest


def test_it_gives_eagers_tokens_and_reads_every_block_as_stored(chat, tiny):
    with recording() as launched:
        assert "match eager's" in chat(tiny[0], "hi", "--tokens", 3, "--check")
    matmuls = sum(1 + each["siblings"] for each in packed_launches(launched))
    assert matmuls >= 8 * 4  # for the prompt's first token, and three more


@pytest.mark.parametrize("kept", [0, 3, 30, 0.1, 0.5, -1])
def test_a_truncated_file(chat, tiny, tmp_path, kept):
    content = tiny[0].read_bytes().rstrip(b"\0")
    (path := tmp_path / "cut.gguf").write_bytes(
        content[: kept if isinstance(kept, int) else int(kept * len(content))]
    )
    with pytest.raises(
        SystemExit, match=r"cut\.gguf: it is cut short or damaged\. Download it again"
    ):
        chat(path)


@pytest.mark.parametrize(
    ("number", "words"), [(250, "unknown block type"), (16, "'IQ2_XXS'.*Q4_K")]
)
def test_a_block_type_that_is_not_known(chat, tmp_path, number, words):
    writer = gguf.GGUFWriter(path := tmp_path / "new.gguf", "llama")
    writer.add_tensor(
        "w", torch.zeros(2, 66).byte().numpy(), raw_dtype=gguf.GGMLQuantizationType(16)
    )
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<QI", 2, 16), struct.pack("<QI", 2, number))
    )
    with pytest.raises(SystemExit, match=words):
        chat(path)


def test_other_files(chat, tmp_path):
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html> Not found")
    for name, words in (
        ("page.gguf", "not a GGUF file"),
        ("none.gguf", "No such file"),
        ("", "directory"),
    ):
        with pytest.raises(SystemExit, match=words):
            chat(tmp_path / name)


@pytest.mark.sweep
def test_a_real_model_answers(chat, tmp_path):
    model, tokenizer = (
        kind.from_pretrained(NAME)
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    write_gguf(path := tmp_path / "smollm2.gguf", model, tokenizer)
    answer = chat(path, "The capital of France is", "--raw", "--tokens", 6, "--check")
    assert "Paris" in answer
    assert "match eager's" in answer
