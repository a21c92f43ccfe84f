"""What a user sees on a torch or a Triton that we have not met."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from harness import DEVICE, ON_GPU, ours, python, randn
from torch._inductor import config, ir
from torch._inductor.pattern_matcher import PatternMatcherPass
from torch._inductor.sizevars import SizeVarAllocator

import inductor_rocm
from inductor_rocm import compat, errors
from inductor_rocm.codegen import inductor as glue
from inductor_rocm.codegen.inductor import scheduling as hip_scheduling
from inductor_rocm.compat import choices, private_api
from inductor_rocm.compat.inductor_fixes.scope import FIXES
from inductor_rocm.support import dependencies

ARCH = None if ON_GPU else "gfx1100"
MODULES = [
    each.name
    for package in (compat, glue)
    for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]
CHECKED = [(owner, name) for owner, names in private_api._CHECKED.items() for name in names.split()]
# Ours stand by for these, which only some of the tested releases have.
OPTIONAL = {
    "codegen_nested_reduction",
    "defines_triton_kernels_as_code",
    "get_allowed_prologue_inps",
    "is_rng_op",
    "value_expr",
}


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(dependencies, "_warned", set())
    torch.compiler.reset()
    private_api.missing.cache_clear()
    with config.patch(fx_graph_cache=False):
        yield
    private_api.missing.cache_clear()


def failure(function, *args):
    with pytest.raises((torch._dynamo.exc.TorchDynamoException, errors.MissingSeam)) as caught:
        function(*args)
    error = errors.unwrapped(caught.value)
    assert isinstance(error, errors.MissingSeam), caught.value
    return str(error)


def compile_a_product():
    return failure(ours(lambda a: (a @ a).relu(), ARCH), randn(16, 16))


def remove(monkeypatch, owner, name):
    for each in owner.__mro__ if isinstance(owner, type) else [owner]:
        if name in vars(each):
            monkeypatch.delattr(each, name)


@pytest.mark.parametrize(
    ("name", "version", "tested"),
    [
        ("torch", "2.14.1+rocm7.2", True),
        ("torch", "2.11.0a0+git1234567", True),
        ("torch", "2.12.0", False),
        ("torch", "2.110.0", False),
        ("triton", "3.6.0+rocm7.1.git0a1b2c3", True),
        ("triton", "3.60.0", False),
        ("triton", "unknown", False),
    ],
)
def test_a_version_is_judged_by_its_release(name, version, tested):
    assert dependencies.is_tested(name, version) == tested


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_an_untested_release_warns_once(name, monkeypatch):
    monkeypatch.setattr(dependencies, "TESTED", {"torch": ("1.0",), "triton": ("1.0",)})
    dependencies._warned.update({"torch", "triton"} - {name})
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in (4, 5):
            assert ours(torch.neg, ARCH, dynamic=False)(randn(size)).shape == (size,)
    (warning,) = (w for w in seen if w.category is errors.UntestedVersionWarning)
    assert f"{name} {dependencies.installed_version(name)}, only with 1.0" in str(warning.message)


def test_a_tested_release_does_not_warn(monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.14.0+rocm7.2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dependencies.require_torch()
    assert not dependencies._warned


def test_the_list_of_releases_needs_no_torch():
    code = f"import sys, {dependencies.__name__}, {private_api.__name__}; print(*sys.modules)"
    assert not {"torch", "triton"} & set(python("-c", code).stdout.split())


def test_this_installation_has_every_seam():
    assert private_api.missing() == []


def test_each_listed_seam_is_missed_by_name(monkeypatch):
    for owner, name in CHECKED:
        # Unlike `monkeypatch`, this restores the options' order, which is in Inductor's cache keys.
        with monkeypatch.context() as patch, mock.patch.dict(config._config):
            found = pkgutil.resolve_name(owner)
            if found is config:
                del config._config[name]
            elif owner == "triton.knobs:amd":  # its switches cannot be deleted
                patch.setattr("triton.knobs.amd", object())
            else:
                remove(patch, found, name)
            private_api.missing.cache_clear()
            assert f"{owner.replace(':', '.')}.{name}" in failure(private_api.require)


def test_a_module_that_has_moved_is_named_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime.cache", None)
    assert private_api.missing() == ["triton.runtime.cache"]


def test_the_error_gives_the_versions_and_the_way_out(monkeypatch):
    monkeypatch.delattr(PatternMatcherPass, "apply")
    monkeypatch.setattr("triton.__version__", "3.8.0")
    monkeypatch.setattr("torch.__version__", "2.14.1")
    assert "please report it" in failure(private_api.require)
    monkeypatch.setattr("torch.__version__", "2.99.0+rocm9.0")
    with pytest.warns(errors.UntestedVersionWarning):
        message = failure(private_api.require)
    assert "needs torch._inductor.pattern_matcher.PatternMatcherPass.apply, which" in message
    assert f"torch 2.99.0+rocm9.0 (tested: {', '.join(dependencies.TESTED['torch'])})" in message
    assert "triton 3.8.0 (tested: 3.6," in message
    assert "Install a tested PyTorch" in message


def test_an_override_that_would_never_be_called_stops_the_compile(monkeypatch):
    remove(
        monkeypatch,
        pkgutil.resolve_name("torch._inductor.select_algorithm:TritonTemplate"),
        "kernel_type",
    )
    assert "TritonTemplate.kernel_type" in compile_a_product()


def test_a_method_that_a_lowering_calls(monkeypatch, failed_guesses):
    remove(monkeypatch, SizeVarAllocator, "statically_known_multiple_of")
    assert "sizevars.SizeVarAllocator.statically_known_multiple_of" in compile_a_product()
    failed_guesses.clear()  # a guess calls that method too


def test_a_method_that_only_the_backward_graph_calls(monkeypatch):
    a = randn(16, 16).requires_grad_()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        result = ours(lambda a: a @ a, ARCH)(a)
        remove(monkeypatch, ir.ExternKernel, "realize_input")
        assert "ir.ExternKernel.realize_input" in failure(result.backward, torch.ones_like(a))


def test_a_function_whose_arguments_have_changed(monkeypatch):
    def as_storage_and_layout(x, frozen=True):
        raise AssertionError

    changed = types.SimpleNamespace(**vars(ir) | {"as_storage_and_layout": as_storage_and_layout})
    monkeypatch.setattr("inductor_rocm.compat.ir.ir", changed)
    assert "as_storage_and_layout() got an unexpected keyword argument" in compile_a_product()


def test_a_hook_that_is_called_with_other_arguments(monkeypatch):
    monkeypatch.setattr(choices._Choices, "can_fuse", choices._Choices.__init__)
    assert "torch._inductor.scheduler to call our _Choices." in compile_a_product()


def test_explain_names_an_option_that_has_gone(monkeypatch):
    monkeypatch.delitem(torch._dynamo.config._config, "automatic_dynamic_local_pgo")
    message = failure(lambda: inductor_rocm.explain(torch.neg, torch.ones(4), arch="gfx1100"))
    assert "torch._dynamo.config.automatic_dynamic_local_pgo" in message


def test_the_backend_names_an_import_that_has_gone():
    code = (
        "import torch._inductor.utils as utils, torch._inductor.compile_fx\n"
        "del utils.generate_assert\n"
        "import inductor_rocm.backend"
    )
    last = python("-c", code, check=False).stderr.splitlines()[-1]
    assert "MissingSeam: inductor_rocm needs torch._inductor.utils.generate_assert, " in last


def in_compat(source):
    with private_api.named():
        exec(source, {"__name__": f"{compat.__name__}.example", "torch": torch, "choices": choices})


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._inductor.gone", "torch._inductor.gone"),
        ("from torch._dynamo.gone import name", "torch._dynamo.gone"),
        ("from triton.compiler import Gone", "triton.compiler.Gone"),
        ("torch._C._gone()", "torch._C._gone"),
        ("torch._inductor.config.gone", "torch._inductor.config.gone"),
        ("torch._inductor.config.patch(gone=1).__enter__()", "torch._inductor.config.gone"),
        ("torch.fx.Graph().gone", "torch.fx.graph.Graph.gone"),
        ("choices._Choices(None).gone", ".gone"),
    ],
)
def test_every_way_of_reaching_for_a_name(source, name):
    assert f"{name}, which this installation lacks" in failure(in_compat, source)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("import no_such_package", ImportError),
        ("None.get_name()", AttributeError),
        ("choices.gone", AttributeError),
        ("choices._Choices()", TypeError),
        ("torch.ones(2) @ torch.ones(3)", RuntimeError),
    ],
)
def test_a_fault_of_our_own_is_not_blamed_on_torch(source, kind):
    with pytest.raises(kind):
        in_compat(source)


def test_a_fault_in_the_users_pass_is_left_as_it_is():
    compiled = ours(torch.neg, ARCH, post_grad_custom_post_pass=lambda graph: graph.gone)
    with pytest.raises(
        torch._dynamo.exc.TorchDynamoException, match="no attribute 'gone'"
    ) as caught:
        compiled(torch.ones(4, device=DEVICE))
    assert errors.unwrapped(caught.value) is None


def test_too_old_a_torch_is_said_to_be_so(monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.8.0")
    with pytest.raises(errors.MissingDependency, match=r"2\.11 or later"):
        in_compat("import torch._inductor.gone")


def test_a_chip_that_triton_has_dropped_is_named(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("PassManager::run failed")

    def error_of(size):
        with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
            ours(torch.neg, "gfx1100", dynamic=False)(torch.ones(size))
        return errors.unwrapped(caught.value)

    monkeypatch.setattr("triton.compile", fail)
    assert error_of(7) is None  # the probe has a process of its own, where the chip is known
    monkeypatch.setattr("inductor_rocm.runtime.triton_support.compiler_knows", lambda *_: False)
    error = error_of(9)
    assert isinstance(error, errors.UnknownArch)
    assert re.search("cannot build for gfx1100.* install a PyTorch whose Triton can", str(error))


def is_theirs(value):
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return private_api._is_theirs(module)


def is_listed(owner, name):
    listed = [pkgutil.resolve_name(each) for each, attribute in CHECKED if attribute == name]
    return name in OPTIONAL or any(each in getattr(owner, "__mro__", [owner]) for each in listed)


def patches(module):
    """Each owner and attribute that the module assigns to, or gives to `mock.patch.object`."""
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "mock.patch.object":
            owner, name = node.args[0], node.args[1].value
        else:
            continue
        root = ast.unparse(owner).partition(".")[0]
        is_private = root != "torch" and is_theirs(vars(module).get(root))  # the rest is public
        if is_private and name != "__init__":  # every class has one
            yield eval(ast.unparse(owner), vars(module)), name


def overrides(kind):
    if issubclass(kind, torch.autograd.Function):  # its methods are public
        return
    theirs = [base for base in kind.__mro__ if is_theirs(base)]
    names = {name for base in kind.__mro__ if not is_theirs(base) for name in vars(base)}
    for name in names - {"_abc_impl"}:
        if not name.startswith("__") and any(name in vars(base) for base in theirs):
            yield kind, name


def test_every_patch_and_override_is_listed():
    modules = [importlib.import_module(name) for name in MODULES]
    kinds = [
        hip_scheduling._scheduling_class(hip_scheduling.TritonScheduling),
        *(
            k
            for m in modules
            for _, k in inspect.getmembers(m, inspect.isclass)
            if k.__module__ in MODULES
        ),
    ]
    found = [pair for module in modules for pair in patches(module)]
    found += [(owner, name) for owner, name, *_ in FIXES if name != "__init__"]
    found += [pair for kind in kinds for pair in overrides(kind)]
    assert (PatternMatcherPass, "apply") in found
    assert (kinds[0], "codegen_node") in found
    assert [pair for pair in found if not is_listed(*pair)] == [], (
        "add these to private_api._CHECKED"
    )
