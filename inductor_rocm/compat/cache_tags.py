"""The tag that PyTorch puts into its caches' keys. In our compiles, ours follows the user's."""

from __future__ import annotations

import contextlib

from torch.compiler import config

_SEPARATOR = "|inductor_rocm:"


def with_ours(digest: str) -> str:
    return f"{config.cache_key_tag}{_SEPARATOR}{digest}"


def without_ours() -> str:
    return config.cache_key_tag.partition(_SEPARATOR)[0]


def in_force(tag: str) -> contextlib.AbstractContextManager[None]:
    return config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
