"""The names that people and tools give to AMD's cards and chips, reduced to one spelling.

Which chip a card or a processor has is from ROCm's compatibility lists.
"""

from __future__ import annotations

import re

# What rocminfo, lspci, Windows and AMD's site put round a model's number.
_DECORATION = re.compile(
    r"\((tm|r)\)|[™®©]|^\s*(marketing name|card series|name)\s*:|amdgcn-amd-amdhsa-+"
    r"|advanced micro devices,? inc\.?|\[amd/ati\]"
)
_BRAND_WORDS = re.compile(
    r"\b(amd|ati|radeon|instinct|graphics|rx|ai|pro|oam|vf|lp|dual slot|gpu|apu|accelerator"
    r"|processor|card|hbm\d\w?|gddr\d)\b"
)

# A name that stands for a listed product, or for a chip.
ALIASES = {
    alias: meaning
    for meaning, aliases in {
        "MI250": ("MI250X/MI250",),  # the driver has one name for the two
        "Radeon 8060S": ("Ryzen AI Max+ 395", "Ryzen AI Max+ 392", "Ryzen AI Max+ 388"),
        "Radeon 8050S": ("Ryzen AI Max 390", "Ryzen AI Max 385"),
        "Radeon 890M": tuple(f"Ryzen AI 9 HX {number}" for number in (370, 375, 470, 475)),
        "Radeon 880M": ("Ryzen AI 9 365", "Ryzen AI 9 465"),
        "Radeon 860M": ("Ryzen AI 7 350", "Ryzen AI 7 450"),
        "Radeon 840M": ("Ryzen AI 5 340",),
        "Radeon 820M": ("Ryzen AI 5 330",),
        "Radeon 680M": ("Ryzen 7 6800U", "Ryzen 7 6800H", "Ryzen 7 7735HS", "Ryzen 9 6900HX"),
        "Radeon 780M": (
            *(f"Ryzen 7 {model}" for model in ("7840U", "7840HS", "8840U", "8845HS", "8700G")),
            *(f"Ryzen 9 {model}" for model in ("7940HS", "8945HS")),
        ),
        "Radeon 760M": tuple(f"Ryzen 5 {model}" for model in ("7640U", "7640HS", "8600G")),
        "gfx908": ("Arcturus", "CDNA1"),
        "gfx90a": ("Aldebaran", "CDNA2"),
        "gfx942": ("Aqua Vanjaram", "CDNA3"),
        "gfx950": ("CDNA4",),
        "gfx1030": ("Navi 21", "Sienna Cichlid"),
        "gfx1031": ("Navi 22",),
        "gfx1032": ("Navi 23",),
        "gfx1034": ("Navi 24",),
        "gfx1035": ("Rembrandt",),
        "gfx1100": ("Navi 31",),
        "gfx1101": ("Navi 32",),
        "gfx1102": ("Navi 33",),
        "gfx1103": ("Phoenix", "Hawk Point"),
        "gfx1150": ("Strix Point",),
        "gfx1151": ("Strix Halo",),
        "gfx1152": ("Krackan Point",),
        "gfx1200": ("Navi 44",),
        "gfx1201": ("Navi 48",),
    }.items()
    for alias in aliases
}

# Products of which we know the chip, but not the CUs, clock and memory.
CHIP_OF_UNLISTED = {
    product: arch
    for arch, products in {
        "gfx950": ("MI350P",),
        "gfx1031": ("RX 6800M", "RX 6700M"),
        "gfx1032": ("RX 6600M", "RX 6650M", "RX 6700S", "RX 6800S"),
        "gfx1101": ("RX 7700",),
        "gfx1102": ("RX 7700S", "RX 7650 GRE", "RX 7400"),
        "gfx1151": ("Ryzen AI Max PRO 380",),
        "gfx1201": ("AI PRO R9600D", "AI PRO R9700S"),
    }.items()
    for product in products
}


def spelling(name: str) -> str:
    """Reduce "AMD Radeon(TM) RX 7800 XT", "rx7800xt" and "7800 XT" to "7800xt"."""
    text = _DECORATION.sub(" ", name.lower())
    text = re.sub(r"\((gfx\w+|rev \w+)\)\s*$", "", text.strip()) or text
    text = re.split(r"\sw/|\swith\s", text)[-1]  # "AMD RYZEN AI MAX+ 395 w/ Radeon 8060S"
    text = re.sub(r"(?<=\w)\s*\[.*\]", "", text)  # "Navi 31 [Radeon RX 7900 XT/7900 XTX]"
    words = _BRAND_WORDS.sub("", re.sub(r"[\s_\u2010-\u2015-]+", " ", text))
    return re.sub(r"^(radeon)?(rx|pro)?", "", re.sub(r"[\s+]", "", words))
