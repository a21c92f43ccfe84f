"""Load a model that is named as `file.py:function`."""

from __future__ import annotations

import codecs
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from inductor_rocm.errors import InvalidValue, suggest

MODEL_HELP = "a function that returns (model, args) or (model, args, kwargs)"


def load_model(name: str) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Call the function that `name` gives, and return its model and arguments."""
    filename, colon, function = name.rpartition(":")
    if not (colon and filename and function):
        raise InvalidValue(f"name the model as file.py:function, not {name!r}: {MODEL_HELP}.")
    if filename.lower() == "hf":
        raise InvalidValue(f"only `explain` takes {name}. Give file.py:function: {MODEL_HELP}.")
    namespace = _run_file(Path(filename).expanduser())
    if not callable(factory := namespace.get(function)):
        functions = [key for key, value in namespace.items() if callable(value)]
        hint = suggest(function, functions) if functions else "it defines none."
        raise InvalidValue(f"{filename} has no function {function!r}: {hint}")
    if not _takes_no_arguments(factory):
        raise InvalidValue(f"{name} needs arguments. Name one that takes none: {MODEL_HELP}.")

    result = factory()
    if not (isinstance(result, tuple | list) and len(result) in (2, 3) and callable(result[0])):
        raise InvalidValue(f"{name} returned a {type(result).__name__}. It must be {MODEL_HELP}.")
    model, args, *rest = result
    kwargs = rest[0] if rest else None
    if not isinstance(kwargs, Mapping | None):
        raise InvalidValue(f"{name} returned a {type(kwargs).__name__} for kwargs. Return a dict.")
    return model, tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})


def _takes_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _run_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # from PowerShell
        code = compile(data.decode("utf-16") if is_utf16 else data, str(path), "exec")
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise InvalidValue(f"{path} is not Python source in UTF-8: {error}.") from None
    # Dynamo imports a function's module by name, and the file may import its neighbours.
    module = types.ModuleType("inductor_rocm_model")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    exec(code, vars(module))
    return vars(module)
