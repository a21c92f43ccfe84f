"""Nothing personal stays in a report, and what a maintainer needs does."""

import os
import platform
import sys
import types

import pytest

from inductor_rocm.tools.selftest.privacy import scrubbed


@pytest.fixture(autouse=True)
def _someone(monkeypatch):
    environment = {
        "HOME": "/home/Ada Lovelace",
        "USER": "ada",
        "HF_TOKEN": "hf_s3cr3t/t0ken",
        "DATA": "/data/o'brien,v2/acme/images",
        "NVARCH": "x86_64",
        "PASSWORD": "swordfish",
        "TRITON_PIN": "4711",
        "TRITON_INTERPRET": "opensesame",
        "INDUCTOR_ROCM_TUNE": "pastedhere",
        "PYTORCH_VERSION": "2.11.0+rocm7.2",
        "HSA_OVERRIDE_GFX_VERSION": "11.0.0",
    }
    account = types.SimpleNamespace(pw_name="alovelace", pw_gecos="Augusta King,,,")
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(platform, "node", lambda: "Engine.example.org")
    if sys.platform == "win32":
        environment |= {"USERPROFILE": r"C:\Users\Ada Lovelace", "USERNAME": account.pw_name}
        environment |= {"USERDOMAIN": "Augusta King", "PATH": "/home/Ada Lovelace"}
    else:
        monkeypatch.setattr("pwd.getpwuid", lambda uid: account)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("in /home/Ada Lovelace/notes/x.py:3", "in <path>:3"),
        ("'/home/Ada Lovelace/v/lib/site-packages/torch/_ops.py'", "'torch/_ops.py'"),
        ("/work/acme/inductor_rocm/hip/rtc.py:40 in f", "inductor_rocm/hip/rtc.py:40 in f"),
        ("/tmp/torchinductor_ada/ab/cd.py", "<path>"),
        ("/mnt/acme/lib/libhiprtc.so.7: no", "<path>/libhiprtc.so.7: no"),
        ("no /data/o'brien,v2/acme/images/x or /data/o'brien,v2/acme2", "no <path> or <path>"),
        ("/opt/rocm-acme/x, /cuda-acme/x, /usr/local/lib/acme", "<path>, <path>, <path>"),
        ("[2001:db8::7:1]:80, fe80::1", "[<address>]:80, <address>"),
        ("2001:db8:0:1:2:3:4:5", "<address>"),
        ("/usr/lib/../../srv/acme", "<path>"),
        ("gcc -I/srv/acme/include -L/srv/acme", "gcc -I<path> -L<path>"),
        ("~/acme, ~bob/acme and ./acme.", "<path>, <path> and <path>."),
        ("torchinductor_ada, alovelace, Augusta King", "torchinductor_<name>, <name>, <name>"),
        ("[engine:4242] on Engine.example.org", "[<name>:4242] on <name>"),
        ("token hf_s3cr3t/t0ken or swordfish", "token <variable> or <variable>"),
        ("GPU-4b2c1a9f8d3e6f70,GPU-5f1e7c3a-1111-2222-3333-0123456789ab", "<id>,<id>"),
        ("Serial Number: PCB012345-0067, unique_id 0x9f", "<id>, <id>"),
        ("bob@example.org at 10.1.2.3. 0a:1b:2c:3d:4e:5f", "<address> at <address>. <address>"),
        ("from https://bob:pw@example.org/x", "from <url>"),
        ("4711, opensesame, pastedhere", "$TRITON_PIN, <variable>, <variable>"),
        (r"in D:\Acme Corp\Иван\x.py:3", "in <path>:3"),
        (r"'c:\\Acme (x86)\\v\\Lib\\site-packages\\torch\\_ops.py'", "'torch/_ops.py'"),
        (r"E:/acme/bin/hiprtc0702.dll: no", "<path>/hiprtc0702.dll: no"),
        (r"\\acme-nas\models\x", "<path>"),
        (r"\\?\C:\acme", "<path>"),
        (r"clang -IC:\lib\acme", "clang -I<path>"),
        ("2.11.0+ada.git1", "2.11.0+<name>.git1"),
    ],
)
def test_what_is_taken_out(text, left):
    assert scrubbed({"checks": [{"detail": text}]}) == {"checks": [{"detail": left}]}


@pytest.mark.parametrize(
    "text",
    [
        "/dev/kfd or /dev/dri/renderD128, /opt/rocm-7.2/lib/libhiprtc.so and /usr/bin/gcc",
        "torch 2.11.0+rocm7.2 on Linux 5.15.153.1-microsoft-standard-WSL2 x86_64, with 11.0.0",
        "an adapter for gemm/fp16 at 0000:c1:00, 960 GB/s",
        "c10::Error in at::cuda::add, at 12:30:45",
        "as https://pytorch.org/get-started/locally/ describes",
    ],
)
def test_what_stays(text):
    assert scrubbed([text, 1.5, None, True]) == [text, 1.5, None, True]


def test_a_host_that_is_named_after_its_chip(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "gfx942")
    assert scrubbed({"arch": "gfx942"}) == {"arch": "gfx942"}


@pytest.mark.parametrize("name", ["dev", "Ubuntu"])
def test_an_account_that_is_named_after_no_one(name, monkeypatch):
    account = types.SimpleNamespace(pw_name=name.lower(), pw_gecos=name)
    if sys.platform == "win32":
        os.environ["USERNAME"] = name
    else:
        monkeypatch.setattr("pwd.getpwuid", lambda uid: account)
    assert scrubbed("/dev/kfd on Ubuntu 24.04") == "/dev/kfd on Ubuntu 24.04"
