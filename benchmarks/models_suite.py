"""The models that `models.py` times. They have their real shapes, and random weights and inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import transformers
from models_experts import IMPLEMENTATIONS, gpt_oss, qwen3_moe
from models_quantised import quantised
from models_training import with_adapters
from torch import nn

T = TypeVar("T", nn.Module, torch.Tensor)


@dataclass(frozen=True)
class Setup:
    dtype: torch.dtype
    layers: int | None = None  # the most that a transformer has
    is_reference: bool = False  # the same rounded weights and inputs, but computed in fp32

    def cast(self, value: T) -> T:
        return value.to(self.dtype).float() if self.is_reference else value.to(self.dtype)

    def depth(self, full: int) -> int:
        return min(full, self.layers or full)


@dataclass(frozen=True)
class Workload:
    """`run(model)` does one step, with `model` or a compiled copy, and returns what is checked."""

    model: nn.Module
    run: Callable[[Callable[..., Any]], list[torch.Tensor]]
    rewind: Callable[[], None] = field(default=lambda: None)  # undoes what steps have changed
    read_bytes: int = 0  # in decoding: the weights that a step needs, and the filled cache


def _inference(
    model: nn.Module, *args: Any, pick: Callable[[Any], torch.Tensor] = lambda x: x, **kwargs: Any
) -> Workload:
    return Workload(model.eval(), torch.no_grad()(lambda each: [pick(each(*args, **kwargs))]))


def _llama(setup: Setup) -> nn.Module:
    """Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=setup.depth(16),
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return setup.cast(transformers.LlamaForCausalLM(config)).eval()


def llama_prefill(setup: Setup) -> Workload:
    """A prompt of 2,048 tokens fills a new cache."""
    tokens = torch.randint(128256, (1, 2048))
    return _inference(_llama(setup), tokens, logits_to_keep=1, pick=lambda out: out.logits)


def llama_decode(setup: Setup) -> Workload:
    """One token, with a static cache for 2,048 that is half full."""
    return _decoding(_llama(setup), lambda out: out.logits, logits_to_keep=1)


def _decoding(model: nn.Module, pick: Callable[[Any], torch.Tensor], **for_prompt: Any) -> Workload:
    prompt, token = torch.randint(model.config.vocab_size, (1, 1024)), torch.tensor([[7]])
    cache = transformers.StaticCache(model.config, max_cache_len=2048)
    with torch.no_grad():
        model(prompt, past_key_values=cache, **for_prompt)

    # Each step moves a sliding window along.
    windows = [x for each in cache.layers if each.is_sliding for x in (each.keys, each.values)]
    at_first = [each.clone() for each in windows]

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(prompt.size(1))
        for window, kept in zip(windows, at_first, strict=True):
            window.copy_(kept)

    step = _inference(model, token, past_key_values=cache, pick=pick)

    def run(each: Callable[..., Any]) -> list[torch.Tensor]:
        for layer in cache.layers:  # a sliding one counts on the host too, and would recompile
            layer.cumulative_length_int = prompt.size(1)
        return step.run(each)

    looked_up = model.get_input_embeddings().weight
    stored = {*model.parameters()} - {looked_up}
    stored |= {head.weight} if (head := model.get_output_embeddings()) else set()
    filled = [x[:, :, : prompt.size(1)] for each in cache.layers for x in (each.keys, each.values)]
    return Workload(model, run, rewind, sum(x.nbytes for x in (*stored, *filled)))


def llama8b_decode(setup: Setup, weights: str | None = None) -> Workload:
    """The same step through four layers of Llama 3 8B, with no head."""
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=setup.depth(4),
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    model = setup.cast(transformers.LlamaModel(config)).eval()
    return _decoding(quantised(model, weights, setup.dtype), lambda out: out.last_hidden_state)


