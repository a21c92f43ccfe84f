"""`--rocm-arch` on suites that know nothing of us."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch
from harness import ON_GPU, needs_gpu
from torch._inductor.compile_fx import compile_fx

from inductor_rocm.runtime.devices import device_target
from inductor_rocm.switch import routing

THEIRS = Path(__file__).with_name("like_inductors_tests.py").read_text()
GRAPHS = "graphs compiled by inductor_rocm"
EMULATED = "launches of gfx1101 code on the emulator"
ONE_COMPILE = """
    import torch

    def test_compile():
        assert torch.compile(lambda x: x + 1)(torch.zeros(4)).tolist() == [1] * 4
"""


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def test_a_file_like_inductors_own_executes_amd_code(suite):
    assert not re.search("rocm|amd|gfx|pytest", THEIRS, re.IGNORECASE)
    suite.write(THEIRS)
    run = suite.run_apart("--rocm-arch", "gfx1101", "-k", "CpuTests").passed(6)
    assert "compiling for gfx1101 (RX 7800 XT), on the emulator" in run.text
    assert run.figure(GRAPHS) == 6
    assert run.figure(EMULATED) >= 9  # the training step has three products and two softmaxes
    assert "tests that launched our kernels: 6 of 6" in run.text
    assert re.search(r"of them [1-9][\d,]* on matrix cores", run.text)
    assert "left to stock" not in run.text


@pytest.mark.sweep
def test_that_file_passes_on_stock_inductor(suite):
    suite.write(THEIRS)
    assert "inductor_rocm =" not in suite.run_apart("-k", "CpuTests").passed(6).text


@needs_gpu
def test_that_file_on_the_gpu(suite, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_KERNELS", "triton")
    suite.write(THEIRS)
    run = suite.run_apart("--rocm-arch", "native", "-k", "GpuTests or fuse").passed(7)
    target = device_target(torch.device("cuda"))
    assert run.figure(GRAPHS) == 6
    assert run.figure(re.escape(f"launches of {target.arch} code on the {target.product}")) >= 9
    assert run.figure("graphs left to stock Inductor, as they were on no GPU that we know") == 1
    assert "tests that launched our kernels: 6 of 7" in run.text
    assert "emulat" not in run.text


@needs_gpu
def test_hip_kernels_are_counted_on_the_gpu(suite, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_KERNELS", "hip")
    suite.write(ONE_COMPILE.replace("zeros(4)", "zeros(4, device='cuda')"))
    assert suite.run("--rocm-arch", "native").passed(1).figure("launches of .*") == 1


@pytest.mark.sweep
def test_the_workers_counts_are_added_up(suite):
    suite.write(ONE_COMPILE)
    run = suite.run_apart("--rocm-arch=gfx1101", "-p", "xdist", "-n2", "--dist=each").passed(2)
    assert run.figure(GRAPHS) == run.figure(EMULATED) == 2
    assert "our kernels: 2 of 2" in run.text


def test_it_does_nothing_unless_asked(suite):
    suite.write("""
        import os, sys

        def test_alone():
            ours = {name for name in sys.modules if name.startswith(("inductor_rocm", "torch"))}
            assert ours == {"inductor_rocm", "inductor_rocm.pytest_plugin"}
            assert "INDUCTOR_ROCM_ARCH" not in os.environ
    """)
    run = suite.run_apart("-W", "error").passed(1)
    assert not re.search("inductor_rocm[: ]", run.text)


def test_every_way_to_inductor_is_taken(suite):
    # A conftest is imported before any hook runs, so it holds the function from before.
    suite.write(
        """
        import functools, pytest
        from torch._inductor.compile_fx import compile_fx as renamed

        @pytest.fixture
        def early(held=functools.partial(renamed)):
            return held
        """,
        "conftest.py",
    )
    suite.write("""
        import pytest, torch
        from torch._dynamo.testing import CompileCounterWithBackend as Counting
        from torch.fx.experimental.proxy_tensor import make_fx

        def f(x):
            return (x + 1,)

        X = torch.zeros(4)
        WAYS = {
            "default": lambda early: torch.compile(f),
            "named": lambda early: torch._dynamo.optimize("inductor")(f),
            "wrapped": lambda early: torch.compile(f, backend=Counting("inductor")),
            "ours": lambda early: torch.compile(f, backend="inductor_rocm"),
            "early": lambda early: torch.compile(f, backend=early),
            "keywords": lambda early: early(example_inputs_=[X], model_=make_fx(f)(X)),
            "symbolic": lambda early: torch._inductor.compile(torch.fx.symbolic_trace(f), [X]),
        }

        @pytest.mark.parametrize("way", WAYS)
        def test_way(way, early):
            torch.compiler.reset()
            assert WAYS[way](early)(X)[0].tolist() == [1] * 4

        def test_another_backend():
            torch.compile(f, backend="aot_eager")(X)
    """)
    run = suite.run("--rocm-arch", "RX 7800 XT").passed(8)
    assert run.figure(GRAPHS) == run.figure(EMULATED) == 7
    assert "our kernels: 7 of 8" in run.text


def test_the_callers_arguments_keep_their_effect(suite):
    suite.write("""
        import torch
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner

        def test_arguments():
            seen = []

            def inner(graph, *args, **kwargs):
                seen.append(config.unroll_reductions_threshold)
                return compile_fx_inner(graph, *args, **kwargs)

            def backend(graph, inputs):
                wrong = {torch.ops.aten.neg.default: lambda x: x + 1}
                return compile_fx(graph, inputs, inner, {"unroll_reductions_threshold": 3}, wrong)

            with config.patch(fx_graph_cache=False):
                assert torch.compile(torch.neg, backend=backend)(torch.ones(4)).tolist() == [2] * 4
            assert seen == [3]
    """)
    assert suite.run("--rocm-arch", "gfx1101").passed(1).figure(EMULATED) == 1


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("mode='max-autotune'", ("max-autotune", "full", {})),
        ("mode='reduce-overhead'", ("reduce-overhead", "quick", {})),
        ("options={'epilogue_fusion': False}", ("default", "quick", {"epilogue_fusion": False})),
    ],
)
def test_modes_and_variables_mean_what_they_do_to_the_backend(
    argument, expected, suite, monkeypatch
):
    seen, compile_with = [], routing.compile_with

    def noted(options, *args, **kwargs):
        seen.append(options)
        return compile_with(options, *args, **kwargs)

    monkeypatch.setattr(routing, "compile_with", noted)
    monkeypatch.setenv("INDUCTOR_ROCM_BLAS", "none")
    suite.write(ONE_COMPILE.replace("x + 1", f"x + 1, {argument}"))
    assert suite.run("--rocm-arch", "RX 7700 XT").passed(1).figure(EMULATED) == 1
    (options,) = seen
    assert (options.mode, options.tune, options.inductor) == expected
    assert (options.arch.product, options.blas) == ("RX 7700 XT", "none")


def test_an_exempt_test_shares_no_graph_with_the_others(suite):
    suite.write("""
        import os, pytest, torch

        compiled = torch.compile(lambda x: x.sort())  # for which stock needs no C++ compiler

        @pytest.mark.parametrize("ours", [1, pytest.param(0, marks=pytest.mark.rocm_exempt), 2])
        def test_compile(ours):
            assert ("INDUCTOR_ROCM_ARCH" in os.environ) == bool(ours)
            assert compiled(torch.tensor([2.0, 1.0])).values.tolist() == [1, 2]
    """)
    run = suite.run("--rocm-arch", "gfx1101").passed(3)
    assert run.figure(GRAPHS) == 2
    assert "our kernels: 2 of 3" in run.text


def test_a_run_that_launches_nothing_says_so(suite):
    suite.write("""
        import torch

        def test_meta():
            assert torch.compile(torch.neg)(torch.ones(4, device="meta")).is_meta
    """)
    run = suite.run("--rocm-arch", "gfx1101").passed(1)
    assert run.figure("graphs left to stock Inductor, as they were on the meta device") == 1
    assert "None of our kernels was launched" in run.text


@pytest.mark.sweep
def test_aotinductor_is_left_to_stock_on_the_emulator(suite):
    suite.write("""
        import torch

        def test_package(tmp_path):
            program = torch.export.export(torch.nn.ReLU(), (torch.ones(4),))
            path = tmp_path / "model.pt2"
            torch._inductor.aoti_compile_and_package(program, package_path=str(path))
            assert torch._inductor.aoti_load_package(str(path))(-torch.ones(4)).sum() == 0
    """)
    run = suite.run("--rocm-arch", "gfx1101").passed(1)
    assert run.figure("graphs left to stock Inductor, as they were for AOTInductor") == 1


def test_the_process_is_left_as_it_was(suite, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_ARCH", "gfx942")
    before = compile_fx.__code__, inspect.signature(compile_fx), dict(vars(compile_fx))
    suite.write(f"""
        import inspect
        from torch._inductor.compile_fx import compile_fx

        def test_signature():
            assert list(inspect.signature(compile_fx).parameters) == {list(before[1].parameters)}
    """)
    suite.run("--rocm-arch", "gfx1101").passed(1)
    assert (compile_fx.__code__, inspect.signature(compile_fx), vars(compile_fx)) == before
    assert os.environ["INDUCTOR_ROCM_ARCH"] == "gfx942"


@pytest.mark.filterwarnings("ignore::inductor_rocm.errors.UnlistedArchWarning")
@pytest.mark.parametrize(
    ("arch", "words"),
    [
        ("gfx110", "did you mean 'gfx1100'?"),
        ("", "'native' stands for this machine's GPU"),
        ("gfx941", "the emulator cannot run gfx941"),
        pytest.param(
            "Native", "PyTorch sees no GPU", marks=pytest.mark.skipif(ON_GPU, reason="there is one")
        ),
    ],
)
def test_a_bad_option_stops_the_run_before_any_test(arch, words, suite):
    suite.write(ONE_COMPILE)
    run = suite.run(f"--rocm-arch={arch}")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert words in run.text
    assert "Traceback" not in run.text


def test_a_bad_variable_stops_the_run_too(suite, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_KERNELS", "hipp")
    run = suite.run("--rocm-arch", "gfx1101")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "invalid INDUCTOR_ROCM_KERNELS 'hipp'" in run.text
