"""A model of diffusers from its config: one denoising step, or an autoencoder's decoding.

diffusers does not describe a model's inputs. Its models agree on their arguments' names, but not on
the latent's layout, so each layout is tried in turn.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from inductor_rocm.errors import CannotExplain
from inductor_rocm.tools.named.configs import Config, require
from inductor_rocm.tools.named.subject import (
    Call,
    Request,
    Subject,
    needs_own_code,
    refusal,
    rehearse,
)

_USUAL_TOKENS = 4096  # an image of 1024x1024, in Flux and its kin
_CLIP_TOKENS, _T5_TOKENS = 77, 512  # of the prompt, for a UNet and for a transformer
_TIME_IDS = 6  # SDXL's sizes and crops
# The keys that give the width of the prompt's embedding. One that is projected comes first.
_TEXT_WIDTHS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim"),
    *("cap_feat_dim", "cross_attention_dim"),
)


def subject(settings: Config, request: Request) -> Subject:
    model, faults = _build(settings, request.dtype), []
    with torch.device("meta"):
        calls = list((_decodings if hasattr(model, "decode") else _steps)(model, request))
    for call in calls:
        try:
            return Subject(model, [(call, rehearse(model, call))])
        except Exception as error:
            faults.append(error)
    raise refusal(model, faults[0]) from faults[0]


def _build(settings: Config, dtype: torch.dtype) -> Any:
    diffusers, name = require("diffusers"), str(settings["_class_name"])
    kind = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise needs_own_code(name, diffusers)
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    try:
        with torch.device("meta"):
            model = kind.from_config(settings)  # type: ignore[attr-defined]
    except Exception as error:
        raise CannotExplain(
            f"diffusers cannot build {name} from this config ({type(error).__name__}: {error}). "
            "Check the config, or upgrade diffusers."
        ) from error
    return torch.nn.Module.to(model, dtype).eval()


def _first(config: Any, *keys: str) -> Any:
    value = next((config[key] for key in keys if config.get(key)), None)
    return value[-1] if isinstance(value, list | tuple) else value


def _grid(tokens: int) -> tuple[int, int]:
    """The rows and columns of the squarest picture that has this many tokens."""
    rows = next(each for each in range(math.isqrt(tokens), 0, -1) if tokens % each == 0)
    return rows, tokens // rows


def _decodings(model: Any, request: Request) -> Iterator[Call]:
    rows, columns = _grid(request.tokens or _USUAL_TOKENS)
    channels = _first(model.config, "latent_channels", "z_dim") or 4
    argument = next(iter(inspect.signature(model.decode).parameters))
    for frames in ((), (1,)):
        latent = torch.empty(request.batch, channels, *frames, rows, columns, dtype=request.dtype)
        description = f"a latent of {rows}x{columns}"
        yield Call(
            name="decode", description=description, kwargs={argument: latent}, method="decode"
        )


def _steps(model: Any, request: Request) -> Iterator[Call]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    patch, side = _first(config, "patch_size") or 1, _first(config, "sample_size")
    rows, columns = _grid(request.tokens or ((side // patch) ** 2 if side else _USUAL_TOKENS))
    channels, picture = config.get("in_channels") or 4, (rows * patch, columns * patch)
    frames = config.get("patch_size_t") or 1
    layouts = (
        (channels, *picture),
        (rows * columns, channels),
        (channels, frames, *picture),
        (frames, channels, *picture),
    )
    others = _conditions(config, request, rows, columns, "sample" in parameters)
    others = {name: value for name, value in others.items() if name in parameters}
    description = f"{rows * columns:,} tokens of a latent"
    if (prompt := others.get("encoder_hidden_states")) is not None:
        description += f", and {prompt.size(1)} of text"
    for layout in layouts:
        latent = torch.empty(request.batch, *layout, dtype=request.dtype)
        yield Call(
            name="step", description=description, kwargs={next(iter(parameters)): latent} | others
        )


def _conditions(
    config: Any, request: Request, rows: int, columns: int, is_unet: bool
) -> dict[str, Any]:
    """Every argument besides the latent that this config may call for."""

    def floats(*size: int) -> torch.Tensor:
        return torch.empty(request.batch, *size, dtype=request.dtype)

    words, axes = _CLIP_TOKENS if is_unet else _T5_TOKENS, len(config.get("axes_dims_rope", "xyz"))
    words = config.get("max_text_seq_length") or words
    found = {
        "timestep": floats(),
        "img_ids": torch.empty(rows * columns, axes),
        "txt_ids": torch.empty(words, axes),
        "img_shapes": [[(1, rows, columns)]] * request.batch,
        "num_frames": 1,
        "height": rows,
        "width": columns,
    }
    if width := _first(config, *_TEXT_WIDTHS):
        found["encoder_hidden_states"] = floats(words, width)
        if not is_unet:
            found["encoder_attention_mask"] = torch.ones(request.batch, words, dtype=torch.bool)
    if width := config.get("pooled_projection_dim"):
        found["pooled_projections"] = floats(width)
    if config.get("guidance_embeds"):
        found["guidance"] = floats()
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        found["class_labels"] = torch.zeros(request.batch, dtype=torch.long)
    if config.get("addition_embed_type") == "text_time":
        times = _TIME_IDS * config["addition_time_embed_dim"]
        pooled = floats(config["projection_class_embeddings_input_dim"] - times)
        found["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": floats(_TIME_IDS)}
    elif config.get("norm_type") == "ada_norm_single":  # PixArt
        found["added_cond_kwargs"] = {"resolution": floats(2), "aspect_ratio": floats(1)}
    return found
