"""`inductor-rocm explain hf:NAME`."""

import codecs
import dataclasses
import json
import math
import sys
from unittest import mock

import pytest
import torch

from inductor_rocm import cli
from inductor_rocm.errors import CannotExplain, CannotFetch
from inductor_rocm.heuristics.targets import GIB, find_target
from inductor_rocm.tools.named import configs, depth, explain, weights
from inductor_rocm.tools.named.explain import Question, answer

transformers = pytest.importorskip("transformers")

CARD = find_target("RX 7800 XT")
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 128, "num_hidden_layers": 4}
TINY = LLAMA_8B | SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}
MIXTRAL = TINY | {"model_type": "mixtral", "architectures": None, "num_local_experts": 8}
FLUX = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": 4,
    "num_single_layers": 4,
    "num_attention_heads": 1,
    "joint_attention_dim": 128,
}


def saved(folder, config, name="config.json"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    return f"hf:{folder}"


def unbuilt(config, **question):
    """All that is known of a model without building a kernel."""
    with mock.patch.object(explain._Model, "_from_some_layers"):
        return answer(Question(config, CARD, **question))


def test_the_least_times_of_an_8b_model_are_those_of_its_sizes():
    report = unbuilt(LLAMA_8B, weights="q4_k", tokens=4096)
    layers, head, cache = 32 * 218_103_808, 128256 * 4096, 2 * 32 * 1024 * 4096 * 2
    assert report.parameters == 8_030_261_248
    assert report.weight_bytes == pytest.approx(layers * 4.5 / 8 + 2 * head * 2, rel=1e-3)
    prefill, decode = report.phases
    attention = 32 * 4 * 4096 * 4096 * 4097 // 2
    assert prefill.flops == pytest.approx(2 * 4096 * layers + attention + 2 * head, rel=1e-4)
    assert decode.bytes_read == pytest.approx(layers * 4.5 / 8 + head * 2 + cache, rel=1e-3)
    assert (prefill.limit, decode.limit) == ("matrix rate", "bandwidth")
    assert decode.least_seconds == pytest.approx(decode.bytes_read / 624e9)


@pytest.mark.parametrize("weight_format", [None, "int4"])
def test_a_token_reads_only_its_own_experts(weight_format):
    prefill, decode = unbuilt(MIXTRAL, tokens=16, weights=weight_format).phases
    unused = 4 * 6 * 3 * 128 * 128 * (4.25 / 8 if weight_format else 2)
    cache, embeddings = 4 * 2 * 16 * 64 * 2, 15 * 128 * 2
    assert prefill.bytes_read - decode.bytes_read == pytest.approx(
        unused - cache + embeddings, rel=1e-3
    )


@pytest.mark.parametrize(
    ("config", "calls"),
    [
        ({"model_type": "gpt2", "n_layer": 1}, ["1,024 tokens", "1 token, with a cache of 1,024"]),
        ({"model_type": "roberta", "num_hidden_layers": 1}, ["512 tokens"]),
        ({"model_type": "vit", "num_hidden_layers": 1}, ["an image of 224x224"]),
        (
            {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
            ["3,000 frames of audio", "1 token, with a cache of 448"],
        ),
        (FLUX, ["4,096 tokens of a latent, and 512 of text"]),
        ({"_class_name": "AutoencoderKL"}, ["a latent of 64x64"]),
    ],
)
def test_each_kind_of_model_gets_its_own_inputs(config, calls):
    if "_class_name" in config:
        pytest.importorskip("diffusers")
    phases = unbuilt(config).phases
    assert [phase.description for phase in phases] == calls
    assert all(phase.flops and phase.bytes_read for phase in phases)


def test_each_kind_of_layer_is_built():
    def layer(width, window=None):
        linear = torch.nn.Linear(width, width, device="meta")
        linear.window = window
        return linear

    layers = [layer(1), layer(2), layer(2), layer(2, 64), layer(2), layer(2, 64), layer(3)]
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})
    (stack,) = depth.find_stacks(model)
    assert (stack.kept, stack.others) == ([0, 1, 2, 3, 6], {1: 1, 3: 1})
    with depth.shortened(model, [stack]):
        assert len(model.layers) == 5
    assert list(model.layers) == layers


@pytest.mark.parametrize(
    ("config", "index"),
    [
        (TINY, 1),
        pytest.param(TINY, 0, marks=pytest.mark.sweep),
        pytest.param(MIXTRAL, 0, marks=pytest.mark.sweep),
        pytest.param(FLUX, 0, marks=pytest.mark.sweep),
    ],
)
def test_a_few_layers_give_the_figures_of_all(config, index):
    # With tuning off there are library calls to count, and fewer kernels to build.
    question = Question(config, CARD, tokens=16, options={"tune": "off"})
    few, whole = (
        explain._Model(dataclasses.replace(question, all_layers=each)).phase(index).report
        for each in (False, True)
    )
    assert any("were built, and the rest are counted" in note for note in few.notes)
    assert sorted(x.op for x in few.library_calls) == sorted(x.op for x in whole.library_calls)
    assert few.launches == pytest.approx(whole.launches, rel=0.05)
    assert few.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.05)


