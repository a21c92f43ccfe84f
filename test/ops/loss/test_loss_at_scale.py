"""The memory of real heads, the library's part, and a real model's training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, on, ours
from loss_helpers import assert_steps_match, head_inputs, in_small_chunks, was_chunked
from test_loss import entropy, plain

import inductor_rocm

GIB = 2**30
sweep = pytest.mark.sweep


def capped(x, weight, labels):
    logits = (F.linear(x, weight) / 30).tanh() * 30
    return entropy(logits, labels), logits


@pytest.mark.parametrize(
    ("learns", "returns"),
    [(True, False), *(pytest.param(x, True, marks=sweep) for x in (False, True))],
)
def test_a_large_head_takes_little_memory(learns, returns):
    with torch.device("meta"):
        x = torch.empty(4, 4096, 4096, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(151936, 4096, dtype=torch.bfloat16, requires_grad=learns)
        labels = torch.zeros(4, 4096, dtype=torch.long)
    model = capped if returns else lambda *args: capped(*args)[0]
    report = inductor_rocm.explain(model, (x, weight, labels), backward=True, arch="RX 9070 XT")
    needed = 2 * x.nbytes + weight.nbytes * (1 + 3 * learns) + returns * labels.numel() * 151936 * 2
    assert report.peak_bytes - needed < (1.5 if returns else 0.5) * GIB  # one chunk, in place
    assert not report.library_calls
    assert any("chunks of" in note for note in report.notes)


@pytest.mark.parametrize("library_wins", [False, True])
def test_a_tuned_sum_of_gradients(library_wins, rig):
    rig.claimed_by_problem = lambda _, is_library: 1e-3 if is_library == library_wins else 2e-3
    with in_small_chunks():
        assert_steps_match(rig.compile(plain), plain, head_inputs(torch.float32, learn="w"))


@on(sweep=("gfx1100",))
def test_lora_on_a_real_model_follows_eagers_losses(arch, launches):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = "A wave has 32 lanes on a Radeon, and 64 on an Instinct. " * 4
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :64].to(DEVICE)
    adapters = peft.LoraConfig(
        r=8, target_modules=["q_proj", "v_proj"], layers_to_transform=[28, 29]
    )
    model = peft.get_peft_model(base, adapters, autocast_adapter_dtype=False).to(DEVICE).train()

    def losses(model, wrap):
        learning = [each for each in model.parameters() if each.requires_grad]
        optimizer, forward, found = torch.optim.AdamW(learning, lr=0.02), wrap(model), []
        for _ in range(3):
            loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return torch.tensor(found)

    exact = losses(copy.deepcopy(model).float(), lambda each: each)
    eager = losses(copy.deepcopy(model), lambda each: each)
    with in_small_chunks(32):
        result = losses(model, lambda each: ours(each, arch))
    assert was_chunked(launches)
    assert any(each.constants["THIN_RANK"] for each in launches.gemms)
    assert exact[0] - exact[-1] > 0.1
    assert (result - exact).abs().max() <= 2 * (eager - exact).abs().max() + 2**-7 * exact.max()
