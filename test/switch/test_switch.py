"""`enable`, `disable` and INDUCTOR_ROCM_ENABLE."""

import datetime
import json
import logging
import math
import os
import sys
from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_matches_eager, on, python, randn
from torch._inductor.compile_fx import compile_fx

import inductor_rocm
from inductor_rocm import autoload, errors
from inductor_rocm.compat import diversion
from inductor_rocm.switch import control, routing, setting

ENABLE, OPTIONS = setting.VARIABLES
STOCK_CODE = compile_fx.__code__


@pytest.fixture(autouse=True)
def _off_before_and_after():
    torch.compiler.reset()
    routing._say_once.cache_clear()
    with inductor_rocm.disable():
        yield


@pytest.fixture
def taken(monkeypatch):
    """The options of each graph that comes to us, or "stock". Nothing is really compiled."""
    found = []

    def note(what, module):
        found.append(what)
        return module

    monkeypatch.setattr(
        routing, "compile_with", lambda options, module, *_, **__: note(options, module)
    )
    monkeypatch.setattr(diversion.CompileCall, "stock", lambda call: note("stock", call.module))
    return found


def run(**arguments):
    assert torch.compile(lambda x: x + 1, **arguments)(torch.zeros(2)).tolist() == [1, 1]


@on("gfx1101")
def test_a_stock_compile_runs_our_kernel_and_says_so_once(arch, launches, monkeypatch):
    monkeypatch.setattr(routing, "log", log := mock.Mock())
    compiled = torch.compile(torch.mm, mode="max-autotune-no-cudagraphs", dynamic=False)
    with inductor_rocm.enable(arch=arch, kernels="triton", tune="off"):
        for rows in (20, 24):
            assert_matches_eager(compiled, torch.mm, randn(rows, 32), randn(32, 16))
    assert len(launches.gemms) == 2
    log.warning.assert_called_once()
    assert "inductor_rocm is switched on" in log.warning.call_args.args[0]


@on("gfx1101")
def test_the_call_that_comfyuis_node_makes(arch, launches):
    model, x = torch.nn.Linear(32, 16).to(DEVICE, torch.half), randn(20, 32)
    options = {"guard_filter_fn": lambda guards: ["options" not in each.name for each in guards]}
    with inductor_rocm.enable(arch=arch, kernels="triton", tune="off"), torch.inference_mode():
        assert_matches_eager(torch.compile(model, backend="inductor", options=options), model, x)
    assert len(launches.gemms) == 1


def test_blocks_nest_and_each_change_compiles_again(taken):
    compiled = torch.compile(lambda x: x + 1)
    with inductor_rocm.enable(arch="gfx942"):
        compiled(torch.zeros(2))
        with inductor_rocm.enable(arch="gfx1100"):
            compiled(torch.zeros(2))
        with inductor_rocm.disable():
            assert compile_fx.__code__ is STOCK_CODE
            assert ENABLE not in os.environ
        compiled(torch.zeros(2))
        inductor_rocm.enable(arch="gfx942")  # which changes nothing
        compiled(torch.zeros(2))
    assert [options.arch.arch for options in taken] == ["gfx942", "gfx1100", "gfx942"]
    assert compile_fx.__code__ is STOCK_CODE
    assert not {ENABLE, OPTIONS} & os.environ.keys()


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({}, {"mode": "max-autotune"}, ("max-autotune", "full", {})),
        ({"tune": "off"}, {"mode": "max-autotune"}, ("max-autotune", "off", {})),
        ({"mode": "max-autotune"}, {}, ("max-autotune", "full", {})),
        ({"mode": "max-autotune"}, {"mode": "reduce-overhead"}, ("reduce-overhead", "quick", {})),
        (
            {"epilogue_fusion": False, "split_reductions": False},
            {"options": {"triton.cudagraphs": True, "epilogue_fusion": True}},
            ("reduce-overhead", "quick", {"epilogue_fusion": True, "split_reductions": False}),
        ),
    ],
)
def test_a_compile_keeps_its_mode_and_options(ours, theirs, expected, taken):
    inductor_rocm.enable(arch="gfx942", **ours)
    run(**theirs)
    assert [(each.mode, each.tune, each.inductor) for each in taken] == [expected]


def test_other_backends_and_the_cpu_stay_as_they_are(taken):
    inductor_rocm.enable(arch="gfx942")
    run(backend="aot_eager")
    assert not taken
    inductor_rocm.enable()
    run()
    assert taken == ["stock"]