def experts_step(setup: Setup, make: Callable[..., nn.Module], way: str, step: str) -> Workload:
    """One token with a static cache, a prefill of 2,048 tokens, or their gradients."""
    model, tokens = setup.cast(make(setup.depth(2), way)).eval(), torch.randint(1024, (1, 2048))
    if step == "decode":
        for name, bias in model.named_parameters():
            if name.endswith("router.bias"):  # or rounding could send the one token elsewhere
                bias.data[model.config.num_experts_per_tok :] = -16
        model.set_experts_implementation("grouped_mm")  # the prompt's copies would not fit
        work = _decoding(model, lambda out: out.last_hidden_state)
        model.set_experts_implementation(way)
        return replace(work, read_bytes=0)
    if step == "prefill":
        return _inference(model, tokens, use_cache=False, pick=lambda out: out.last_hidden_state)

    def run(each: Callable[..., Any]) -> list[torch.Tensor]:
        loss = each(tokens, use_cache=False).last_hidden_state.float().sin().mean()
        return [*torch.autograd.grad(loss, [*model.layers.parameters()])]

    return Workload(model.train(), run)


def flux_block(setup: Setup, weights: str) -> Workload:
    """One of Flux's double blocks, for an image of 1024x1024 and a prompt of 512 tokens."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    model = quantised(setup.cast(FluxTransformerBlock(3072, 24, 128)), weights, setup.dtype)
    inputs = (
        setup.cast(torch.randn(size)) for size in ((1, 4096, 3072), (1, 512, 3072), (1, 3072))
    )
    angles = torch.rand(4608, 64).repeat_interleave(2, 1) * 6
    return _inference(model, *inputs, (angles.cos(), angles.sin()), pick=lambda out: out[1])


def bert(setup: Setup) -> Workload:
    """BERT base on 16 texts, of 192 to 384 tokens and padded."""
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=setup.depth(12)))
    tokens, mask = (
        torch.randint(30522, (16, 384)),
        torch.arange(384) < torch.randint(192, 385, (16, 1)),
    )
    return _inference(
        setup.cast(model),
        tokens,
        attention_mask=mask.long(),
        pick=lambda out: out.last_hidden_state,
    )


def vit(setup: Setup) -> Workload:
    """ViT-B/16 on 32 images of 224x224."""
    config = transformers.ViTConfig(num_hidden_layers=setup.depth(12), num_labels=1000)
    model, images = transformers.ViTForImageClassification(config), torch.randn(32, 3, 224, 224)
    return _inference(setup.cast(model), setup.cast(images), pick=lambda out: out.logits)


def gpt2_train(setup: Setup) -> Workload:
    """GPT-2 on 4 texts of 1,024 tokens: forward under autocast, backward, and fused AdamW."""
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}  # so that gradients compare
    config = transformers.GPT2Config(n_layer=setup.depth(12), use_cache=False, **no_dropout)
    model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.randint(50257, (4, 1024))
    # A rate of 0 is the same work, and leaves every compiler the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True, capturable=tokens.is_cuda)

    def run(each: Callable[..., Any]) -> list[torch.Tensor]:
        mixed = {"enabled": not setup.is_reference, "cache_enabled": False}
        with torch.autocast(tokens.device.type, setup.dtype, **mixed):
            loss = each(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        gradients = [parameter.grad for parameter in model.parameters()]
        optimizer.zero_grad()
        return gradients

    return Workload(model, run)


def _training(setup: Setup, model: nn.Module, **inputs: Any) -> Workload:
    """Forward under autocast and backward, with no optimizer. The model computes its own loss."""
    learning = [each for each in model.parameters() if each.requires_grad]

    def run(each: Callable[..., Any]) -> list[torch.Tensor]:
        mixed = {"enabled": not setup.is_reference, "cache_enabled": False}
        with torch.autocast(learning[0].device.type, setup.dtype, **mixed):
            loss = each(**inputs).loss
        return [*torch.autograd.grad(loss, learning)]

    return Workload(model, run)


def lora_train(setup: Setup) -> Workload:
    """Llama 3.2 1B with adapters of rank 16 and gradient checkpointing, on 4 texts of 2,048."""
    tokens = torch.randint(128256, (4, 2048))
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return _training(setup, with_adapters(_llama(setup)), **inputs)


def resnet_train(setup: Setup) -> Workload:
    """ResNet-50 on 64 images of 224x224, in channels-last."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for name, scale in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):  # the last of each residual branch
            nn.init.constant_(scale, 0.1)  # at 1, rounding alone changes the gradients entirely
    model, images = (
        each.to(memory_format=torch.channels_last) for each in (model, torch.randn(64, 3, 224, 224))
    )
    return _training(setup, model.train(), pixel_values=images, labels=torch.randint(1000, (64,)))


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_norm_and_conv(before, after), *_norm_and_conv(after, after))
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.body(x)