@pytest.mark.sweep
def test_a_norm_that_the_next_layer_reads_again_is_counted_with_its_own():
    """GLM-4 normalises what it adds to the residual, and the next layer's launches redo that."""
    glm = TINY | {"model_type": "glm4", "architectures": None, "head_dim": 32, "pad_token_id": 0}
    few, whole = (
        explain._Model(Question(glm, CARD, tokens=16, all_layers=each)).phase(1).report.launches
        for each in (False, True)
    )
    assert few == whole


@pytest.mark.sweep
def test_the_command_on_an_8b_model(tmp_path, capsys):
    flags = "--arch", "RX 7800 XT", "--tokens", "16k", "--batch", "2", "--json"
    assert cli.main(["explain", saved(tmp_path, LLAMA_8B), "--weights", "Q4-K", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    prefill, decode = report["phases"]
    assert report["fits"]
    assert decode["peak_bytes"] == pytest.approx(report["weight_bytes"] + 4 * GIB, rel=0.01)
    assert prefill["peak_bytes"] > decode["peak_bytes"]
    for phase in (prefill, decode):
        assert 32 * 5 < phase["launches"] < 32 * 20
        assert not phase["library_calls"]
        assert any("packed" in (kernel["template"] or "") for kernel in phase["kernels"])


def test_a_repositorys_own_code_is_never_run(tmp_path, capsys):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}}
    name = saved(tmp_path, {"model_type": "theirs", **code})
    assert cli.main(["explain", name, "--arch", "gfx1101"]) == 1
    assert "never runs a repository's own code" in capsys.readouterr().err
    kernels = {"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}
    model = explain._Model(Question(TINY | code | kernels, CARD, tokens=8)).module
    assert model.config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_and_name_it(encoding, tmp_path):
    text = json.dumps(TINY, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(codecs.encode(text, encoding))
    for name in (f"hf:{tmp_path}", f'HF:"{tmp_path}/" ', f"hf:{tmp_path / 'config.json'}"):
        assert configs.is_named(name)
        assert configs.read(name) == (TINY, None)


def test_an_infinity_as_transformers_saves_it(tmp_path):
    transformers.Mamba2Config(time_step_limit=(0.0, math.inf)).save_pretrained(tmp_path)
    assert configs.read(f"hf:{tmp_path}")[0]["time_step_limit"] == [0.0, math.inf]


def test_a_pipeline_stands_for_its_denoiser(tmp_path):
    saved(tmp_path, FLUX, "transformer/config.json")
    name = saved(tmp_path, {"_class_name": "FluxPipeline", "transformer": []}, "model_index.json")
    assert configs.read(name) == (FLUX, "transformer")


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("hf:owner/model", ("owner/model", "config.json", None)),
        ("hf://owner/model/vae", ("owner/model", "vae/config.json", None)),
        ("hf:https://hub.example/owner/model/tree/v2", ("owner/model", "config.json", "v2")),
    ],
)
def test_only_the_config_is_fetched(name, asked, tmp_path):
    saved(tmp_path, TINY)
    with mock.patch(
        "huggingface_hub.hf_hub_download", return_value=tmp_path / "config.json"
    ) as get:
        assert configs.read(name) == (TINY, None)
    get.assert_called_once_with(*asked[:2], revision=asked[2])


def test_without_a_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CannotFetch, match=r"the hub cannot be reached.*or name a folder"):
        configs.read("hf:nobody/nothing")


@pytest.mark.parametrize(
    ("config", "flags", "status", "words"),
    [
        ('{"model_type": ', [], 2, "is not valid JSON"),
        ("[]", [], 2, "holds no JSON object"),
        (None, [], 1, "has no config.json"),
        ({"peft_type": "LORA"}, [], 1, "has neither transformers' `model_type`"),
        (TINY | {"hidden_size": "wide"}, [], 1, "transformers cannot build a model of type llama"),
        (TINY, ["--weights", "Q4_K_M"], 2, "Most of it is `--weights q4_k`"),
        (TINY, ["--weights", "nff4"], 2, "did you mean 'nf4'?"),
        (TINY, ["--backward"], 2, "covers inference"),
        (FLUX, [], 1, "Run `pip install diffusers`"),
    ],
)
def test_a_mistake_is_named(config, flags, status, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    if config is not None:
        (tmp_path / "config.json").write_text(config if type(config) is str else json.dumps(config))
    assert cli.main(["explain", f"hf:{tmp_path}", "--arch", "gfx1101", *flags]) == status
    assert words in capsys.readouterr().err


def test_a_model_that_would_take_hours_is_refused(monkeypatch):
    monkeypatch.setattr("inductor_rocm.compat.work._MOST_OPS", 50)
    with pytest.raises(CannotExplain, match="Give fewer --tokens"):
        unbuilt(TINY)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "gptq", "bits": 8}, "gptq-int8"),
        ({"quant_method": "gptq", "bits": 3}, None),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, "nf4"),
        ({"quant_method": "fp8"}, "fp8-blocks"),
        ({"quant_method": "hqq"}, None),
    ],
)
def test_a_quantised_models_config_chooses_the_format(settings, expected):
    name, (note,) = weights.format_of({"quantization_config": settings})
    assert name == expected
    assert settings["quant_method"] in note
