"""Read one element of a tensor as a term. What cannot be read further is a leaf."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from inductor_rocm.compat.tape import Value, fixed_float
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import BOOL, FLOAT, INT, Term
from inductor_rocm.ops.attention.reading import places
from inductor_rocm.ops.attention.reading.places import Place, Size, Unreadable
from inductor_rocm.tuning.dtypes import FLOATS, NAMES

_DTYPES = ("bool", *terms.INTEGER_RANGES, *FLOATS)
_LONGEST_TEXT = 6000  # of a term, which is about 150 ops; each step might double it
_DEEPEST, _MOST_STEPS = 60, 4000


def dtype_name(dtype: torch.dtype) -> str:
    if (name := NAMES.get(dtype)) not in _DTYPES:
        raise Unreadable
    return name


class Elements:
    """Serves one call of attention. `leaves` grows as it reads."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._depth = device, 0
        self._sizes: dict[str, Value] = {}  # the dynamic ones that a term needs, as tensors
        self._known: dict[object, Term | None] = {}
        self.leaves: list[Value] = []

    def read(self, value: Value, place: Place) -> Term:
        """No gradient flows through a term, so a value that needs one is unreadable."""
        is_trained = value.requires_grad and torch.is_grad_enabled()
        if is_trained or any(statically_known_true(size == 0) for size in value.shape):
            raise Unreadable
        if value.dtype == torch.float64 and value.shape:  # a term would round it
            raise Unreadable
        key = value, places.spelled(place)
        if key not in self._known:
            self._known[key] = None
            self._known[key] = self._formula_or_leaf(value, place)
        if (term := self._known[key]) is None:
            raise Unreadable
        return term

    def number(self, size: Size) -> Term:
        if isinstance(size, torch.SymInt) and size.node.maybe_as_int() is None:
            if str(size) not in self._sizes:
                self._sizes[str(size)] = Value(
                    torch.full((), size, dtype=torch.int64, device=self._device)
                )
            return self._leaf(self._sizes[str(size)], [])
        return terms.constant(int(size))

    def index(self, place: Place, axis: int) -> Term:
        return places.index(place[axis], self.number)

    def operand(self, given: Any, place: Place, dtype: torch.dtype) -> Term:
        """A tensor that broadcasts to `place`, or a number, converted to `dtype`."""
        if isinstance(given, Value):
            term = self.read(given, places.broadcast(place, given.shape))
        elif isinstance(given, bool | float):
            term = terms.constant(given)
        elif isinstance(given, torch.SymFloat) and (number := fixed_float(given)) is not None:
            term = terms.constant(number)
        elif isinstance(given, int | torch.SymInt):
            term = self.number(given)
        else:
            raise Unreadable
        # A float64 number is most often one that Python gave, on its way to a narrower tensor.
        name = "fp32" if dtype == torch.float64 and term.is_constant else dtype_name(dtype)
        if term.kind == FLOAT and name in terms.INTEGER_RANGES:
            raise Unreadable
        is_held = isinstance(given, Value) and given.dtype == dtype
        return term if is_held else terms.converted(term, name)

    def _formula_or_leaf(self, value: Value, place: Place) -> Term:
        term = None
        if value.call and self._depth < _DEEPEST and len(self._known) < _MOST_STEPS:
            self._depth += 1
            try:
                term = self._formula(value, place)
            except Unreadable:
                pass
            finally:
                self._depth -= 1
        if term is None or len(term.text) > _LONGEST_TEXT:
            return self._leaf(value, place)
        if _is_better_stored(term) and self._can_load(value):
            return self._leaf(value, place)
        return term

    def _formula(self, value: Value, place: Place) -> Term | None:
        assert value.call is not None
        name, args, keywords, _ = value.call
        if name.startswith("lift_fresh") and (number := args[0].constant()) is not None:
            return self.operand(number, place, value.dtype)
        if behind := places.behind_view(value, place, self.number):
            return self.read(*behind)
        if name in _POINTWISE:
            return _pointwise(self, value, place, name, args, keywords)
        return _RULES[name](self, value, place, *args) if name in _RULES else None

    def _can_load(self, value: Value) -> bool:
        is_here = value.tensor.device == self._device
        return is_here and value.is_current and NAMES.get(value.dtype) in _DTYPES

    def _leaf(self, value: Value, place: Place) -> Term:
        if not self._can_load(value):
            raise Unreadable
        if value not in self.leaves:
            self.leaves.append(value)
        steps = enumerate(value.tensor.stride())
        at = [
            terms.ZERO if statically_known_true(s == 0) else self.index(place, a) for a, s in steps
        ]
        return terms.load(self.leaves.index(value), dtype_name(value.dtype), at)