class _PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = self.norm(x).flatten(2).mT[:, None]
        mixed = F.scaled_dot_product_attention(self.q(pixels), self.k(pixels), self.v(pixels))
        return x + self.out(mixed[:, 0]).mT.reshape(x.shape)


def _norm_and_conv(before: int, after: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, before, eps=1e-6), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)]


def vae_decoder(setup: Setup) -> Workload:
    """Stable Diffusion's decoder, for one image of 512x512."""
    layers = [nn.Conv2d(4, 512, 3, padding=1), _Residual(512, 512), _PixelAttention(512)]
    layers.append(_Residual(512, 512))
    for before, after in itertools.pairwise((512, 512, 512, 256, 128)):
        layers += [_Residual(before, after), _Residual(after, after), _Residual(after, after)]
        if after != 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
    model = nn.Sequential(*layers, *_norm_and_conv(128, 3))
    return _inference(setup.cast(model), setup.cast(torch.randn(1, 4, 64, 64)))


def _mlp(*sizes: int) -> nn.Sequential:
    pairs = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*pairs))


class _Dlrm(nn.Module):
    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        self.bottom = _mlp(13, 512, 256, 128)
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, 128, mode="sum") for _ in range(tables))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.05)
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = _mlp(128 + self.pairs.size(1), 1024, 1024, 512, 256, 1)[:-1]

    def forward(self, dense: torch.Tensor, features: list[list[torch.Tensor]]) -> torch.Tensor:
        x = self.bottom(dense)
        pooled = [table(*feature) for table, feature in zip(self.tables, features, strict=True)]
        vectors = torch.stack([x, *pooled], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], dim=1))


def dlrm(setup: Setup) -> Workload:
    """26 tables of 200,000 x 128, on a batch of 2,048 with 20 rows to a bag."""
    tables, rows, batch, bag = 26, 200_000, 2048, 20
    features = [
        [torch.randint(rows, (batch * bag,)), torch.arange(batch) * bag] for _ in range(tables)
    ]
    return _inference(setup.cast(_Dlrm(tables, rows)), setup.cast(torch.randn(batch, 13)), features)


SUITE: dict[str, Callable[[Setup], Workload]] = {
    each.__name__.replace("_", "-"): each
    for each in (
        llama_prefill,
        llama_decode,
        bert,
        vit,
        gpt2_train,
        lora_train,
        resnet_train,
        vae_decoder,
        dlrm,
        llama8b_decode,
    )
}
SUITE |= {
    f"llama8b-decode-{name}": functools.partial(llama8b_decode, weights=name)
    for name in ("int4", "q4_k")
}
SUITE |= {
    f"flux-block-{name}": functools.partial(flux_block, weights=name) for name in ("q4_k", "fp8")
}
SUITE |= {
    f"{name}-{step}-{way}": functools.partial(experts_step, make=make, way=way, step=step)
    for name, make, steps in (
        ("qwen3-moe", qwen3_moe, ("decode", "prefill", "train")),
        ("gpt-oss-mxfp4", gpt_oss, ("decode", "prefill")),
    )
    for step in steps
    for way in IMPLEMENTATIONS[: 2 if step == "decode" else 1]
}


def build(name: str, setup: Setup, device: str) -> Workload:
    torch.manual_seed(0)
    with torch.device(device):
        return SUITE[name](setup)
