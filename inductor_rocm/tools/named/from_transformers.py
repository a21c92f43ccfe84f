"""A model of transformers from its config: prefill and decoding, or an encoder's one pass."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from inductor_rocm.errors import CannotExplain
from inductor_rocm.tools.named.configs import Config, require
from inductor_rocm.tools.named.subject import (
    Call,
    Rehearsal,
    Request,
    Subject,
    needs_own_code,
    refusal,
    rehearse,
)

_USUAL_TOKENS = 2048
_SAMPLES_PER_TOKEN = 320  # of audio, in wav2vec 2.0 and its kin
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def subject(settings: Config, request: Request) -> Subject:
    model = _build(settings, request.dtype)
    text = model.config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "n_positions", None)
    # RoBERTa's two spare positions do not count.
    usual = min(_USUAL_TOKENS, limit // 8 * 8 or limit) if limit and limit > 0 else _USUAL_TOKENS
    request = request._replace(tokens=request.tokens or usual)
    try:
        found = _generation(model, request) if _generates(model) else _one_pass(model, request)
        calls = list(found)
    except Exception as error:
        raise refusal(model, error) from error
    notes = ["Only its text is explained, but all its weights count towards the memory."]
    is_text_of_more = _generates(model) and hasattr(model.config, "vision_config")
    head = model.get_output_embeddings()
    return Subject(model, calls, [head] * (head is not None), notes * is_text_of_more)


def _build(settings: Config, dtype: torch.dtype) -> Any:
    transformers = require("transformers")
    if (kind := str(settings["model_type"])) not in transformers.CONFIG_MAPPING:
        raise needs_own_code(kind, transformers)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(settings))
        named = (getattr(transformers, str(name), None) for name in config.architectures or ())
        classes: list[Any] = [each for each in named if _is_model_for(each, config, transformers)]
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        usual = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING] * (not is_encoder)
        for mapping in (*usual, transformers.MODEL_MAPPING):
            if not classes and type(config) in mapping:
                found = mapping[type(config)]
                classes = list(found) if isinstance(found, tuple | list) else [found]
        with torch.device("meta"):
            return classes[0]._from_config(config, dtype=dtype).eval()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise CannotExplain(
            f"transformers cannot build a model of type {kind} from this config "
            f"({type(error).__name__}: {cause}). Check the config, or upgrade transformers."
        ) from error


def _is_model_for(kind: Any, config: Any, transformers: Any) -> bool:
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return is_model and isinstance(config, kind.config_class or ())


def _without_code(value: Any) -> Any:
    """These keys can name a repository whose Python or kernels transformers would then load."""
    if not isinstance(value, dict):
        return value
    words = "implementation", "auto_map", "remote_code", "quantization_config", "use_pretrained_"
    kept = (key for key in value if not any(word in key for word in words))
    return {key: _without_code(value[key]) for key in kept}


def _generates(model: Any) -> bool:
    return bool(model.can_generate() and _cache_argument(model))


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _cache_argument(model: Any) -> str | None:
    return next((name for name in _CACHE_ARGUMENTS if _takes(model, name)), None)


def _tokens(request: Request, count: int) -> torch.Tensor:
    return torch.zeros(request.batch, count, dtype=torch.long, device="meta")


def _input(model: Any, name: str, request: Request) -> tuple[torch.Tensor, str]:
    """Return an input, and what each item of its batch is."""
    config, count = model.config, request.tokens or 1
    if name == "input_ids":
        return _tokens(request, count), f"{count:,} tokens"
    if name == "pixel_values":
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(config, "image_size", None) or 224
        height, width = side if isinstance(side, list | tuple) else (side, side)
        size = getattr(config, "num_channels", 3), height, width
        what = f"an image of {height}x{width}"
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        size, what = (config.num_mel_bins, frames), f"{frames:,} frames of audio"  # type: ignore[assignment]
    elif name == "input_values":
        samples = count * _SAMPLES_PER_TOKEN
        size, what = (samples,), f"{samples:,} samples of audio"  # type: ignore[assignment]
    else:
        raise CannotExplain(
            f"{type(model).__name__} takes `{name}`, whose shape its config does not give. Give "
            "the inputs yourself with file.py:function."
        )
    return torch.empty(request.batch, *size, dtype=request.dtype, device="meta"), what


def _one_pass(model: Any, request: Request) -> Iterator[tuple[Call, Rehearsal]]:
    names = [model.main_input_name]
    if hasattr(model.config, "vision_config"):  # as CLIP, which compares a text with an image
        names = [name for name in ("input_ids", "pixel_values") if _takes(model, name)]
    inputs = {name: _input(model, name, request) for name in names}
    kwargs: dict[str, Any] = {name: tensor for name, (tensor, _) in inputs.items()}
    if model.config.is_encoder_decoder and _takes(model, "decoder_input_ids"):
        kwargs["decoder_input_ids"] = _tokens(request, request.tokens or 1)
    call = Call(
        name="forward", description=" and ".join(x for _, x in inputs.values()), kwargs=kwargs
    )
    yield call, rehearse(model, call)


def _generation(model: Any, request: Request) -> Iterator[tuple[Call, Rehearsal]]:
    count, is_seq2seq = request.tokens or 1, model.config.is_encoder_decoder
    main = model.main_input_name if is_seq2seq else "input_ids"
    ids = "decoder_input_ids" if is_seq2seq else main
    prompt, what = _input(model, main, request)
    shared = {"use_cache": True} | (
        {"logits_to_keep": 1} if _takes(model, "logits_to_keep") else {}
    )
    step = {ids: _tokens(request, 1), **shared}
    length = max(min(count, getattr(model.config, "max_target_positions", count)), 2)
    cache = _static_cache(model, length)
    prefill = Call(
        name="prefill",
        description=what,
        kwargs=step | {main: prompt},
        new_tokens=request.batch * count if main == "input_ids" else None,
        visible_share=1.0 if is_seq2seq else _causal_share(cache, count),
        prepare=functools.partial(_choose_experts, "grouped_mm"),
    )
    yield prefill, rehearse(model, prefill)

    # A cache gets its tensors from the first call, so there has to be one.
    argument = str(_cache_argument(model))

    def decoding(cache: Any) -> Call:
        before = {**prefill.kwargs, ids: _tokens(request, length - 1), argument: cache}
        filled = rehearse(model, dataclasses.replace(prefill, kwargs=before))
        kept = {argument: filled.output[argument] if cache is None else filled.kwargs[argument]}
        if is_seq2seq:
            outputs = require("transformers.modeling_outputs").BaseModelOutput
            kept["encoder_outputs"] = outputs(filled.output.encoder_last_hidden_state)
        return Call(
            name="decode",
            description=f"1 token, with a{' growing' * (cache is None)} cache of {length:,}",
            kwargs=step | kept,
            new_tokens=request.batch,
            prepare=functools.partial(_choose_experts, "batched_mm"),
        )

    try:
        decode = decoding(cache)
        done = rehearse(model, decode)
    except Exception:  # not every model takes a static cache
        decode = decoding(None)
        done = rehearse(model, decode)
    yield decode, done


def _static_cache(model: Any, length: int) -> Any:
    """Return None for a model that has a kind of cache of its own."""
    transformers = require("transformers")
    if not model._supports_default_dynamic_cache():
        return None
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    if model.config.is_encoder_decoder:
        return transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    return cache


def _causal_share(cache: Any, count: int) -> float:
    """A layer with a sliding window has a shorter cache, and its queries see fewer keys."""
    lengths = (getattr(layer, "max_cache_len", None) for layer in getattr(cache, "layers", ()))
    windows = [min(length, count) for length in lengths if length] or [count]
    pairs = sum(each * (each + 1) / 2 + (count - each) * each for each in windows)
    return pairs / len(windows) / count**2


def _choose_experts(implementation: str, model: Any) -> None:
    """As transformers does for a compiled model on ROCm. For the CPU's tensors it would differ."""
    if any(hasattr(each, "num_experts") for each in model.modules()):
        with contextlib.suppress(AttributeError, ValueError):  # its experts have only one form
            model.set_experts_implementation(implementation)