def is_stored(term: Term) -> bool:
    """Whether it is a row of a tensor, or needs a tensor with an element for each score."""
    if term.op == "load" and all(each.op in ("axis", "constant") for each in term.args):
        return "n" in term.axes
    for load in (each for each in term.walk() if each.op == "load"):
        exact = [x.axes for x in load.args if all(y.op != "floordiv" for y in x.walk())]
        if any("m" in one and "n" in other for one, other in itertools.permutations(exact, 2)):
            return True
    return False


def _is_better_stored(term: Term) -> bool:
    """A row of floats, such as ALiBi's slopes, is computed once. A choice may be a mask."""
    if term.kind != FLOAT or term.is_constant or term.axes >= {"m", "n"}:
        return False
    ops = {each.op for each in term.walk()}
    return term.op != "load" and "where" not in ops and bool(ops & {"load", "div", "log", "sqrt"})


# Elementwise ops. Their operands have been converted to one dtype.


def _negative(x: Term) -> Term:
    return terms.apply("mul", x, terms.constant(-1.0 if x.kind == FLOAT else -1))


def _by_kind(truth: Callable[..., Term] | None, op: str | None, *kinds: str) -> Callable[..., Term]:
    """What an op does to truth values, and its name for these kinds of number, or for both."""

    def rule(*args: Term) -> Term:
        if args[0].kind == BOOL and truth:
            return truth(*args)
        if op is None or args[0].kind not in (kinds or (INT, FLOAT)):
            raise Unreadable
        return terms.apply(op, *args)

    return rule


def _table(rows: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: rule for names, rule in rows.items() for name in names.split()}


_add = _by_kind(terms.any_of, "add")
_COMPARISONS = _table(
    {
        "lt": functools.partial(terms.compared, "lt"),
        "le": functools.partial(terms.compared, "le"),
        "eq": functools.partial(terms.compared, "eq"),
        "gt": lambda a, b: terms.compared("lt", b, a),
        "ge": lambda a, b: terms.compared("le", b, a),
        "ne": lambda a, b: terms.negated(terms.compared("eq", a, b)),
    }
)
_POINTWISE = _COMPARISONS | _table(
    {
        "bitwise_and logical_and": _by_kind(terms.all_of, None),
        "bitwise_or logical_or": _by_kind(terms.any_of, None),
        "bitwise_not logical_not": _by_kind(terms.negated, None),
        "bitwise_xor logical_xor": _by_kind(_COMPARISONS["ne"], None),
        "add": _add,
        "sub": lambda a, b: _add(a, _negative(b)),
        "rsub": lambda a, b: _add(b, _negative(a)),
        "neg": _negative,
        "mul": _by_kind(terms.all_of, "mul"),
        "div": _by_kind(None, "div", FLOAT),
        "floor_divide": _by_kind(None, "floordiv", INT),
        "remainder": _by_kind(None, "mod", INT),
        "abs": _by_kind(None, "abs"),
        "maximum clamp_min": _by_kind(terms.any_of, "maximum"),
        "minimum clamp_max": _by_kind(terms.all_of, "minimum"),
        "sqrt": _by_kind(None, "sqrt", FLOAT),
        "log": _by_kind(None, "log", FLOAT),
        "log1p": lambda x: terms.apply("log", _add(x, terms.constant(1.0))),
    }
)


def _pointwise(
    reader: Elements, value: Value, place: Place, name: str, args: Any, keywords: Mapping[str, Any]
) -> Term:
    if name in ("add", "sub", "rsub") and len(args) == 3:
        args, keywords = args[:2], {"alpha": args[2]}
    if keywords.get("rounding_mode") == "floor":
        name, keywords = "floor_divide", {}
    if keywords.get("alpha", 1) != 1 or keywords.get("rounding_mode"):
        raise Unreadable
    given = [each.tensor if isinstance(each, Value) else each for each in args]
    dtype = _common_dtype(given) if name in _COMPARISONS or len(args) == 2 else value.dtype
    dtype = torch.bool if name.startswith("logical") else value.dtype if name == "div" else dtype
    if name in _COMPARISONS and not dtype.is_floating_point and dtype != torch.bool:
        numbers = [each for each in args if not isinstance(each, Value)]
        if not all(terms.fits(reader.number(x), dtype_name(dtype)) for x in numbers):
            raise Unreadable  # whether it wraps round differs from device to device
    # Arithmetic on 16-bit floats is done in fp32, and a number from Python is not rounded first.
    wide = torch.float32 if dtype.is_floating_point and name not in _COMPARISONS else dtype
    operands = [reader.operand(x, place, dtype if isinstance(x, Value) else wide) for x in args]
    return terms.converted(_POINTWISE[name](*operands), dtype_name(value.dtype))


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    kinds = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(kinds.get(type(each), each) for each in operands))


