"""Find a model's config by its name or its folder. Nothing but JSON is ever opened."""

from __future__ import annotations

import importlib
import json
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from inductor_rocm.errors import CannotExplain, CannotFetch, InvalidValue, MissingDependency
from inductor_rocm.support.quantities import unquoted

PREFIX = "hf:"
_CONFIG, _PIPELINE = "config.json", "model_index.json"
_DENOISERS = ("transformer", "unet")
_FLOAT_TAG = "__float__"
_MOST_BYTES = 2**26  # a classifier's labels can take a few MiB

Config = dict[str, Any]


def is_named(model: str) -> bool:
    return unquoted(model).lower().startswith(PREFIX)


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingDependency(
            f"this model needs {package}, which cannot be imported ({error}). Run "
            f"`pip install {package}`."
        ) from None


def read(model: str) -> tuple[Config, str | None]:
    """Return the config, and for a pipeline the name of the part that it is for."""
    name = unquoted(unquoted(model)[len(PREFIX) :])
    if not name:
        raise InvalidValue(f"{PREFIX} needs a model's name or folder, as in {PREFIX}Qwen/Qwen3-8B.")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if path.suffix.lower() != ".json":
            raise InvalidValue(f"{name} is no config. Name the folder that has its {_CONFIG}.")
        locate, files = _in_folder(path.parent), [path.name]
    else:
        locate = _in_folder(path) if os.path.isdir(path) else _on_the_hub(name)
        files = [_CONFIG, _PIPELINE]
    config, faults = {}, []
    for file in files:
        try:
            config = _parse(locate(file))
        except CannotFetch as error:
            faults.append(error)
        if config.get("model_type") or config.get("_class_name"):
            break
    else:
        if len(faults) == len(files):
            raise faults[0]
        raise CannotExplain(
            f"the config of {name} has neither transformers' `model_type` nor diffusers' "
            "`_class_name`. Explain such a model as file.py:function."
        )
    if "Pipeline" not in str(config.get("_class_name")):
        return config, None
    if (part := next((each for each in _DENOISERS if each in config), None)) is None:
        raise CannotExplain(f"{name} has no transformer or unet. Name a part: {model}/PART.")
    return _parse(locate(f"{part}/{_CONFIG}")), part


def _in_folder(folder: Path) -> Callable[[str], Path]:
    def locate(file: str) -> Path:
        if not os.path.isfile(folder / file):
            raise CannotFetch(f"{folder} has no {file}. Name the folder that a model was saved to.")
        return folder / file

    return locate


def _on_the_hub(name: str) -> Callable[[str], Path]:
    """`name` is OWNER/MODEL, perhaps with a subfolder, or the address of that page."""
    is_address = "//" in name
    path = urllib.parse.urlsplit(name).path if "://" in name else name.removeprefix("//")
    parts = path.strip("/").split("/")
    if not is_address and (os.path.isabs(name) or name[0] in ".~" or "\\" in name):
        raise CannotFetch(f"there is no folder {name}. Check the path.")
    repository, inside, revision = "/".join(parts[:2]), parts[2:], None
    if is_address and inside[:1] == ["tree"] and inside[1:]:
        _, revision, *inside = inside
    hub = require("huggingface_hub")

    def locate(file: str) -> Path:
        try:
            return Path(
                hub.hf_hub_download(repository, "/".join([*inside, file]), revision=revision)
            )
        except hub.errors.GatedRepoError:
            why = "the model is gated. Accept its terms on its page, and run `hf auth login`"
        except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
            why = "no such folder or model was found. Check the name, or run `hf auth login`"
        except hub.errors.LocalEntryNotFoundError:
            why = (
                "the hub cannot be reached or refused it, and it is not in the cache. Check the "
                f"name, the network and HF_HUB_OFFLINE, or name a folder that has its {_CONFIG}"
            )
        except hub.errors.EntryNotFoundError:
            why = "the model has no such file. For a GGUF file or an adapter, name its base model"
        except Exception as error:  # of whichever HTTP client this release uses
            why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise CannotFetch(f"cannot get {file} of {name}: {why}.")

    return locate


def _parse(file: Path) -> Config:
    try:
        with file.open("rb") as stream:
            text = stream.read(_MOST_BYTES)  # in any of JSON's encodings
        config = json.loads(text, object_hook=_untagged)
    except OSError as error:
        raise InvalidValue(f"cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{file} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(config, dict):
        raise InvalidValue(f"{file} holds no JSON object, so it is not a model's config.")
    return config


def _untagged(value: Config) -> Any:
    """JSON has no infinity, so transformers writes one as {"__float__": "Infinity"}."""
    return float(str(value[_FLOAT_TAG])) if value.keys() == {_FLOAT_TAG} else value
