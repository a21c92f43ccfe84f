"""Inductor's pointwise ops, as values. The functions that they name are in templates/hip."""

from __future__ import annotations

import torch

from inductor_rocm.codegen.fuser.dtypes import common_type, compute_type
from inductor_rocm.codegen.fuser.ir import Graph, Op, Unsupported, Value

Operand = Value | float

_SAME_NAME = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf erfc erfcx erfinv lgamma sigmoid atan2 hypot nextafter copysign
"""
# What each op is for floats, for integers and for booleans: a function, an operator, or "" if it
# gives its operand back. Where that is None, the operands become the next type to the left.
_OPS: dict[str, tuple[str | None, str | None, str | None]] = {
    **{name: (name, None, None) for name in _SAME_NAME.split()},
    "add": ("+", "wrapping_add", "either"),
    "sub": ("-", "wrapping_sub", "!="),
    "mul": ("*", "wrapping_mul", "both"),
    "neg": ("-", "wrapping_neg", None),
    "abs": ("fabs", "wrapping_abs", ""),
    "sign": ("sign", "sign", ""),
    "truediv": ("/", None, None),
    "truncdiv": (None, "trunc_div", None),
    "floordiv": (None, "floor_div", None),
    "mod": ("fmod", "trunc_mod", None),
    "remainder": ("float_remainder", "floor_mod", None),
    "pow": ("pow", "integer_pow", None),
    "fma": ("fma", None, None),
    "maximum": ("maximum", "maximum", "either"),
    "minimum": ("minimum", "minimum", "both"),
    "fmaximum": ("fmax", "maximum", "either"),
    "round": ("rint", "", ""),
    **{name: (name, "", "") for name in ("floor", "ceil", "trunc")},
    "bitwise_and": (None, "&", "both"),
    "bitwise_or": (None, "|", "either"),
    "bitwise_xor": (None, "^", "!="),
    "bitwise_not": (None, "~", "!"),
    "bitwise_left_shift": (None, "shift_left", None),
    "bitwise_right_shift": (None, "shift_right", None),
}
_SYNONYMS = {
    "mul_rn": "mul",  # nothing is fused or approximated in the first place
    "div_rn": "truediv",
    "fmod": "mod",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_PREDICATES = {"isnan": "is_nan", "isinf": "is_inf", "signbit": "sign_bit"}
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16)
_ROUNDINGS = {f"{name}_to_int": name for name in ("floor", "ceil", "trunc", "round")}


def is_softmax_term(value: Value) -> bool:
    """Whether it is `exp(x - max(x))`, in which the difference may be scaled."""
    if value.op is not Op.CALL or value.detail != "exp":
        return False
    (power,) = value.args
    if power.op is Op.INFIX and power.detail in "*/" and not power.args[1].per_element:
        power = power.args[0]
    if power.op is not Op.INFIX or power.detail != "-" or power.args[1].op is not Op.FIELD:
        return False
    x, most = power.args
    (state,) = most.args
    return state.args == (x,) and (state.detail.startswith("Max") or most.detail == "max")


def _is_softmax_sum(value: Value) -> bool:
    if value.op is not Op.FIELD:
        return False
    (state,) = value.args
    if state.detail.startswith("Sum"):
        return is_softmax_term(state.args[0])
    return state.detail.startswith("Softmax") and value.detail == "sum"


class Ops:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __call__(self, name: str, *args: object, **kwargs: object) -> Value:
        """Apply the op that Inductor calls `name`."""
        if special := getattr(self, f"_op_{name}", None):
            return special(*args, **kwargs)
        if name in _ROUNDINGS:
            return self("to_dtype", self(_ROUNDINGS[name], args[0]), *args[1:], **kwargs)
        name = _SYNONYMS.get(name, name)
        if not any(name in table for table in (_OPS, _COMPARISONS, _LOGIC, _PREDICATES)):
            raise Unsupported(f"the fuser has no op {name!r}")
        operands = self._alike(*args)
        if name in _COMPARISONS:
            return self._graph.make(Op.INFIX, torch.bool, *operands, detail=_COMPARISONS[name])
        if name in _LOGIC:
            return self._from_table(_LOGIC[name], self._all_as(torch.bool, operands))
        if name in _PREDICATES:
            floats = self._all_as(common_type(operands[0].dtype, torch.float32), operands)
            return self._graph.make(Op.CALL, torch.bool, *floats, detail=_PREDICATES[name])
        return self._from_table(name, operands)

    def _from_table(self, name: str, operands: list[Value]) -> Value:
        dtype = operands[0].dtype
        column = 0 if dtype.is_floating_point else 2 if dtype is torch.bool else 1
        form = _OPS[name][column]
        if form is None and column == 0:
            raise Unsupported(f"the fuser has no op {name!r} for {dtype}")
        if form is None:
            if name == "fma":
                return self("add", self("mul", *operands[:2]), operands[2])
            wider = (torch.float32, torch.int32)[column - 1]
            return self._from_table(name, self._all_as(wider, operands))
        if not form:
            return operands[0]
        op = Op.CALL if form.isidentifier() else Op.INFIX if len(operands) == 2 else Op.PREFIX
        return self._graph.make(op, dtype, *operands, detail=form)

    def _alike(self, *operands: object) -> list[Value]:
        values = [self._value(operand) for operand in operands]
        return self._all_as(common_type(*(value.dtype for value in values)), values)

    def _all_as(self, dtype: torch.dtype, values: list[Value]) -> list[Value]:
        return [self._graph.cast(value, dtype) for value in values]

    def _value(self, operand: object) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, int | float):
            raise Unsupported(f"the fuser cannot compute with a {type(operand).__name__}")
        if isinstance(operand, bool | float):
            dtype = torch.bool if isinstance(operand, bool) else torch.float32
        else:
            dtype = torch.int32 if abs(operand) < 2**31 else torch.int64
        return self._graph.constant(operand, dtype)

    def _op_constant(self, value: float, dtype: torch.dtype) -> Value:
        return self._graph.constant(value, compute_type(dtype))

    def _op_identity(self, x: Value) -> Value:
        return x

    def _op_square(self, x: Value) -> Value:
        return self("mul", x, x)

    def _op_truediv(self, a: Operand, b: Operand) -> Value:
        """Softmax multiplies by the reciprocal, as ATen does. Its divisor is at least 1."""
        top, bottom = self._alike(a, b)
        if top.per_element and _is_softmax_sum(bottom):
            return self("mul", top, self("reciprocal", bottom))
        return self._from_table("truediv", [top, bottom])

    def _op_reciprocal(self, x: Value) -> Value:
        return self("truediv", 1, x)

    def _op_int_truediv(self, a: Operand, b: Operand) -> Value:
        return self("truediv", *self._all_as(torch.float64, self._alike(a, b)))

    def _op_relu(self, x: Value) -> Value:
        zero = self._graph.constant(0, x.dtype)
        return self("where", self("lt", x, zero), zero, x)

    def _op_where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        choices = self._alike(a, b)
        test = self._graph.cast(self._value(condition), torch.bool)
        return self._graph.make(Op.SELECT, choices[0].dtype, test, *choices)

    def _op_ldexp(self, x: Value, n: Value) -> Value:
        x = self._graph.cast(x, common_type(x.dtype, torch.float32))
        exponent = self._graph.cast(n, torch.int32)
        return self._graph.make(Op.CALL, x.dtype, x, exponent, detail="ldexp")

    def _op_to_dtype(
        self,
        x: Operand,
        dtype: torch.dtype,
        src_dtype: torch.dtype | None = None,
        use_compute_types: bool = True,
    ) -> Value:
        """As in all of Inductor, a 16-bit float is rounded here only if that is asked for."""
        held = compute_type(dtype)
        return self._graph.cast(self.converted(x, held if use_compute_types else dtype), held)

    def converted(self, x: Operand, dtype: torch.dtype) -> Value:
        """Convert as PyTorch does, also to a type that is only for storage."""
        value = self._value(x)
        if value.dtype is dtype:
            return value
        if value.dtype.is_floating_point and dtype in _NARROW_INTEGERS:
            value = self._graph.cast(value, torch.int32)  # C++ wraps round only from an integer
        return self._graph.cast(self._graph.cast(value, compute_type(dtype)), dtype)

    def _op_to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        held = compute_type(dtype)
        bits = self._graph.make(Op.CALL, dtype, self.converted(x, src_dtype), detail="bit_cast")
        return self._graph.cast(bits, held)

    def _op_rand(self, seed: Value, offset: Value) -> Value:
        return self._graph.make(Op.CALL, torch.float32, seed, offset, detail="random_uniform")

    def _op_randn(self, seed: Value, offset: Value) -> Value:
        return self._graph.make(Op.CALL, torch.float32, seed, offset, detail="random_normal")

    def _op_randint64(self, seed: Value, offset: Value, low: Operand, high: Operand) -> Value:
        limits = self._alike(low, high)
        return self._graph.make(
            Op.CALL, torch.int64, seed, offset, *limits, detail="random_integer"
        )
