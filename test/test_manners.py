"""What a user meets at the package's surface."""

import ast
import warnings
from importlib import metadata

import pytest
from harness import ROOT, python

import inductor_rocm
from inductor_rocm import cli, errors


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"inductor-rocm {inductor_rocm.__version__}\n"
    assert inductor_rocm.__version__ == metadata.version("inductor-rocm")


def test_a_plain_import_reaches_the_public_modules_without_torch():
    code = (
        "import sys, inductor_rocm as r; r.errors.UnknownArch, r.heuristics.rank_gemm, r.enable\n"
        "assert {'errors', 'heuristics'} < set(dir(r)) and 'torch' not in sys.modules"
    )
    assert not python("-c", code).stderr


def test_every_warning_has_a_public_class_that_the_guide_explains():
    public = {
        name
        for name, each in vars(errors).items()
        if isinstance(each, type) and issubclass(each, errors.InductorRocmWarning)
    }
    guide = "".join(path.read_text("utf-8") for path in (ROOT / "docs/guide").glob("*.md"))
    assert not {name for name in public if f"`{name}`" not in guide}
    files = [*(ROOT / "inductor_rocm").rglob("*.py"), *(ROOT / "heuristics").rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    defined = {x.name for x in nodes if isinstance(x, ast.ClassDef) and x.name.endswith("Warning")}
    assert defined == public
    calls = (x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) == "warnings.warn")
    assert {ast.unparse(call.args[1]) for call in calls} <= public | {"category"}


def test_choosing_a_library_prints_nothing_about_an_experimental_feature(capfd):
    import torch

    from inductor_rocm.tuning.vendor import call

    if not torch.backends.cuda.is_built():
        pytest.skip("needs a GPU build of torch")
    a, out = torch.ones(4, 4), torch.empty(4, 4)
    torch.set_warn_always(True)  # or an earlier test may have used the one warning up
    try:
        with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
            warnings.simplefilter("error")
            patch.setattr(call, "_ever_set", set())
            before = call.preferred()
            call.routed_matmul(a, a, library="hipblaslt", out=out)
            assert "experimental" not in capfd.readouterr().err
            call.prefer("hipblaslt")
            call.prefer(before)
            assert "experimental" in capfd.readouterr().err
    finally:
        torch.set_warn_always(False)
    assert out.unique().tolist() == [4]