def test_dynamo_traces_for_us_too(taken):
    """It would simplify this size wrongly, before any backend is called."""
    inductor_rocm.enable(arch="gfx942")
    function = torch.compile(lambda x: x + x.size(0) // 2 // -7, dynamic=True)
    assert function(torch.zeros(15))[0] == 15 // 2 // -7


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tunee": "off"}, errors.UnknownOption, "did you mean 'tune'"),
        ({"arch": "gfx110"}, errors.UnknownArch, "did you mean 'gfx1100'"),
        ({"post_grad_custom_pre_pass": print}, errors.InvalidValue, "to child processes"),
    ],
)
def test_a_bad_option_is_refused_at_once_and_changes_nothing(options, error, words):
    with pytest.raises(error, match=words):
        inductor_rocm.enable(**options)
    assert compile_fx.__code__ is STOCK_CODE
    assert ENABLE not in os.environ


def test_the_options_reach_a_child_as_they_were_given():
    inductor_rocm.enable(time_budget=datetime.timedelta(minutes=2), memory_budget=math.inf)
    assert setting.from_environment() == {"time_budget": 120, "memory_budget": math.inf}


@pytest.mark.parametrize(
    ("value", "is_on"),
    [("1", True), ('"1" ', True), ("True", True), ("ON\r", True), ("0", False), (" no", False)],
)
def test_the_variable_as_people_type_it(value, is_on, monkeypatch):
    monkeypatch.setenv(ENABLE, value)
    assert (setting.from_environment() is not None) == is_on


@pytest.mark.parametrize(("name", "value"), [(ENABLE, "gfx1100"), (OPTIONS, "tune=off")])
def test_a_bad_variable_fails_the_compile_and_not_the_import(name, value, monkeypatch):
    monkeypatch.setattr(diversion, "before_tracing", lambda prepare: None)
    with mock.patch.dict(os.environ, {ENABLE: "1", name: value}):
        autoload.run()
    with pytest.raises(Exception, match=f"invalid {name}"):
        run()


def test_the_stub_survives_a_broken_installation(monkeypatch):
    monkeypatch.setitem(sys.modules, control.__name__, None)
    with (
        mock.patch.dict(os.environ, {ENABLE: "1"}),
        mock.patch.object(logging.Logger, "error") as log,
    ):
        autoload.run()
    assert "has no effect" in log.call_args.args[0]


LOADED = """
import json, sys, torch
print(json.dumps([name for name in sys.modules if name.startswith({})]))
"""


def test_without_the_variable_torch_loads_only_the_stub(tmp_path):
    (tmp_path / "inductor_rocm.py").write_text("raise SystemExit('a script with our name')")
    names = "inductor_rocm", "_inductor_rocm", "wrapt"
    loaded = python("-c", LOADED.format(names), cwd=tmp_path).stdout
    assert json.loads(loaded) == ["_inductor_rocm_autoload"]


@pytest.mark.sweep
def test_a_child_inherits_the_switch_and_loads_nothing_until_it_compiles():
    inductor_rocm.enable(arch="gfx90a", kernels="triton")
    code = LOADED.format(("torch._dynamo", "torch._inductor", "triton", "inductor_rocm.backend"))
    code += "print(torch.compile(torch.mm)(torch.ones(8, 32), torch.ones(32, 8)).unique().item())"
    child = python("-W", "error::inductor_rocm.errors.InductorRocmWarning", "-c", code)
    loaded, result = child.stdout.splitlines()
    assert not {"torch._dynamo", "torch._inductor", "inductor_rocm.backend"} & {*json.loads(loaded)}
    assert float(result) == 32
    assert child.stderr.count("compiles for an emulated gfx90a") == 1


@pytest.mark.sweep
def test_stocks_code_is_the_same_with_the_switch_unset_undone_or_not_installed(tmp_path):
    code = (
        "import sys, torch; from torch._inductor.utils import run_and_get_code\n"
        "if sys.argv[1:]: import inductor_rocm as r; r.enable(arch='gfx942'); r.disable()\n"
        "f = torch.compile(lambda a: (a @ a).sort()[0])\n"
        "print(*run_and_get_code(f, torch.ones(8, 8))[1])"
    )
    env = {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    without_us = python("-c", code, env=env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}).stdout
    assert "extern_kernels.mm" in without_us
    assert python("-c", code, env=env).stdout == without_us
    assert python("-c", code, "undone", env=env).stdout == without_us
