"""The kernels' tunable settings."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields

ITEM_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4, "int8": 1, "fp8": 1}
# For each format that can be asked for by name, the bits of a weight with its share of the scales.
WEIGHT_BITS = {
    "int8": 8,
    "int8-groups": 8.1875,
    "int4": 4.25,
    "compressed-tensors": 4.125,
    "gptq": 4.15625,
    "gptq-int8": 8.1875,
    "awq": 4.15625,
    "fp8": 8,
    "fp8-rows": 8,
    "fp8-blocks": 8,
    "mxfp4": 4.25,
    "nf4": 4.5,
    "nf4-nested": 4.125,
    "q4_0": 4.5,
    "q4_1": 5,
    "q5_0": 5.5,
    "q5_1": 6,
    "q8_0": 8.5,
    "q2_k": 2.625,
    "q3_k": 3.4375,
    "q4_k": 4.5,
    "q5_k": 5.5,
    "q6_k": 6.5625,
    "iq4_nl": 4.5,
    "iq4_xs": 4.25,
    "gguf-mxfp4": 4.25,
}
LAYOUTS = ("rc", "rr", "cr", "cc")


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How the GEMM template is tiled and compiled."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1
    group_m: int = 8
    matrix_instr_nonkdim: int = 0  # 0 leaves the choice to Triton
    waves_per_eu: int = 0  # the occupancy that the compiler must leave room for; 0 for any
    kpack: int = 1  # matrix instructions fed by one LDS read
    xcds: int = 1  # the dies, each with its own L2, that the tile order keeps apart

    def __str__(self) -> str:
        return _describe(self, f"{self.block_m}x{self.block_n}x{self.block_k}")

    def compiler_options(self) -> dict[str, int]:
        """The options for Triton's AMD back end that this config sets."""
        return _compiler_options(self)


@dataclass(frozen=True)
class AttentionConfig:
    """How an attention template is tiled and compiled. `GemmConfig` explains what the two share."""

    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    splits: int = 1  # in decoding, the ranges that the keys are cut into
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1
    xcds: int = 1
    key_parts: int = 1  # the fewest that `head_parts` may hold a query or a key in
    # If not 0, a backward kernel saves registers: it reads its rows again at each step, in slices.
    slice_width: int = 0

    def __str__(self) -> str:
        return _describe(self, f"{self.block_m}x{self.block_n}")

    def compiler_options(self) -> dict[str, int]:
        """The options for Triton's AMD back end that this config sets."""
        return _compiler_options(self)


def _describe(config: GemmConfig | AttentionConfig, tile: str) -> str:
    changed = (
        f"{field.name}={getattr(config, field.name)}"
        for field in fields(config)
        if field.default not in (MISSING, getattr(config, field.name))
    )
    return " ".join([f"{tile} w{config.num_warps} s{config.num_stages}", *changed])


def _compiler_options(config: GemmConfig | AttentionConfig) -> dict[str, int]:
    defaults = {"matrix_instr_nonkdim": 0, "waves_per_eu": 0, "kpack": 1}
    options = {name: getattr(config, name) for name in defaults}
    return {name: value for name, value in options.items() if value != defaults[name]}