# The other rules take the reader, the op's result, the place in it, and the op's arguments.


def _filled(position: int | None, number: int = 0) -> Callable[..., Term]:
    """For an op whose result is all one of its arguments, or else all `number`."""

    def rule(reader: Elements, value: Value, place: Place, *args: Any) -> Term:
        return reader.operand(number if position is None else args[position], place, value.dtype)

    return rule


def _arange(reader: Elements, value: Value, place: Place, *bounds: Any) -> Term:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not all(isinstance(each, int | torch.SymInt) for each in (start, step)):
        raise Unreadable
    steps = terms.apply("mul", reader.index(place, 0), reader.number(step))
    return terms.converted(terms.apply("add", steps, reader.number(start)), dtype_name(value.dtype))


def _where(reader: Elements, value: Value, place: Place, condition: Any, a: Any, b: Any) -> Term:
    cases = (reader.operand(each, place, value.dtype) for each in (a, b))
    return terms.where(reader.operand(condition, place, torch.bool), *cases)


def _clamped(reader: Elements, value: Value, place: Place, x: Value, *limits: Any) -> Term:
    term = reader.operand(x, place, value.dtype)
    for op, limit in zip(("maximum", "minimum"), limits, strict=True):
        if limit is not None:
            term = _POINTWISE[op](term, reader.operand(limit, place, value.dtype))
    return term


def _triangle(
    is_lower: bool, reader: Elements, value: Value, place: Place, x: Value, shift: Size
) -> Term:
    diagonal = terms.apply("add", reader.index(place, -2), reader.number(shift))
    pair = reader.index(place, -1), diagonal
    inside = terms.compared("le", *(pair if is_lower else pair[::-1]))
    return terms.where(inside, reader.read(x, place), reader.operand(0, place, value.dtype))


def _eye(reader: Elements, value: Value, place: Place, *_: Any) -> Term:
    is_diagonal = terms.compared("eq", reader.index(place, 0), reader.index(place, 1))
    return terms.converted(is_diagonal, dtype_name(value.dtype))


def _flipped(reader: Elements, value: Value, place: Place, x: Value, axes: Sequence[int]) -> Term:
    for axis in axes if place else ():
        at = terms.difference(reader.number(x.shape[axis] - 1), reader.index(place, axis))
        place = places.moved(place, axis, at, x.shape[axis])
    return reader.read(x, place)


def _repeated(reader: Elements, value: Value, place: Place, x: Value, counts: Any) -> Term:
    place = places.broadcast(place, x.shape)
    for axis in range(-len(x.shape), 0):
        if not places.is_one(counts[axis]):
            at = terms.apply("mod", reader.index(place, axis), reader.number(x.shape[axis]))
            place = places.moved(place, axis, at, x.shape[axis])
    return reader.read(x, place)


def _indexed(reader: Elements, value: Value, place: Place, x: Value, indices: Any) -> Term:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if (
        not x.shape
        or axes[-1] - axes[0] >= len(axes)
        or any(indices[a].dtype.itemsize == 1 for a in axes)
    ):
        raise Unreadable  # they are not side by side, or one is a mask
    end = len(place) - (len(x.shape) - axes[-1] - 1)
    chosen = []
    for axis in axes:
        at, size = reader.operand(indices[axis], place[axes[0] : end], torch.int64), x.shape[axis]
        is_negative = terms.compared("lt", at, terms.ZERO)
        if is_negative != terms.FALSE:
            at = terms.where(is_negative, terms.apply("add", at, reader.number(size)), at)
        chosen.append(places.along(at, size))
    return reader.read(x, [*place[: axes[0]], *chosen, *place[end:]])


def _chosen(reader: Elements, value: Value, place: Place, x: Value, axis: int, at: Value) -> Term:
    return _indexed(reader, value, place, x, [*[None] * (axis % (len(x.shape) or 1)), at])


def _embedded(
    reader: Elements, value: Value, place: Place, table: Value, rows: Any, *_: Any
) -> Term:
    return _indexed(reader, value, place, table, [rows])


