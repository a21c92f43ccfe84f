"""`.ci/versions`, with a Python that only pretends to install and to test."""

import os
import shutil
import subprocess

import pytest
from harness import ROOT

# It is the interpreter, and copies itself into each environment as that one's `python` and `pip`.
PRETENDER = """#!/usr/bin/env bash
echo "$0 $*" >>"$LOG"
case "$1 $2" in
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" ;;
  "-m pytest") [[ $0 != */2.14/* ]] ;;
  install*) [[ $* != *torch==1.0* ]] ;;
  *) echo "torch X" ;;
esac
"""


@pytest.fixture
def versions(tmp_path):
    root, log, interpreter = tmp_path / "a checkout", tmp_path / "log", tmp_path / "python"
    shutil.copytree(ROOT / ".ci", root / ".ci")
    interpreter.write_text(PRETENDER)
    interpreter.chmod(0o755)

    def run(*args):
        log.write_text("")
        env = os.environ | {"PYTHON": str(interpreter), "LOG": str(log)}
        command = [root / ".ci" / "versions", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done, log.read_text()

    return run


def test_every_release_is_tried_though_one_fails(versions):
    done, log = versions("--", "-k", "gemm")
    assert done.returncode == 1
    assert done.stdout.strip().splitlines() == [
        "2.11: passed on torch X",
        "2.14: FAILED on torch X",
        "newest: passed on torch X",
    ]
    assert log.count("-m pytest -k gemm\n") == log.count("-m venv") == 3
    assert "--upgrade torch==2.11.* " in log
    assert "--upgrade torch " in log


def test_environments_are_used_again_and_a_given_one_is_not_changed(versions):
    versions("2.11")
    done, log = versions("2.11")
    assert (done.returncode, "-m venv" in log) == (0, False)
    done, log = versions("a checkout/build/venvs/2.11")
    assert (done.returncode, "-m pytest" in log, "bin/pip" in log) == (0, True, False)


def test_a_release_that_cannot_be_installed_fails(versions):
    done, log = versions("1.0")
    assert (done.returncode, done.stdout.strip()) == (1, "1.0: FAILED to install")
    assert "-m pytest" not in log


def test_a_bad_argument_stops_it_before_any_work(versions):
    done, log = versions("2.11", "-n", "2")
    assert (done.returncode, log) == (2, "")
    assert "'-n' is neither a release" in done.stderr
