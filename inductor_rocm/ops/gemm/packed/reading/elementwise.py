"""Apply an elementwise op of the graph to what is known of its operands."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.ops.gemm.packed.reading import values, words
from inductor_rocm.ops.gemm.packed.reading.closed_forms import (
    INTEGERS,
    WIDE_FLOATS,
    cast,
    closed_form,
)
from inductor_rocm.ops.gemm.packed.reading.indices import Region, Unreadable
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.reading.values import Formula, Table, Value, constant, is_integer
from inductor_rocm.ops.gemm.packed.reference import COMPARISONS, OPS

_NAMES = {
    **{name: name for name in ("add", "sub", "mul", "div", "where", "fmod", *COMPARISONS)},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{f"__{name}__": name for name in ("and", "or", "xor")},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), "shl"),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), "shr"),
    "true_divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
}
_ROUNDED = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}
_COMPOUND = ("ldexp", "addcmul", "addcdiv", "fma")
_LIMITS = {"clamp_min": "lt", "clamp_max": "gt"}
_ARITHMETIC = ("add", "sub", "mul", "div")


def is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_named = hasattr(node.target, "overloadpacket") and _name(node) in (*_NAMES, *_COMPOUND)
    is_pointwise = torch.Tag.pointwise in tags or is_named or fills_by_a_mask(node)
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags


def fills_by_a_mask(node: Node) -> bool:
    """`x[mask] = number`."""
    if node.target is not torch.ops.aten.index_put.default:
        return False
    traced: Any = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
    x, (mask, *others), new, *_ = traced
    is_mask = not others and mask.dtype == torch.bool and str(mask.shape) == str(x.shape)
    return is_mask and not new.dim()


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__  # type: ignore[union-attr]


def converted(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, values.Word) and is_integer(value.dtype) and is_integer(dtype):
        return words.converted(value, dtype)
    # What a float that is out of range becomes as an integer differs between devices.
    truncates = value.dtype.is_floating_point and is_integer(dtype)
    if table := values.as_table(value):
        with contextlib.suppress(RuntimeError):  # PyTorch lacks some conversions
            entries = table.values.to(dtype)
            if not truncates or entries.double().equal(table.values.double().trunc()):
                return values.pruned(Table(table.bits, entries))
    if truncates or not {value.dtype, dtype} <= {*WIDE_FLOATS, *INTEGERS, torch.bool}:
        raise Unreadable(f"it converts {value.dtype} to {dtype}")
    return cast(value, dtype)


def applied(node: Node, operands: Mapping[Node, Value], region: Region) -> Value:
    """Follow the bits if that is possible, or else make a table, or else keep the op."""
    try:
        kept: Value | Unreadable = _kept(node, operands)
    except Unreadable as refusal:
        kept = refusal
    if isinstance(kept, Formula) and is_integer(kept.dtype) and len(kept.args) == 2:
        one, other = map(values.as_word, kept.args)
        if one and other and (word := words.applied(kept.op, one, other)):
            return word
    table = _tabulated(node, operands, region)
    if table and not (isinstance(kept, Formula) and _spoils_a_closed_form(kept, table)):
        return table
    if isinstance(kept, Unreadable):
        raise kept
    if isinstance(kept, Formula) and not _is_supported(kept):
        raise Unreadable(f"it applies {node.target} to {kept.args[0].dtype}")
    return kept


def _tabulated(node: Node, operands: Mapping[Node, Value], region: Region) -> Table | None:
    tables = {source: table for source, x in operands.items() if (table := values.as_table(x))}
    bits = values.joint_bits([*tables.values()], region) if len(tables) == len(operands) else None
    if bits is None:
        return None
    # Once spread out, a tensor with no axes would have more say in the dtype, or be no number.
    traced = {source: source.meta["val"] for source in tables}
    is_mixed = len({each.dtype for each in traced.values()}) > 1
    if is_mixed and any(tables[source].bits and not x.dim() for source, x in traced.items()):
        return None

    def entries(source: Node) -> torch.Tensor:
        table = tables[source]
        is_scalar = traced[source].dim() == 0 and not table.bits
        return table.values[0] if is_scalar else values.spread(table, bits)

    args, kwargs = torch.fx.map_arg(Subgraph.arguments(node), entries)
    try:
        result = node.target(*args, **kwargs).reshape(-1)  # type: ignore[operator]
    except RuntimeError:  # a division by zero, say, or a dtype that the op lacks on the CPU
        return None
    return values.pruned(Table(bits, result)) if result.dtype == node.meta["val"].dtype else None


def _spoils_a_closed_form(formula: Formula, result: Table) -> bool:
    """`code * 0.02` rounds, so its table would have to be looked up. Multiplying is faster."""
    varying = [table for x in formula.args if (table := values.as_table(x)) and table.bits]
    is_arithmetic = formula.op in _ARITHMETIC and formula.dtype in WIDE_FLOATS
    if not (is_arithmetic and len(varying) == 1 and result.bits):
        return False
    return closed_form(result) is None and closed_form(varying[0]) is not None


def _kept(node: Node, operands: Mapping[Node, Value]) -> Value:
    name, dtype = _name(node), node.meta["val"].dtype
    given, named = Subgraph.arguments(node)
    args, keywords = list(given), dict(named)
    if node.target is torch.ops.prims.div.default:
        keywords["rounding_mode"] = "trunc" if is_integer(dtype) else None
    op = _ROUNDED[keywords.pop("rounding_mode", None)] if name == "div" else _NAMES.get(name)
    if name in _COMPOUND or (name in ("add", "sub") and keywords.get("alpha", 1) != 1):
        return _compound(name, args, keywords, operands, dtype)
    if name in _LIMITS and len(args) == 2 and not keywords:
        x, limit = (_operand(each, operands, dtype) for each in args)
        if values.number_of(limit) is None or math.isnan(values.number_of(limit)):
            raise Unreadable("it clamps to a limit that is no constant")
        is_beyond = Formula(_LIMITS[name], (x, limit), torch.bool)
        return Formula("where", (is_beyond, limit, x), dtype)
    if name in ("neg", "reciprocal"):
        op, args = ("mul", [*args, -1]) if name == "neg" else ("div", [1, *args])
    if name == "bitwise_not" and is_integer(dtype):
        op, args = "xor", [*args, -1 if dtype.is_signed else torch.iinfo(dtype).max]
    if op is None or keywords.pop("alpha", 1) != 1 or keywords or len(args) != 2 + (op == "where"):
        raise Unreadable(f"it applies {node.target}")
    traced = [x.meta["val"] if isinstance(x, Node) else x for x in args]
    common = torch.result_type(*traced) if op in COMPARISONS else dtype

    def operand(x: Any) -> Value:
        is_number = not isinstance(x, Node) or not x.meta["val"].dim()  # which is not rounded first
        is_wide = is_number and common in WIDE_FLOATS and op in _ARITHMETIC
        return _operand(x, operands, torch.float32 if is_wide else common)

    conditions = [operands[args.pop(0)]] if op == "where" else []
    return Formula(op, (*conditions, *map(operand, args)), dtype)


def _operand(x: Any, operands: Mapping[Node, Value], dtype: torch.dtype) -> Value:
    if isinstance(x, Node):
        return converted(operands[x], dtype)
    if is_integer(dtype) and not torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max:
        raise Unreadable(f"it has a number that {dtype} cannot hold")
    return constant(x, dtype)


def _compound(
    name: str,
    args: list[Any],
    keywords: dict[str, Any],
    operands: Mapping[Node, Value],
    dtype: torch.dtype,
) -> Value:
    """An op that PyTorch computes in several steps, and rounds once."""
    if dtype not in WIDE_FLOATS:
        raise Unreadable(f"it applies {name} to {dtype}")

    def wide(x: Any) -> Value:
        return _operand(x, operands, torch.float32)

    def apply(op: str, *values: Value) -> Value:
        return Formula(op, values, torch.float32)

    if name == "ldexp":
        if (exponents := values.as_table(operands[args[1]])) is None:
            raise Unreadable("its exponents have more than 8 bits")
        return converted(
            apply("mul", wide(args[0]), Table(exponents.bits, exponents.values.float().exp2())),
            dtype,
        )
    first, term, *factors = map(wide, args[::-1] if name == "fma" else args)
    if (factor := keywords.get("alpha", keywords.get("value", 1))) != 1:
        term = apply("mul", wide(factor), term)
    term = apply("div" if name == "addcdiv" else "mul", term, *factors) if factors else term
    return converted(apply("sub" if name == "sub" else "add", first, term), dtype)


def _is_supported(formula: Formula) -> bool:
    op, dtype = formula.op, formula.args[-1].dtype
    if op == "cast":
        return True
    if op in ("floordiv", "mod"):
        return dtype in INTEGERS and (values.number_of(formula.args[1]) or 0) > 0
    if op in ("and", "or", "xor", "shl", "shr"):
        return dtype in INTEGERS
    return op in OPS and dtype in (*WIDE_FLOATS, *INTEGERS)
