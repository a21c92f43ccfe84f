"""The products that users own, and how a name or a device is matched to one.

CU counts, caches and memory are from ROCm's GPU specifications; clocks are boost clocks. An APU's
bandwidth is that of the fastest memory it is sold with.
"""

from __future__ import annotations

import functools
import os
import re
import warnings
from dataclasses import dataclass, replace

from inductor_rocm.errors import UnknownArch, UnlistedArchWarning
from inductor_rocm.heuristics.chips import CHIPS, FAMILY_STAND_INS, Chip
from inductor_rocm.heuristics.names import ALIASES, CHIP_OF_UNLISTED, spelling
from inductor_rocm.support.quantities import unquoted

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Target:
    """One device: a chip, how many compute units of it, and the memory behind them."""

    product: str
    chip: Chip
    cus: int
    clock_ghz: float
    l2_bytes: int
    infinity_cache_bytes: int
    memory_bytes: int | None  # None where the machine decides, as on an APU
    bandwidth_gbs: float

    @property
    def arch(self) -> str:
        return self.chip.arch

    @property
    def processors(self) -> int:
        """The CUs, or pairs of them, that workgroups are placed on."""
        return max(self.cus // self.chip.cus_per_processor, 1)

    @property
    def dies(self) -> int:
        """How many L2 caches the device's workgroups are dealt out to, in turn."""
        return max(self.cus // self.chip.cus_per_die, 1) if self.chip.cus_per_die else 1

    def uncached(self, count: int) -> int:
        """How many of `count` bytes do not fit in the caches."""
        return max(count - self.l2_bytes - self.infinity_cache_bytes, 0)

    def peak_flops(self, dtype: str) -> float:
        return (
            self.cus * self.chip.flops_per_clock[self.chip.arithmetic(dtype)] * self.clock_ghz * 1e9
        )


# The first product of an arch stands for the arch when none is named.
_PRODUCT_ROWS = (
    # product, arch, CUs, GHz, L2 MiB, Infinity Cache MiB, memory GiB, GB/s
    ("MI100", "gfx908", 120, 1.502, 8, 0, 32, 1229),
    ("MI210", "gfx90a", 104, 1.7, 8, 0, 64, 1600),
    ("MI250", "gfx90a", 104, 1.7, 8, 0, 64, 1600),  # each of its two dies is one device
    ("MI250X", "gfx90a", 110, 1.7, 8, 0, 64, 1600),  # likewise
    ("MI300X", "gfx942", 304, 2.1, 32, 256, 192, 5300),
    ("MI300A", "gfx942", 228, 2.1, 24, 256, 128, 5300),
    ("MI325X", "gfx942", 304, 2.1, 32, 256, 256, 6000),
    ("MI350X", "gfx950", 256, 2.2, 32, 256, 288, 8000),
    ("MI355X", "gfx950", 256, 2.4, 32, 256, 288, 8000),
    ("RX 6800 XT", "gfx1030", 72, 2.25, 4, 128, 16, 512),
    ("RX 6800", "gfx1030", 60, 2.105, 4, 128, 16, 512),
    ("RX 6900 XT", "gfx1030", 80, 2.25, 4, 128, 16, 512),
    ("RX 6950 XT", "gfx1030", 80, 2.31, 4, 128, 16, 576),
    ("PRO W6800", "gfx1030", 60, 2.32, 4, 128, 32, 512),
    ("PRO V620", "gfx1030", 72, 2.2, 4, 128, 32, 512),
    ("RX 6700 XT", "gfx1031", 40, 2.581, 3, 96, 12, 384),
    ("RX 6750 XT", "gfx1031", 40, 2.6, 3, 96, 12, 432),
    ("RX 6700", "gfx1031", 36, 2.45, 3, 80, 10, 320),
    ("RX 6600", "gfx1032", 28, 2.491, 2, 32, 8, 224),
    ("RX 6600 XT", "gfx1032", 32, 2.589, 2, 32, 8, 256),
    ("RX 6650 XT", "gfx1032", 32, 2.635, 2, 32, 8, 280),
    ("PRO W6600", "gfx1032", 28, 2.903, 2, 32, 8, 224),
    ("RX 6500 XT", "gfx1034", 16, 2.815, 1, 16, 4, 144),
    ("RX 6400", "gfx1034", 12, 2.321, 1, 16, 4, 128),
    ("PRO W6400", "gfx1034", 12, 2.321, 1, 16, 4, 128),
    ("Radeon 680M", "gfx1035", 12, 2.4, 2, 0, None, 102),
    ("Radeon 660M", "gfx1035", 6, 1.9, 2, 0, None, 102),
    ("RX 7900 XTX", "gfx1100", 96, 2.5, 6, 96, 24, 960),
    ("RX 7900 XT", "gfx1100", 84, 2.4, 6, 80, 20, 800),
    ("RX 7900 GRE", "gfx1100", 80, 2.245, 6, 64, 16, 576),
    ("PRO W7900", "gfx1100", 96, 2.5, 6, 96, 48, 864),
    ("PRO W7800", "gfx1100", 70, 2.525, 6, 64, 32, 576),
    ("PRO W7800 48GB", "gfx1100", 70, 2.525, 6, 96, 48, 864),
    ("RX 7800 XT", "gfx1101", 60, 2.43, 4, 64, 16, 624),
    ("RX 7700 XT", "gfx1101", 54, 2.544, 4, 48, 12, 432),
    ("PRO W7700", "gfx1101", 48, 2.6, 4, 64, 16, 576),
    ("PRO V710", "gfx1101", 54, 2.0, 4, 56, 28, 448),
    ("RX 7600", "gfx1102", 32, 2.655, 2, 32, 8, 288),
    ("RX 7600 XT", "gfx1102", 32, 2.755, 2, 32, 16, 288),
    ("Radeon 780M", "gfx1103", 12, 2.7, 2, 0, None, 120),
    ("Radeon 760M", "gfx1103", 8, 2.6, 2, 0, None, 120),
    ("Radeon 890M", "gfx1150", 16, 2.9, 2, 0, None, 128),
    ("Radeon 880M", "gfx1150", 12, 2.9, 2, 0, None, 128),
    ("Radeon 8060S", "gfx1151", 40, 2.9, 2, 32, None, 256),
    ("Radeon 8050S", "gfx1151", 32, 2.8, 2, 32, None, 256),
    ("Radeon 860M", "gfx1152", 8, 3.0, 1, 0, None, 128),
    ("Radeon 840M", "gfx1152", 4, 2.9, 1, 0, None, 128),
    ("Radeon 820M", "gfx1153", 2, 2.8, 1, 0, None, 128),
    ("RX 9060 XT", "gfx1200", 32, 3.13, 4, 32, 16, 320),
    ("RX 9060 XT 8GB", "gfx1200", 32, 3.13, 4, 32, 8, 320),
    ("RX 9060", "gfx1200", 28, 2.99, 4, 32, 8, 288),
    ("RX 9070 XT", "gfx1201", 64, 2.97, 8, 64, 16, 640),
    ("RX 9070", "gfx1201", 56, 2.52, 8, 64, 16, 640),
    ("RX 9070 GRE", "gfx1201", 48, 2.79, 8, 48, 12, 432),
    ("AI PRO R9700", "gfx1201", 64, 2.92, 8, 64, 32, 645),
)

PRODUCTS: tuple[Target, ...] = tuple(
    Target(name, CHIPS[arch], cus, ghz, l2 * MIB, infinity * MIB, gib and gib * GIB, gbs)
    for name, arch, cus, ghz, l2, infinity, gib, gbs in _PRODUCT_ROWS
)

# A card whose dies have fewer CUs than its chip's usual ones: how many, and its number of dies.
_SMALL_DIES = {"gfx942": (20, 4)}  # the MI308X

_TARGET_ID = re.compile(r"(gfx\d{2,3}[0-9a-f])(?::(?:sramecc|xnack)[+-])*")
_NVIDIA = re.compile(r"nvidia|geforce|cuda|[rg]tx|^sm_?\d|^(g?[abhlv])\d{2,3}s?$")
# Desktop cards of one number have one chip. A laptop's, with M or S after it, may have another.
_DESKTOP_MODEL = re.compile(r"(mi\d{3}|[wvr]?\d{3,4})(?:x|xt|xtx|gre)?(?:\d\d?gi?b?)?")

_BY_SPELLING = {
    spelling(target.product) + memory: target
    for target in reversed(PRODUCTS)
    for memory in ("", *(f"{(target.memory_bytes or 0) // GIB}{u}" for u in ("g", "gb", "gib")))
}
_MEANINGS = {spelling(alias): meaning for alias, meaning in ALIASES.items()}
_UNLISTED_CHIPS = {spelling(product): arch for product, arch in CHIP_OF_UNLISTED.items()}


def find_target(name: str) -> Target:
    """Return the target for an arch ("gfx1101", "gfx942:xnack-") or a product ("RX 7800 XT")."""
    if not isinstance(name, str):
        raise UnknownArch(f"arch must be a string such as 'gfx1100', not {name!r}")
    text = unquoted(name).lower()
    spelt = spelling(text)
    if spelt in _MEANINGS:
        return find_target(_MEANINGS[spelt])
    if product := _BY_SPELLING.get(spelt):
        return product
    target_id = _TARGET_ID.fullmatch(text.removeprefix("amdgcn-amd-amdhsa--"))
    if target_id := target_id or _TARGET_ID.fullmatch(spelt):
        arch = target_id[1]
        if arch in CHIPS:
            return next(target for target in PRODUCTS if target.arch == arch)
        if arch[:-1] in FAMILY_STAND_INS:
            return _unlisted(arch)
    if text.partition(":")[0] in CHIPS:
        raise UnknownArch(
            f"unknown feature in arch {name!r}: only ':sramecc' and ':xnack', each followed by "
            "'+' or '-', may come after the target"
        )
    raise UnknownArch(
        f"unknown arch {name!r}: {_advice(spelt)} The targets are {', '.join(CHIPS)}; "
        "a product name such as 'RX 7800 XT' works too."
    )


def _advice(spelt: str) -> str:
    """Names that look alike belong to different chips, so likeness is never a reason to suggest."""
    if arch := _UNLISTED_CHIPS.get(spelt):
        return f"we know that product's chip, but not its size, so did you mean {arch!r}?"
    if meant := _same_chip(spelt):
        return f"did you mean {meant!r}?"
    if family := [arch for arch, chip in CHIPS.items() if chip.family.lower() == spelt]:
        return f"that is a family, so name one of its chips: {', '.join(family)}."
    if spelt in ("auto", "native", "default", "rocm", "hip"):
        return "leave it out to use this machine's GPU, where there is one."
    if _NVIDIA.search(spelt):
        return "only AMD's chips can be named. On an NVIDIA GPU, leave it out."
    if spelt.count("gfx") > 1:
        return "name one target."
    if _TARGET_ID.fullmatch(spelt):
        return "we have no kernels for that chip."
    return "`rocminfo | grep gfx` gives a card's target."


def _same_chip(spelt: str) -> str | None:
    if version := re.fullmatch(r"(\d\d?)\.(\d)\.(\d\d?)", spelt):  # as in HSA_OVERRIDE_GFX_VERSION
        spelt = f"{version[1]}{version[2]}{int(version[3]):x}"
    if number := re.fullmatch(r"[gfx]{0,4}(\d+a?)(x\w*)?", spelt):  # "1100", "gfx94", "gfx110X-all"
        start = f"gfx{number[1]}"
        if start in CHIPS or start in FAMILY_STAND_INS:
            return next(arch for arch in CHIPS if arch.startswith(start))
    model = _DESKTOP_MODEL.fullmatch(spelt)
    for target in PRODUCTS if model else ():
        listed = _DESKTOP_MODEL.fullmatch(spelling(target.product))
        if model and listed and listed[1] == model[1]:
            return target.product
    return None


@functools.cache  # so that it warns once
def _unlisted(arch: str) -> Target:
    stand_in = FAMILY_STAND_INS[arch[:-1]]
    warnings.warn(
        f"{arch} is not in inductor_rocm's target table, so it gets careful {stand_in.family} "
        f"defaults: the limits of {stand_in.arch} and one pipeline stage.",
        UnlistedArchWarning,
        stacklevel=3,
    )
    chip = replace(stand_in, arch=arch, tuned_stages=0)
    return replace(find_target(stand_in.arch), product=arch, chip=chip, memory_bytes=None)


def amd_device_target(*, arch: str, name: str, processors: int, memory_bytes: int) -> Target:
    """Return the target for a device as HIP describes it.

    The CU count and the memory are always the device's own, since partitioning and cut-down
    products change them. The rest comes from the product of that name, or else the nearest in size.
    """
    default = find_target(arch)
    cus = processors * (default.chip.cus_per_processor if _counts_pairs() else 1)
    nearest = min(
        [target for target in PRODUCTS if target.arch == default.arch] or [default],
        key=lambda t: (t != _BY_SPELLING.get(spelling(name)), abs(t.cus - cus)),
    )
    target = replace(nearest, product=name or default.arch, cus=cus, memory_bytes=memory_bytes)
    return _with_its_dies(target, nearest) if target.chip.cus_per_die else target


def _counts_pairs() -> bool:
    """Whether HIP counts RDNA's CUs in pairs. It reads the variable as "true" or a number."""
    return bool(re.match(r"true$|\s*[+-]?0*[1-9]", os.environ.get("GPU_ENABLE_WGP_MODE", "1")))


def _with_its_dies(device: Target, card: Target) -> Target:
    """A partition has its own dies' L2 and share of the bandwidth. The Infinity Cache is common."""
    cus_per_die, dies = _SMALL_DIES.get(device.arch, (0, 0))
    if cus_per_die and device.cus % cus_per_die == 0 and device.cus <= cus_per_die * dies:
        device = replace(device, chip=replace(device.chip, cus_per_die=cus_per_die))
    else:
        dies = card.dies
    return replace(
        device,
        l2_bytes=card.l2_bytes // card.dies * device.dies,
        bandwidth_gbs=card.bandwidth_gbs * min(device.dies / dies, 1),
    )
