"""A WMMA under a store's mask.

Triton 3.6's LLVM may move a WMMA into the branch of a masked store. The instruction reads all
lanes, and there the masked ones supply garbage. So whatever is stored under a mask after a
`tl.dot` is pinned before the branch.
"""

from __future__ import annotations

from typing import Any

from inductor_rocm.compat.triton_fixes.base import Correction, pinned

_FIXED_IN = (3, 8)


class PinnedProducts(Correction):
    def dot(self, *args: Any, **kwargs: Any) -> Any:
        self.build.has_product = True
        return super().dot(*args, **kwargs)

    def store(self, ptr: Any, val: Any, mask: Any, boundary_check: Any, *args: Any) -> Any:
        if mask is not None or boundary_check:
            val = self._kept_out(val)
        return super().store(ptr, val, mask, boundary_check, *args)

    def atom_red_typechecking_impl(self, ptr: Any, val: Any, *args: Any) -> Any:
        """Every atomic that can have a mask passes through here, and always gets a branch."""
        return super().atom_red_typechecking_impl(ptr, self._kept_out(val), *args)

    def _kept_out(self, value: Any) -> Any:
        build = self.build
        may_move = build.chip.matrix_unit == "wmma" and build.release < _FIXED_IN
        if not (may_move and build.has_product) or build.origin.pins_products:
            return value
        return value if value.dtype.is_ptr() else self.call(pinned, value)
