"""Signed `tl.atomic_max` and `tl.atomic_min`.

On some chips Triton first joins the lanes that name one address, and compares them as unsigned. It
does so only if the atomic's result is unused, so we give the result a use. Inductor writes no such
atomic, but a model's own kernel may.
"""

from __future__ import annotations

from typing import Any

from inductor_rocm.compat.triton_fixes.base import Correction, pinned


class SignedAtomics(Correction):
    def atomic_max(self, *args: Any, **kwargs: Any) -> Any:
        return self._used(super().atomic_max(*args, **kwargs))

    def atomic_min(self, *args: Any, **kwargs: Any) -> Any:
        return self._used(super().atomic_min(*args, **kwargs))

    def _used(self, result: Any) -> Any:
        if self.build.chip.merges_atomics and result.dtype.is_int_signed():
            return self.call(pinned, result)
        return result
