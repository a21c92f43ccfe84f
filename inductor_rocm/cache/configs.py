"""Kernel configs as data. They reach kernel source, so they hold only range-checked integers."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

from inductor_rocm.cache import fields
from inductor_rocm.cache.entry import Config
from inductor_rocm.cache.errors import NewerFormat
from inductor_rocm.heuristics import AttentionConfig, GemmConfig
from inductor_rocm.heuristics.conv import ConvConfig
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.heuristics.gemm.packed import StreamConfig
from inductor_rocm.heuristics.gemm.projection import ProjectionConfig
from inductor_rocm.heuristics.gemm.vector import VectorConfig

_TILES = tuple(2**power for power in range(13))
_ANY_SMALL = range(1025)


@dataclasses.dataclass(frozen=True)
class _Kind:
    """A config class. A field that is added to one needs a default that keeps the old behaviour."""

    cls: type[Any]
    allowed: Mapping[str, range | tuple[int, ...]]  # for fields narrower than _ANY_SMALL


_GEMM_FIELDS: Mapping[str, range | tuple[int, ...]] = {
    "block_m": _TILES,
    "block_n": _TILES,
    "block_k": _TILES,
    "num_warps": (1, 2, 4, 8, 16, 32),
    "num_stages": range(1, 17),
    "split_k": range(1, 1025),
    "group_m": range(1, 1025),
    "matrix_instr_nonkdim": (0, 4, 16, 32),
    "waves_per_eu": range(17),
    "kpack": (1, 2),
    "xcds": range(1, 65),
}
_STREAM_FIELDS = {**_GEMM_FIELDS, "lanes_n": _TILES, "lanes": range(3)}
# The names are stored, so they never change. A new op adds a row.
_KINDS = {
    "gemm": _Kind(GemmConfig, _GEMM_FIELDS),
    "hip_gemm": _Kind(HipGemmConfig, _GEMM_FIELDS),
    "hip_vector": _Kind(VectorConfig, _GEMM_FIELDS),
    "hip_stream": _Kind(StreamConfig, _STREAM_FIELDS),
    "hip_projection": _Kind(ProjectionConfig, {**_STREAM_FIELDS, "teams": (2, 4, 8, 16)}),
    "conv": _Kind(ConvConfig, {**_GEMM_FIELDS, "strip": (0, *_TILES[:5]), "merged": _TILES[:6]}),
    "attention": _Kind(
        AttentionConfig,
        {
            **_GEMM_FIELDS,
            "splits": range(1, 1025),
            "key_parts": range(1, 33),
            "slice_width": (0, 16, 32, 64),
        },
    ),
}
_NAMES = {kind.cls: name for name, kind in _KINDS.items()}


def register_config(name: str, cls: type[Any]) -> None:
    """Let the cache hold the configs of an op from outside this package."""
    _KINDS[name], _NAMES[cls] = _Kind(cls, _GEMM_FIELDS), name


def encode_config(config: Config) -> dict[str, Any]:
    return {"kind": _NAMES[type(config)], **vars(config)}


def decode_config(data: object) -> Config:
    if not isinstance(data, dict):
        raise fields.invalid("config", data, "an object, or null for the library")
    try:
        return _decode(**data)
    except TypeError:  # a list or an object cannot be hashed; the checks will name it
        return _decode.__wrapped__(**data)


# A few hundred configs recur in every entry. `typed` keeps `true` from passing as a cached 1.
@functools.lru_cache(maxsize=4096, typed=True)
def _decode(**data: object) -> Config:
    name = fields.text(data.pop("kind", None), "config.kind")
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise fields.invalid("config.kind", name, 'a lower-case name such as "gemm"')
    if name not in _KINDS:
        raise NewerFormat(f"config is of the unknown kind {fields.quote(name)}")
    kind = _KINDS[name]
    declared = dataclasses.fields(kind.cls)
    required = {field.name for field in declared if field.default is dataclasses.MISSING}
    fields.record(data, "config", required, {field.name for field in declared})
    values = {
        field: fields.integer(value, f"config.{field}", kind.allowed.get(field, _ANY_SMALL))
        for field, value in data.items()
    }
    return kind.cls(**values)
