"""The AMD GPUs as the kernel's driver lists them, whatever torch or the environment make of them.

KFD, the compute half of amdgpu, has a node in sysfs for each CPU socket and each GPU or partition.
"""

from __future__ import annotations

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path

KFD = "/dev/kfd"

_NODES = "sys/class/kfd/kfd/topology/nodes"
_AMD = "0x1002"
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators such as the MI300


@dataclass(frozen=True, kw_only=True)
class Node:
    number: int
    arch: str
    cus: int
    memory_bytes: int
    pci: str  # the domain, bus and device
    render_node: str


@dataclass(frozen=True)
class Barred:
    """A device file that this process cannot open."""

    path: str
    error: str  # as in `errno`: "ENOENT", "EACCES"
    group: str | None = None  # that owns it


@dataclass(frozen=True, kw_only=True)
class Driver:
    nodes: list[Node]
    unreadable_nodes: int  # the GPUs that a container or a job scheduler withholds
    pci_devices: int  # AMD's GPUs on the bus, with or without a driver
    barred: list[Barred]
    version: str | None  # the amdgpu that comes with Linux has none
    in_container: bool
    in_wsl: bool  # where Windows drives the GPU, and there is no KFD

    @property
    def has_gpu(self) -> bool:
        return bool(self.nodes or self.unreadable_nodes or self.pci_devices)


def read_driver(root: Path) -> Driver:
    """`root` is the folder that holds sys and dev."""
    nodes, unreadable = [], 0
    folders = [folder for folder in _children(root / _NODES) if folder.name.isdecimal()]
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        if not (properties := _properties(folder)):
            unreadable += 1
        elif properties.get("simd_count"):
            nodes.append(_node(folder, properties))
    pci_devices = sum(
        _text(device / "vendor") == _AMD and _text(device / "class").startswith(_GPU_CLASSES)
        for device in _children(root / "sys/bus/pci/devices")
    )
    files = [KFD, *(node.render_node for node in nodes)] if nodes or unreadable else []
    return Driver(
        nodes=nodes,
        unreadable_nodes=unreadable,
        pci_devices=pci_devices,
        barred=[barred for path in dict.fromkeys(files) if (barred := _try_open(root, path))],
        version=_text(root / "sys/module/amdgpu/version") or None,
        in_container=any(os.path.exists(root / f) for f in (".dockerenv", "run/.containerenv")),
        in_wsl=os.path.exists(root / "dev/dxg"),
    )


def arch_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def pci_address(domain: int, bus: int, device: int) -> str:
    """The function is left out, since the driver numbers a GPU's partitions in it."""
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def _node(folder: Path, properties: dict[str, int]) -> Node:
    version, location = properties.get("gfx_target_version"), properties.get("location_id", 0)
    banks = map(_properties, _children(folder / "mem_banks"))
    return Node(
        number=int(folder.name),
        arch=arch_name(version // 10000, version // 100 % 100, version % 100) if version else "",
        cus=properties["simd_count"] // (properties.get("simd_per_cu") or 1),
        memory_bytes=sum(bank.get("size_in_bytes", 0) for bank in banks),
        pci=pci_address(properties.get("domain", 0), location >> 8, location >> 3 & 31),
        render_node=f"/dev/dri/renderD{properties.get('drm_render_minor', 0)}",
    )


def _try_open(root: Path, path: str) -> Barred | None:
    """A cgroup can refuse a file whose permissions allow it, so only opening it tells."""
    file = root / path.lstrip("/")
    try:
        os.close(os.open(file, os.O_RDWR))
    except OSError as error:
        return Barred(path, errno.errorcode.get(error.errno or 0, "unknown"), _group(file))
    return None


def _group(file: Path) -> str | None:
    try:
        number = file.stat().st_gid
    except OSError:
        return None
    try:
        return file.group()  # type: ignore[misc,unused-ignore]  # Windows has no such files
    except KeyError:  # a container need not know the host's groups
        return str(number)


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", _text(folder / "properties"), re.MULTILINE)
    return {name: int(value) for name, value in pairs}


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
