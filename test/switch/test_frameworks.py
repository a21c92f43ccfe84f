"""The recipes' scripts, which never name us, run on the emulator under the variable alone."""

import re
import runpy
from pathlib import Path

import pytest
import tiny_models
import torch
from harness import DEVICE, ROOT, needs_gpu, on, python

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples" / "frameworks"
SWITCHED_ON = {
    "INDUCTOR_ROCM_ENABLE": "1",
    "INDUCTOR_ROCM_ARCH": "RX 7800 XT",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
}
LINE = "inductor_rocm is switched on, and compiles for an emulated gfx1101"


def watch(folder, expression, script, *arguments):
    """Return the expression's value in eager and compiled, and the compiled run's launches."""
    out = folder / "watched.pt"
    command = HERE / "watching.py", out, expression, EXAMPLES / script, *arguments
    assert python(*command, env=SWITCHED_ON, cwd=folder).stderr.count(LINE) == 1
    (eager, none), (compiled, launches) = torch.load(out, weights_only=False).values()
    assert not none
    return eager, compiled, launches


def count(launches, pattern):
    return sum(bool(re.search(pattern, name)) for name, _ in launches)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_a_script_knows_nothing_of_us(script):
    assert "rocm" not in script.read_text().split('"""', 2)[2].lower()


def test_generate(tmp_path):
    model = tiny_models.llama(tmp_path / "model", layers=1)
    expression = "result.sequences, torch.stack(result.logits)"
    eager, ours, launches = watch(tmp_path, expression, "generate.py", model, "w1 w2 w3", 3)
    assert torch.equal(ours[0], eager[0])
    torch.testing.assert_close(ours[1], eager[1])
    assert count(launches, "_tem_.*attention") >= 2  # transformers does not compile the prefill
    assert count(launches, "gemm|_tem_.*mm") >= 2 * 5


@pytest.mark.sweep
@on("gfx1101")
def test_generate_with_the_backend_named(arch, launches, tmp_path):
    import transformers

    folder = tiny_models.llama(tmp_path, layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    options = {"mode": "reduce-overhead", "tune": "off", "kernels": "triton", "arch": arch}
    config = transformers.CompileConfig(backend="inductor_rocm", mode=None, options=options)
    config._compile_all_devices = True
    prompt = {"input_ids": torch.tensor([[4, 5, 6]], device=DEVICE), "max_new_tokens": 3}
    tokens = model.generate(**prompt, cache_implementation="static", compile_config=config)
    assert launches.gemms
    assert torch.equal(tokens, model.generate(**prompt))


@pytest.mark.sweep
def test_trainer_with_lora_and_checkpointing(tmp_path):
    pytest.importorskip("peft")
    model = tiny_models.llama(tmp_path / "model", layers=2)
    (tmp_path / "lines.txt").write_text("w1 w2 w3 w4 w5 w6 w7 w8\n\nw9 w8 w7 w6 w5\n")
    expression = (
        "[(log['loss'], log['grad_norm']) for log in trainer.state.log_history[:-1]], "
        "[x.detach() for name, x in model.named_parameters() if 'lora_B' in name], "
        "torch._dynamo.utils.counters['graph_break']"
    )
    eager, ours, launches = watch(tmp_path, expression, "finetune.py", model, "lines.txt", "out")
    torch.testing.assert_close(torch.tensor(ours[0]), torch.tensor(eager[0]))
    torch.testing.assert_close(ours[1], eager[1])
    assert all(weight.any() for weight in ours[1])
    assert not ours[2]
    steps, layers = 2, 2  # each runs forward twice, and its backward pass is two kernels
    assert count(launches, "_tem_.*attention_backward") >= steps * layers * 2
    assert count(launches, "_tem_.*attention") >= steps * layers * 4


@pytest.mark.sweep
def test_a_pipeline_with_a_gguf_transformer(tmp_path):
    pytest.importorskip("gguf")
    pytest.importorskip("diffusers")
    arguments = *tiny_models.flux(tmp_path), "w1 w2", 16
    expression = "torch.tensor(list(image.tobytes())).float()"
    eager, ours, launches = watch(tmp_path, expression, "gguf_image.py", *arguments)
    assert eager.std() > 20
    assert (ours - eager).abs().mean() < 2  # of 255, which is one rounding of bf16
    assert count(launches, "_tem_.*attention") >= 4 * 2
    assert count(launches, "packed") >= 4 * 8


@pytest.mark.sweep
def test_two_ranks_train_as_one_process_does(tmp_path):
    ways, example = ("ddp", "fsdp", "tensor"), EXAMPLES / "ranks.py"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", HERE / "two_ranks.py", example, tmp_path, *ways
    assert python(*command, env=SWITCHED_ON).stderr.count(LINE) == 2
    train = runpy.run_path(str(example))["train"]
    train.__globals__["DEVICE"] = "cpu"
    with torch.compiler.set_stance("force_eager"):
        model, losses = train("alone")
    assert losses[-1] < 0.99 * losses[0]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for way in ways:
        mean = torch.tensor([rank[way][1] for rank in ranks]).mean(0)
        torch.testing.assert_close(mean, torch.tensor(losses))
        for weights, _, launches in (rank[way] for rank in ranks):
            torch.testing.assert_close(weights, [each.detach() for each in model.parameters()])
            assert count(launches, "_tem_.*attention_backward") >= 3 * 2 * 2, way
            assert count(launches, "_tem_.*mm") >= 3 * 2 * 6, way


@needs_gpu
def test_a_package_runs_without_us(tmp_path):
    script, package = EXAMPLES / "package.py", tmp_path / "block.pt2"
    switched_on = {"INDUCTOR_ROCM_ENABLE": "1", "INDUCTOR_ROCM_KERNELS": "triton"}
    python(script, "build", package, env=switched_on)
    assert set(re.findall(rb"TEMPLATE : tl.constexpr = '(\w+)'", package.read_bytes())) == {
        b"gemm",
        b"attention",
    }
    code = (
        f"import runpy, sys; sys.modules['inductor_rocm'] = None; runpy.run_path({str(script)!r})"
    )
    error = re.search(r"by (\S+)\.", python("-c", code, "run", package).stdout)[1]
    assert float(error) < 2 * torch.finfo(torch.half).eps
