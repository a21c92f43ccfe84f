"""torch.compile's features through our backend, and stock's independence from it."""

import json
import threading

import pytest
import torch
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    assert_matches_eager,
    assert_trains_like_eager,
    in_float64,
    needs_gpu,
    needs_matrix_cores,
    on,
    ours,
    python,
    randn,
    training_step,
)
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

from inductor_rocm import backend, errors
from inductor_rocm.compat import virtual
from inductor_rocm.heuristics import targets
from inductor_rocm.heuristics.targets import find_target


def mlp(dtype=torch.float16):
    return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 24)).to(DEVICE, dtype)


def raised_by(compiled, *args):
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        compiled(*args)
    return errors.unwrapped(caught.value)


@on("gfx1100")
def test_dynamic_shapes_train_with_one_graph(arch, launches):
    model = mlp()
    compiled = ours(model, arch, dynamic=True)
    assert_trains_like_eager(compiled, model, randn(5, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (3, 64, 301):
            assert_trains_like_eager(compiled, model, randn(rows, 32))
    assert len(launches.gemms) == 4 * 6


class Summed(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()


@on("gfx1100")
def test_a_scalar_gradient_is_broadcast_into_a_product(arch, launches):
    model = Summed(32, 24).to(DEVICE)
    assert_trains_like_eager(ours(model, arch), model, randn(20, 32, dtype=torch.float32))
    assert len(launches.gemms) == 3


def test_emulating_the_chip_that_is_in_use_warns(monkeypatch):
    monkeypatch.setattr("inductor_rocm.backend.torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("inductor_rocm.runtime.gpu.device_target", lambda _: find_target("gfx1100"))
    with pytest.warns(errors.EmulatedBesideGpuWarning, match="leave out `arch`"):
        backend._warn_if_in_use("gfx1100")


@on("gfx1201")
@needs_matrix_cores
def test_autocast(arch, launches):
    model, x = mlp(torch.float32), randn(20, 32, dtype=torch.float32).requires_grad_()
    wide, gradient = in_float64(model), randn(20, 24, dtype=torch.bfloat16)

    def cast(forward):
        return torch.autocast(DEVICE, torch.bfloat16)(lambda x: forward(x))

    result = training_step(cast(ours(model, arch)), model.parameters(), x, gradient)
    assert result[0].dtype == torch.bfloat16
    eager = training_step(cast(model), model.parameters(), x, gradient)
    assert_accurate(result, eager, training_step(wide, wide.parameters(), in_float64(x), gradient))
    assert len(launches.gemms) == 6
    assert ON_GPU or all(
        gemm.matrix_instructions for gemm in launches.gemms
    )  # fp32 would have none


@on("gfx942")
def test_graph_breaks(arch, launches):
    def branching(a, b):
        c = a @ b
        return c @ b if c.sum() > 0 else c.T @ a

    compiled, a, b = ours(branching, arch, fullgraph=False), randn(24, 24), randn(24, 24)
    assert_matches_eager(compiled, branching, a, b)
    assert_matches_eager(compiled, branching, -a, b)
    assert len(launches.gemms) == 4


@on("gfx1100")
def test_products_inside_a_branch(arch, launches):
    def chosen(flag, a, b):
        return torch.cond(flag, lambda a, b: a @ b, lambda a, b: (b @ a).relu(), (a, b))

    compiled, a, b = ours(chosen, arch), randn(24, 24), randn(24, 24)
    for flag in (True, False):
        expected = (lambda _, a, b: a @ b) if flag else (lambda _, a, b: (b @ a).relu())
        assert_matches_eager(compiled, expected, torch.tensor(flag, device=DEVICE), a, b)
    assert len(launches.gemms) == 2


@on("gfx1100")
def test_the_backward_may_be_compiled_on_another_thread(arch, launches):
    with config.patch(force_disable_caches=True):
        loss = ours(mlp(), arch)(randn(20, 32)).sum()
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
    assert len(launches.gemms) == 2 + 3


@on("gfx1100")
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes(arch, mode, launches, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_ARCH", arch or "")
    monkeypatch.setenv("INDUCTOR_ROCM_KERNELS", "triton")
    model = mlp()
    compiled = torch.compile(model, backend="inductor_rocm", mode=mode)
    with torch.no_grad():
        for _ in range(4):
            assert_matches_eager(compiled, model, randn(20, 32))
    # A captured graph goes through Python twice: to warm up, and to be recorded.
    captured = ON_GPU and mode != "max-autotune-no-cudagraphs"
    assert len(launches.gemms) == 2 * (2 if captured else 4)


@needs_gpu
def test_training_under_graph_capture(launches):
    model = mlp()
    compiled = ours(model, None, mode="reduce-overhead", tune="quick")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_like_eager(compiled, model, randn(20, 32))
    assert 6 < len(launches.gemms) < 5 * 6


@needs_gpu
def test_the_library_stays_when_tuning_is_off(launches):
    model = mlp()
    assert_matches_eager(ours(model, None, kernels="auto"), model, randn(20, 32))
    assert launches
    assert not launches.gemms


@needs_gpu
def test_an_arch_that_contradicts_the_gpu(launches):
    error = raised_by(ours(torch.mm, "gfx908"), randn(8, 8), randn(8, 8))
    assert isinstance(error, errors.ArchMismatch)
    assert torch.cuda.get_device_name() in str(error)


def test_cpu_tensors_without_an_arch_go_to_stock(launches):
    a = torch.randn(20, 20)
    torch.testing.assert_close(torch.compile(torch.mm, backend="inductor_rocm")(a, a), a @ a)
    assert not launches


def test_meta_tensors_are_sent_to_explain(launches):
    a = torch.empty(8, 8, device="meta")
    assert "inductor_rocm.explain" in str(raised_by(ours(torch.mm, "gfx1100"), a, a))


def test_a_bad_option_fails_the_compile(launches):
    a = torch.randn(8, 8)
    assert "'gfx1100'" in str(raised_by(ours(torch.mm, "gfx110"), a, a))


def test_an_arch_that_the_compiler_lacks_is_an_error_and_not_an_abort(launches):
    a = torch.randn(8, 8)
    with pytest.warns(errors.UnlistedArchWarning):
        error = raised_by(ours(torch.mm, "gfx1109"), a, a)
    assert "cannot build for gfx1109" in str(error)


def test_an_unlisted_chip_of_a_known_family_runs(launches):
    targets._unlisted.cache_clear()  # it warns once in a process
    a = torch.randn(24, 24).half()
    with pytest.warns(errors.UnlistedArchWarning) as warned:
        assert_matches_eager(ours(torch.mm, "gfx1036"), torch.mm, a, a)
    assert [w.category for w in warned].count(errors.UnlistedArchWarning) == 1
    assert [gemm.arch for gemm in launches.gemms] == ["gfx1036"]


def test_an_element_that_no_kernel_writes_is_poisoned(launches):
    def uninitialised(x):
        return torch.empty_like(x), x + 1

    assert ours(uninitialised, "gfx1100")(torch.ones(64))[0].isnan().all()


def test_a_resizable_input_stays_resizable(launches):
    a = torch.randn(24, 24)
    ours(torch.mm, "gfx942")(a, a)
    assert a.resize_(1000, 1000).numel() == 1000**2


@on("gfx1100")
def test_inductor_options_and_a_users_own_hooks_pass_through(arch, launches):
    seen = []

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            seen.append("pass")

        def uuid(self):
            return None

    class NeverFuse(InductorChoices):
        def can_fuse(self, *args):
            seen.append("choices")
            return False

    def layer(a, b):
        return (a @ b).relu()

    compiled = ours(layer, arch, post_grad_custom_post_pass=Pass(), force_disable_caches=True)
    with V.set_choices_handler(NeverFuse()):
        assert_matches_eager(compiled, layer, randn(24, 24), randn(24, 24))
    assert set(seen) == {"pass", "choices"}
    assert [launch.template for launch in launches] == ["gemm", None]


@on("gfx1100")
def test_no_cached_graph_is_shared_with_stock(arch, launches, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x = nn.Linear(32, 32, bias=False).to(DEVICE), randn(20, 32, dtype=torch.float32)

    def gemms_and_hits(compiler):
        torch.compiler.reset()
        counters.clear()
        launches.clear()
        assert_trains_like_eager(compiler(layer), layer, x)
        return [gemm.arch for gemm in launches.gemms], counters["inductor"]["fxgraph_cache_hit"]

    assert gemms_and_hits(torch.compile) == ([], 0)
    assert gemms_and_hits(lambda model: ours(model, arch)) == ([arch] * 3, 0)
    assert gemms_and_hits(torch.compile) == ([], 2)
    assert gemms_and_hits(lambda model: ours(model, arch)) == ([arch] * 3, 2)
    if arch:
        assert gemms_and_hits(lambda model: ours(model, "gfx942")) == (["gfx942"] * 3, 0)
    else:
        assert gemms_and_hits(lambda model: ours(model, None, kernels="auto")) == ([], 0)


_STOCK_CODE = """
import json, re, sys, torch
from torch._inductor.utils import run_and_get_code

device = "cuda" if torch.cuda.is_available() else "cpu"
def layer(a, b):
    return (a @ b).softmax(-1).relu()
a = torch.randn(64, 64, device=device)

def stock():
    torch.compiler.reset()
    _, (code,) = run_and_get_code(torch.compile(layer), a, a)
    return re.sub(r"AOT ID: .*", "", code)

def backend_first():
    import harness
    harness.ours(layer, "gfx942")(a.cpu(), a.cpu())
    harness.ours(layer, None)(a, a)

if sys.argv[1] == "after":
    backend_first()
code = stock()
modules = [module for name, module in sys.modules.items() if name.startswith("torch._inductor")]
believe_rocm = [module.__name__ for module in modules if vars(module).get("IS_ROCM")]
print(json.dumps({"code": code, "hip": torch.version.hip, "believe_rocm": believe_rocm}))
"""


def test_stock_generates_the_same_code_after_us_as_in_a_fresh_process():
    env = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    alone, after = (python("-c", _STOCK_CODE, when, env=env).stdout for when in ("alone", "after"))
    assert json.loads(after) == json.loads(alone)


def test_rocm_is_faked_only_inside_the_scope(launches):
    real = torch.version.hip
    with pytest.raises(KeyError), virtual._as_rocm():
        raise KeyError(torch.version.hip)
    ours(torch.relu, "gfx1100")(torch.randn(8))
    assert torch.version.hip == real
    assert [launch.arch for launch in launches] == ["gfx1100"]