def _part(reader: Elements, place: Place, part: Value, axis: int, start: Size) -> tuple[Term, Term]:
    """An element of a part that begins at `start`, and whether the place is not past that part."""
    at = terms.difference(reader.index(place, axis), reader.number(start))
    element = reader.read(part, places.moved(place, axis, at, part.shape[axis]))
    return element, terms.compared("lt", at, reader.number(part.shape[axis]))


def _joined(reader: Elements, value: Value, place: Place, parts: Any, axis: int) -> Term:
    parts = [x for x in parts if not any(statically_known_true(size == 0) for size in x.shape)]
    if any(each.dtype != value.dtype for each in parts):
        raise Unreadable
    start = value.shape[axis] - parts[-1].shape[axis]
    term = _part(reader, place, parts[-1], axis, start)[0]
    for part in reversed(parts[:-1]):
        start -= part.shape[axis]
        # One element in front of a formula that it continues, as `torch.diff` makes, adds nothing.
        element, is_inside = _part(reader, place, part, axis, start)
        if places.is_one(part.shape[axis]) and part is parts[0] and len(parts) == 2:
            origin = places.moved(place, axis, terms.ZERO, value.shape[axis])
            if _part(reader, origin, parts[1], axis, 1)[0] == element:
                return term
        term = terms.where(is_inside, element, term)
    return term


def _scattered(
    reader: Elements, value: Value, place: Place, whole: Value, part: Value, axis: int, *rest: Any
) -> Term:
    """After a write to a slice, or to one index along an axis."""
    if part.dtype != whole.dtype:
        raise Unreadable
    start = places.slice_start(rest[0], whole.shape[axis])
    gap = terms.difference(reader.index(place, axis), reader.number(start))
    if len(rest) == 1:
        inside = terms.compared("eq", gap, terms.ZERO)
        element = reader.read(part, [x for at, x in enumerate(place) if at != axis % len(place)])
    elif not guard_or_false(rest[2] == 1):
        raise Unreadable
    elif statically_known_true(part.shape[axis] == whole.shape[axis]):
        return reader.read(part, place)
    else:
        element, inside = _part(reader, place, part, axis, start)
        if statically_known_true(start + part.shape[axis] == whole.shape[axis]):
            inside = terms.TRUE
        inside = terms.all_of(inside, terms.compared("le", terms.ZERO, gap))
    return terms.where(inside, element, reader.read(whole, place))


def _padded(reader: Elements, value: Value, place: Place, x: Value, pads: Any, fill: Any) -> Term:
    inside = []
    for axis, before, after in zip(range(-1, -len(pads), -1), pads[::2], pads[1::2], strict=False):
        at, size = terms.difference(reader.index(place, axis), reader.number(before)), x.shape[axis]
        inside.append(terms.compared("le", terms.ZERO, at))
        if not statically_known_true(after <= 0):
            inside.append(terms.compared("lt", at, reader.number(size)))
        place = places.moved(place, axis, at, size)
    filling = reader.operand(fill, place, value.dtype)
    return terms.where(terms.all_of(*inside), reader.read(x, place), filling)


def _summed(reader: Elements, value: Value, place: Place, x: Value, *_: Any) -> Term | None:
    """Only of zeros: Hugging Face's models count packed documents so, even if there is just one."""
    anywhere = [places.along(terms.axis(f"any{a}"), size) for a, size in enumerate(x.shape)]
    return terms.ZERO if reader.operand(x, anywhere, value.dtype) == terms.ZERO else None


_RULES = _table(
    {
        "ones new_ones ones_like": _filled(None, 1),
        "zeros new_zeros zeros_like zero": _filled(None, 0),
        "full new_full full_like scalar_tensor fill": _filled(-1),
        "_to_copy": _filled(0),
        "copy": _filled(1),
        "arange": _arange,
        "eye": _eye,
        "where": _where,
        "masked_fill": lambda reader, value, place, x, mask, fill: _where(
            reader, value, place, mask, fill, x
        ),
        "clamp": _clamped,
        "relu": lambda *args: _clamped(*args, 0, None),
        "tril": functools.partial(_triangle, True),
        "triu": functools.partial(_triangle, False),
        "flip": _flipped,
        "repeat": _repeated,
        "index": _indexed,
        "index_select": _chosen,
        "embedding": _embedded,
        "cat": _joined,
        "slice_scatter select_scatter": _scattered,
        "constant_pad_nd": _padded,
        "cumsum": _summed,
    }
)
