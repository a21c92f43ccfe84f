"""transformers' mixtures of experts, in both of its implementations."""

import pytest
import torch
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    in_float64,
    needs_clang,
    on,
    ours,
    randn,
    training_step,
)
from test_grouped import experts_launches

import inductor_rocm

transformers = pytest.importorskip("transformers")
sweep = pytest.mark.sweep

FAMILIES = {
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 24},
    "GptOss": {"num_local_experts": 6},
    "Mixtral": {"num_local_experts": 6},
    "Qwen2Moe": {
        "num_experts": 6,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
    "Olmoe": {"num_experts": 6},
    "DeepseekV3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 24,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    },
}


class Block(torch.nn.Module):
    """The expert block of a layer, with weights that make no two scores nearly equal."""

    def __init__(self, family, implementation, dtype):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 24, "num_experts_per_tok": 2}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            pad_token_id=0,
            bos_token_id=0,
            eos_token_id=0,
            **sizes | FAMILIES[family],
        )
        model = transformers.AutoModel.from_config(config, experts_implementation=implementation)
        self.mlp = model.layers[0].mlp
        for parameter in self.mlp.parameters():
            torch.nn.init.normal_(parameter, std=0.25)
        self.to(DEVICE, dtype)

    def forward(self, x):
        result = self.mlp(x)
        return result[0] if isinstance(result, tuple) else result


def in_float64_by_a_loop(block):
    wide = in_float64(block)
    wide.mlp.experts.config._experts_implementation = "eager"
    return wide


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    ("family", "implementation", "dtype"),
    [
        pytest.param(family, way, dtype, marks=[sweep] * ((at, way, dtype) not in kept))
        for kept in [[(0, "batched_mm", torch.half), (1, "grouped_mm", torch.bfloat16)]]
        for at, family in enumerate(FAMILIES)
        for way in ("grouped_mm", "batched_mm")
        for dtype in (torch.half, torch.bfloat16)
    ],
    ids=str,
)
@torch.no_grad()
def test_a_block_matches_eager(arch, family, implementation, dtype, launches):
    block, x = Block(family, implementation, dtype), randn(1, 5, 32, dtype=dtype)
    assert_accurate(ours(block, arch)(x), block(x), in_float64_by_a_loop(block)(x.double()))
    assert [each.constants["GATED"] for each in experts_launches(launches)] == [1, 0]
    if arch:
        assert not inductor_rocm.explain(block, (x,), arch=arch, kernels="triton").library_calls


@on(sweep=("gfx1100", "gfx942"))
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_gradients(arch, family, launches):
    block = Block(family, "grouped_mm", torch.bfloat16)
    x, upstream = randn(1, 9, 32).bfloat16().requires_grad_(), randn(1, 9, 32).bfloat16()
    wide = in_float64_by_a_loop(block)
    assert_accurate(
        *(
            training_step(each, block.parameters(), x, upstream)
            for each in (ours(block, arch), block)
        ),
        training_step(wide, wide.parameters(), in_float64(x), upstream),
    )
    assert len(experts_launches(launches)) == 2 * 3


@on(sweep=("gfx1100",))
@pytest.mark.skipif(ON_GPU, reason="downloads a model")
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@torch.no_grad()
def test_the_first_layers_of_a_real_model(arch, implementation, launches):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    settings = {"num_hidden_layers": 2, "experts_implementation": implementation}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16, **settings).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)("Paris is", return_tensors="pt")

    def last_state(each):
        return each(tokens.input_ids, use_cache=False).last_hidden_state

    result, eager = last_state(ours(model, arch)), last_state(model)
    model.double().set_experts_implementation("eager")
    assert_accurate(result, eager, last_state(model))
    assert len(experts_launches(launches)) == 2 * 2


@sweep
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201", "gfx942", "gfx950"])
@pytest.mark.parametrize(("tokens", "implementation"), [(1, "batched_mm"), (2048, "grouped_mm")])
def test_no_kernel_of_a_large_block_spills(arch, tokens, implementation):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = transformers.Qwen3MoeConfig(experts_implementation=implementation)
    with torch.device("meta"):
        block, x = (
            Qwen3MoeSparseMoeBlock(config).bfloat16(),
            torch.empty(1, tokens, 2048).bfloat16(),
        )
    report = inductor_rocm.explain(block, (x,), arch=arch)
    assert [each.template for each in report.kernels].count("experts_gemm") == 2
    assert not any(each.spills for each in report.kernels)
    assert not report.library_calls


@needs_clang
def test_the_sum_over_eight_experts_takes_no_launch_of_its_own():
    def block(x, weights, scores):
        best, ids = scores.topk(8)
        results = (weights[ids] @ x)[..., 0] * (best / best.sum())[:, None]
        return torch.rms_norm(results.sum(0), [256])

    with torch.device("meta"):
        args = torch.empty(8, 64, 1), torch.empty(32, 256, 64), torch.empty(32)
    report = inductor_rocm.explain(block, args, arch="gfx1100")
    assert [each.template for each in report.kernels] == [None, "experts_gemm", None]
