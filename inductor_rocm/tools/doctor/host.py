"""What can be learned of an installation without importing torch."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from inductor_rocm.cache import upkeep
from inductor_rocm.cache.errors import CacheIOError
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import InductorRocmError, nearest
from inductor_rocm.options import ENV_PREFIX, Options, is_valid, parse_options
from inductor_rocm.support.dependencies import distribution_version
from inductor_rocm.support.environment import FLAG, public_value
from inductor_rocm.support.quantities import unquoted
from inductor_rocm.switch import setting
from inductor_rocm.tools.doctor.finding import ON_WINDOWS

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

# Each of these installs a package called `triton`, over any other.
_TRITONS = (
    *("triton", "triton-rocm", "triton-windows", "triton-xpu"),
    *("pytorch-triton-rocm", "pytorch-triton"),
)
_OPTIONS = {ENV_PREFIX + name.upper(): name for name in vars(Options()) if name != "inductor"}
OUR_VARIABLES = (
    *_OPTIONS,
    *setting.VARIABLES,
    *(f"{ENV_PREFIX}{name}" for name in ("CACHE_DIR", "CHECK_BARRIERS")),
)
AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_OUR_PREFIX = re.compile(r"(TORCH_?)?INDUCTOR[_-]?ROCM[_-]?", re.IGNORECASE)
# With our options, the only variables that are shown, and so the only ones that can reach a bug
# report. Each has the values that it is shown with, which take in the usual mistakes.
_SHOWN = {
    rf"{OVERRIDE}(_\d+)?": r"(gfx)?\d{0,4}[a-f]?([.,]\d\d?){0,3}",
    "|".join(VISIBILITY): r"((-?\d\d?|(GPU|MIG)-[\da-f-]+|all|none|void)([,; ]+|$))*",
    "HSA_(XNACK|ENABLE_SDMA)": FLAG,
    "TORCH_BLAS_PREFER_(HIP|CU)BLASLT": FLAG,
    "DISABLE_ADDMM_(HIP|CUDA)_LT": FLAG,
    "TORCH_ROCM_(AOTRITON_ENABLE_EXPERIMENTAL|FA_PREFER_CK)": FLAG,
    "PYTORCH_TUNABLEOP_ENABLED": FLAG,
    "TRITON_INTERPRET": FLAG,
    f"{setting.ENABLE}|{AUTOLOAD}": FLAG,
}
_COMPILE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Cache:
    directory: str
    entries: int = 0
    bytes: int = 0
    unusable: int = 0
    fault: str = ""


@dataclass(frozen=True, kw_only=True)
class Host:
    package: str | None  # our own version; None in a checkout that is not installed
    python: str
    system: str
    tritons: dict[str, str]  # the installed distributions, with their versions
    triton_pin: str | None  # what torch's distribution requires: "triton-rocm==3.6.0"
    c_compiler: str | None
    c_fault: str  # why it cannot build a Python extension
    has_python_headers: bool
    cpp_compiler: str | None
    variables: dict[str, str]
    unknown_variables: dict[str, str | None] = field(default_factory=dict)  # and what each meant
    has_autoload: bool = True  # whether `import torch` finds our entry point
    option_fault: str
    build_cache_faults: dict[str, str]  # by the variable that moves that cache
    cache: Cache


def read_host() -> Host:
    compiler, c_fault = _c_compiler()
    return Host(
        package=distribution_version("inductor-rocm"),
        python=platform.python_version(),
        system=_system(),
        tritons={name: version for name in _TRITONS if (version := distribution_version(name))},
        triton_pin=_triton_pin(),
        c_compiler=compiler,
        c_fault=c_fault,
        has_python_headers=(_python_headers() / "Python.h").is_file(),
        cpp_compiler=shutil.which(
            os.environ.get("CXX", "cl" if ON_WINDOWS else "g++")
        ),  # as Inductor
        variables=_variables(),
        unknown_variables=_unknown_variables(),
        has_autoload=bool(metadata.entry_points(group="torch.backends", name="inductor_rocm")),
        option_fault=_option_fault(),
        build_cache_faults=_build_cache_faults(),
        cache=_cache(Store()),
    )


def is_plain(variable: str, value: str) -> bool:
    """Whether a variable chooses GPUs or kernels, and has a value that is fit for a bug report."""
    if variable in _OPTIONS:
        return is_valid(_OPTIONS[variable], value)
    values = _values_of(variable)
    return values is not None and bool(re.fullmatch(values, unquoted(value)))


def _values_of(variable: str) -> str | None:
    return next((values for name, values in _SHOWN.items() if re.fullmatch(name, variable)), None)


def _variables() -> dict[str, str]:
    """A mistake in one of our own is shown, since the user has to correct it."""
    return {
        name: value if name in _OPTIONS or is_plain(name, value) else public_value(name, value)
        for name, value in sorted(os.environ.items())
        if name in _OPTIONS or _values_of(name)
    }


def _unknown_variables() -> dict[str, str | None]:
    """Those that look like ours, and that nothing reads. Their values may be anything."""
    known = {name.removeprefix(ENV_PREFIX): name for name in OUR_VARIABLES}
    unknown = {}
    for name in sorted(os.environ.keys() - set(OUR_VARIABLES)):
        if prefix := _OUR_PREFIX.match(name):
            unknown[name] = known.get(nearest(name[prefix.end() :], known) or "")
    return unknown


def _triton_pin() -> str | None:
    try:
        requirements = metadata.requires("torch") or []
    except metadata.PackageNotFoundError:
        return None
    for requirement in requirements:
        pin, _, marker = requirement.partition(";")
        pin = re.sub(r"[\s()]", "", pin)
        name = re.split(r"[^\w-]", pin)[0]
        if (known := name.replace("_", "-")) in _TRITONS and "extra" not in marker:
            return known + pin.removeprefix(name)
    return None


def _system() -> str:
    try:
        release = platform.freedesktop_os_release().get("PRETTY_NAME")
    except OSError:
        release = None
    kernel = f"{platform.system()} {platform.release()} {platform.machine()}"
    return f"{release}, {kernel}" if release else kernel


def _python_headers() -> Path:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    return Path(sysconfig.get_path("include", scheme))


def _c_compiler() -> tuple[str | None, str]:
    """The one that Triton takes, and what is wrong with it. Triton for Windows brings its own."""
    if ON_WINDOWS:
        return os.environ.get("CC", "Triton's own choice"), ""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return compiler, _build_extension(compiler) if compiler else "neither gcc nor clang is on PATH"


def _build_extension(compiler: str) -> str:
    """Triton builds one before it launches its first kernel."""
    flags = ["-shared", "-fPIC", f"-I{_python_headers()}"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <Python.h>\n")
            done = subprocess.run(
                [compiler, source, *flags, "-o", source.with_suffix(".so")],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILE_TIMEOUT_SECONDS,
                check=False,
            )
    except OSError as error:
        return f"{compiler} cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"{compiler} gave no answer in {_COMPILE_TIMEOUT_SECONDS} s"
    if not done.returncode:
        return ""
    lines = done.stderr.decode(errors="replace").splitlines()
    cause = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
    return f"{compiler} fails: {cause.removeprefix(f'{source}:')}"


def _option_fault() -> str:
    try:
        parse_options()
        setting.from_environment()
    except InductorRocmError as error:
        return str(error)
    return ""


def _cache(store: Store) -> Cache:
    """Nothing is created or changed."""
    try:
        survey = upkeep.survey(store)
    except CacheIOError:
        return Cache(directory=str(store.directory), fault="it cannot be listed")
    return Cache(
        directory=str(store.directory),
        entries=survey.entries,
        bytes=survey.bytes,
        unusable=len(survey.unusable),
        fault=_why_unwritable(store.folder),
    )


def _build_cache_faults() -> dict[str, str]:
    """Inductor and Triton cannot do without theirs. Inductor puts Triton's inside its own."""
    folders = {name: os.environ.get(name) for name in (INDUCTOR_CACHE, "TRITON_CACHE_DIR")}
    with contextlib.suppress(KeyError, OSError):  # with no account, or no temporary folder
        default = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        folders[INDUCTOR_CACHE] = folders[INDUCTOR_CACHE] or default
    return {
        name: fault
        for name, folder in folders.items()
        if folder and (fault := _why_unwritable(Path(folder).absolute()))
    }


def _why_unwritable(folder: Path) -> str:
    closest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    is_writable = os.path.isdir(closest) and os.access(closest, os.W_OK | os.X_OK)
    return "" if is_writable else f"{closest} is not a directory that you can write to"
