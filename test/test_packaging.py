"""Each way of installing gives a package that works outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from harness import ROOT, python

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def call(*command, cwd):
    # No C compiler is on this path, and nothing of the checkout.
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CC", "CXX")}
    if "pip" not in map(str, command):
        env |= {"PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(cwd / "inductor")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    ignored = shutil.ignore_patterns(
        ".git", ".venv", ".*cache", "__pycache__", "*.egg-info", "build", "dist"
    )
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    python("-m", "build", "--outdir", folder, folder / "source")
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(requirements, folder, *, share_dependencies=True):
    """Make an environment. Sharing this one's packages saves installing torch again."""
    python("-m", "venv", folder / "env")
    interpreter = folder / "env" / "bin" / "python"
    flags = ["--no-deps"] if share_dependencies else []
    call(interpreter, "-m", "pip", "install", "--no-compile", *flags, *requirements, cwd=folder)
    if share_dependencies:
        version = "python{}.{}".format(*sys.version_info)
        shared = folder / "env" / "lib" / version / "site-packages" / "shared.pth"
        shared.write_text(sysconfig.get_path("purelib"))
    return interpreter.parent


def check_demo(scripts, folder):
    assert "matches eager" in call(
        scripts / "inductor-rocm", "demo", "--arch", "gfx1201", cwd=folder
    )
    code = (
        "import torch\n"
        "f = torch.compile(torch.mm, backend='inductor_rocm', options={'arch': 'MI300X'})\n"
        "print(f(torch.ones(20, 32), torch.ones(32, 20)).unique().item())\n"
        "import inductor_rocm.heuristics; print(inductor_rocm.heuristics.__file__)"
    )
    value, location = call(scripts / "python", "-c", code, cwd=folder).split()
    assert float(value) == 32
    assert location.startswith(str(folder))


def test_the_wheel_has_every_source_file_and_replaces_nothing(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        (metadata,) = (
            archive.read(n).decode() for n in archive.namelist() if n.endswith("METADATA")
        )
    sources = {
        f"inductor_rocm/{path.relative_to(ROOT).as_posix().removeprefix('inductor_rocm/')}"
        for folder in ("inductor_rocm", "heuristics", "templates")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".jinja", ".h", ".typed")
    }
    assert names == {
        x.replace("inductor_rocm/autoload", "_inductor_rocm_autoload") for x in sources
    }
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    replacing = [line for line in required if re.match(r"Requires-Dist: (torch|triton)\b", line)]
    assert replacing
    assert all('extra == "offline"' in line for line in replacing)


def check_plugin(scripts, folder):
    """pytest finds it by itself, and naming it as well does no harm."""
    (folder / "test_marked.py").write_text("import pytest\n@pytest.mark.rocm_exempt\ndef test(): 0")
    for named in ([], ["-p", "inductor_rocm.pytest_plugin"]):
        command = "-m", "pytest", "--strict-markers", "-W", "error", *named, "test_marked.py"
        assert "1 passed" in call(scripts / "python", *command, cwd=folder)


def check_switch(scripts, folder):
    """torch finds it by itself."""
    code = (
        "import os; os.environ.update(INDUCTOR_ROCM_ENABLE='1', INDUCTOR_ROCM_ARCH='MI300X')\n"
        "import torch, inductor_rocm.emulator as emulator, unittest.mock as mock\n"
        "emulator.launch = mock.Mock(wraps=emulator.launch)\n"
        "print(torch.compile(torch.mm)(torch.ones(20, 32), torch.ones(32, 20)).unique().item())\n"
        "print(emulator.launch.call_count, emulator.__file__)"
    )
    value, launches, location = call(scripts / "python", "-c", code, cwd=folder).split()
    assert (float(value), int(launches)) == (32, 1)
    assert location.startswith(str(folder))


def test_a_wheel_from_the_sdist(wheel, tmp_path):
    scripts = install([wheel], tmp_path)
    check_demo(scripts, tmp_path)
    check_plugin(scripts, tmp_path)


@pytest.mark.sweep
def test_the_switch_and_the_commands_from_a_wheel(wheel, tmp_path):
    scripts = install([wheel], tmp_path)
    check_switch(scripts, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_head": 12}')
    for command, words in (
        (["--version"], wheel.name.split("-")[1]),
        (["explain", "hf:.", "--arch=gfx1101", "--tokens=16", "--dtype=fp16"], "which fits the"),
        (["compare", "decode", "--arch=gfx1101", "--against=eager"], "decode  ours"),
    ):
        assert words in call(scripts / "inductor-rocm", *command, cwd=tmp_path)


@pytest.mark.sweep
def test_a_git_url(tmp_path):
    check_demo(install([f"git+file://{ROOT}"], tmp_path), tmp_path)


@pytest.mark.sweep
def test_beside_a_cpu_only_torch(wheel, tmp_path):
    """CPU_TORCH holds pip's arguments for one, by default from PyTorch's own index."""
    default = "torch --index-url https://download.pytorch.org/whl/cpu"
    scripts = install(
        os.environ.get("CPU_TORCH", default).split(), tmp_path, share_dependencies=False
    )
    call(
        scripts / "python",
        "-m",
        "pip",
        "install",
        "--no-compile",
        f"{wheel}[offline]",
        cwd=tmp_path,
    )
    assert (
        call(scripts / "python", "-c", "import torch; print(torch.version.cuda)", cwd=tmp_path)
        == "None\n"
    )
    check_demo(scripts, tmp_path)


def test_run_keeps_bytecode_in_its_environment_if_none_may_lie_beside_the_source(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    for name in ("pyproject.toml", ".ci/constraints.txt", ".venv/bin/pip"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(mode=0o755)
    (tmp_path / "module.py").touch()
    env = {"PATH": os.environ["PATH"], "PYTHON": "true", "PYTHONDONTWRITEBYTECODE": "1"}
    command = ["./run", sys.executable, "-S", "-c", "import module"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    (compiled,) = tmp_path.rglob("module.*.pyc")
    assert compiled.is_relative_to(tmp_path / ".venv")
