"""Turn the switch on and off. This is imported inside `import torch`, so it starts without it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from inductor_rocm.compat import diversion, private_api
from inductor_rocm.errors import InductorRocmError, InvalidValue
from inductor_rocm.options import parse_options
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.switch import setting
from inductor_rocm.switch.setting import Setting


@dataclass
class _State:
    """A process follows its environment until `enable` or `disable` is called."""

    current: Setting = None
    fault: str = ""  # of a variable. The first compile raises it, as `import torch` may not.


_state = _State()


def enable(**options: Any) -> contextlib.AbstractContextManager[object]:
    """Compile with inductor_rocm whatever would go to stock Inductor, here and in new processes.

    `options` are the backend's. A compile's own mode and options override them. As a context
    manager, it puts the earlier setting back at its end.
    """
    require_torch()
    parse_options(options)
    _routing()
    return _change(options)


def disable() -> contextlib.AbstractContextManager[object]:
    """Undo `enable`, or INDUCTOR_ROCM_ENABLE. It is a context manager too."""
    require_torch()  # whose import reads the variable
    return _change(None)


def follow_environment() -> None:
    """Have the first compile load the backend. Most processes that import torch never compile."""
    try:
        _state.current = setting.from_environment()
    except InvalidValue as error:
        _state.current, _state.fault = {}, str(error)
    if _state.current is not None:
        diversion.before_tracing(_prepare)
        diversion.divert(_compile)


def _change(new: Setting) -> contextlib.AbstractContextManager[object]:
    before = _state.current, _state.fault, {name: os.getenv(name) for name in setting.VARIABLES}
    _set(new, "", setting.as_variables(new))
    undo = contextlib.ExitStack()
    undo.callback(_set, *before)
    return undo


def _set(new: Setting, fault: str, variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    has_changed = new != _state.current
    _state.current, _state.fault = new, fault
    if has_changed:
        diversion.divert(None if new is None else _compile)
        diversion.forget_compiled_code()


def _prepare() -> None:
    if _state.current is not None:
        with contextlib.suppress(InductorRocmError):  # the compile may be for another backend
            _routing()


def _compile(call: diversion.CompileCall) -> Any:
    if _state.fault:
        raise InvalidValue(_state.fault)
    return _routing().compile_call(call, _state.current)


@functools.cache
def _routing() -> ModuleType:
    with private_api.named():
        routing = importlib.import_module(f"{__package__}.routing")
        routing.claim_tracing(lambda: _state.current)
    return routing
