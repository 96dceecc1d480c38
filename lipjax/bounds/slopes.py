"""Proved slopes of a function of one real variable, from its formula.

The real line is cut wherever the formula switches branch. On each piece, exact interval arithmetic
encloses the derivative; at each cut, the branches must agree exactly. A continuous function with
its derivative in [low, high] on each of finitely many pieces has all its slopes there.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from lipjax.bounds import intervals as iv
from lipjax.bounds.intervals import REALS, Interval, Polynomial, UndefinedError

Formula = tuple[tuple[Any, ...], ...]
"""Lines `("x",)`, `("constant", float)` or `(op, *earlier lines)`. The last is the result."""

_HALF = Fraction(1, 2)
_MOST_CUTS = 256
_HIGHEST_DEGREE = 3

# Functions with a global enclosure: (values, slopes, value at 0 if it is rational).
SMOOTH: dict[str, tuple[Interval, Interval, Any]] = {
    "asinh": (REALS, (0, 1), 0),
    "atan": ((-2, 2), (0, 1), 0),
    "cos": ((-1, 1), (-1, 1), 1),
    "erf": ((-1, 1), (0, Fraction("1.1283792")), 0),
    "erfc": ((0, 2), (Fraction("-1.1283792"), 0), 1),
    "logistic": ((0, 1), (0, Fraction(1, 4)), _HALF),
    "mish": ((-1, math.inf), (Fraction("-0.112527"), Fraction("1.088499")), 0),
    "sin": ((-1, 1), (-1, 1), 0),
    "soft_sign": ((-1, 1), (0, 1), 0),
    "squareplus": ((0, math.inf), (0, 1), 1),
    "tanh": ((-1, 1), (0, 1), 0),
}

# op(w) = offset + scale · F(stretch · w), with F the logistic or the normal distribution function.
_DISTRIBUTIONS = {
    "logistic": (0, 1, "logistic", 1),
    "tanh": (-1, 2, "logistic", 2),
    "erf": (-1, 2, "normal", 1),
    "erfc": (2, -2, "normal", 1),
}
# The steepest slope s of t · F(k·t), whatever k. By symmetry the least is 1 − s.
_GATES = {"logistic": Fraction("1.099840"), "normal": Fraction("1.128905")}
# GELU's tanh form is t · logistic(a·t + b·t³), with this b / a³.
_TANH_GELU_RATIO, _TANH_GELU_SLOPE = 0.044715 * math.pi / 8, Fraction("1.128994")

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")}


class Slopes(NamedTuple):
    """Every difference quotient lies in [low, high]. At 0, no intermediate exceeds `offset`."""

    low: float
    high: float
    offset: float


class NoSlopeError(Exception):
    """No finite slope could be proved. The message says why."""


class _Cut(Exception):
    """The formula switches branch inside the piece, at `args[0]`."""


@dataclasses.dataclass(frozen=True)
class _Curve:
    """What is known of one line of a formula on one piece."""

    value: Interval
    slope: Interval
    polynomial: Polynomial | None = None
    gate: tuple[Any, Any, str, Polynomial] | None = None  # offset + scale · F(polynomial)

    @property
    def constant(self) -> Any:
        return self.value[0] if self.value[0] == self.value[1] else None

    @property
    def is_line(self) -> bool:
        return self.polynomial is not None and len(self.polynomial) == 2

    @property
    def root(self) -> Fraction:
        assert self.polynomial is not None
        return -self.polynomial[0] / self.polynomial[1]


def _flat(value: Any) -> _Curve:
    return _Curve((value, value), (0, 0), (Fraction(value),))


class _Piece:
    """Evaluates a formula on an open interval, or at a point. Branches not taken are skipped."""

    def __init__(self, formula: Formula, domain: Interval) -> None:
        self.formula, self.domain = formula, domain
        self.curves: dict[int, _Curve] = {}
        self.taken: dict[int, int] = {}  # For each select, the line of its branch.

    def curve(self, line: int) -> _Curve:
        if line not in self.curves:
            self.curves[line] = self._evaluate(line)
        return self.curves[line]

    def _evaluate(self, line: int) -> _Curve:
        op, *args = self.formula[line]
        if op == "x":
            is_point = self.domain[0] == self.domain[1]
            identity = _Curve(self.domain, (1, 1), (Fraction(0), Fraction(1)))
            return _flat(self.domain[0]) if is_point else identity
        if op == "constant":
            if not math.isfinite(args[0]):
                raise NoSlopeError("It computes with NaN or infinity.")
            return _flat(Fraction(args[0]))
        if op == "select_n":
            self.taken[line] = args[2] if self._holds(args[0]) else args[1]
            return self.curve(self.taken[line])
        if op in {"max", "min"}:
            sign = 1 if op == "max" else -1
            finite = [self.curve(arg) for arg in args if self._infinity(arg) != -sign]
            return functools.reduce(self.maximum if sign == 1 else self.minimum, finite)
        if op in SMOOTH:
            return self.smooth(op, self.curve(args[0]))
        if op not in _OPERATIONS:
            raise NoSlopeError(f"It holds '{op}', which has no rule.")
        return _OPERATIONS[op](self, *map(self.curve, args))

    def _infinity(self, line: int) -> int:
        """Return the sign of an infinite constant, and 0 for any other line."""
        op, *args = self.formula[line]
        return int(math.copysign(1, args[0])) if op == "constant" and math.isinf(args[0]) else 0

    def _holds(self, line: int) -> bool:
        op, *args = self.formula[line]
        if op == "constant":
            return bool(args[0])
        if op == "not":
            return not self._holds(args[0])
        if op in {"and", "or"}:
            return (all if op == "and" else any)(map(self._holds, args))
        if op == "is_finite":
            self.curve(args[0])  # Raises unless it is a real number.
            return True
        if op not in _COMPARISONS:
            raise NoSlopeError(f"Its condition holds '{op}', which has no rule.")
        finite = [self.curve(arg) for arg in args if not self._infinity(arg)]
        if len(finite) < 2:
            sign: int | None = self._infinity(args[0]) - self._infinity(args[1])
        else:
            sign = 0 if args[0] == args[1] else self.sign(self.subtract(*finite))
        if sign is None:
            raise NoSlopeError("It cannot be shown to be continuous where it switches.")
        return _COMPARISONS[op](sign, 0)

    def sign(self, a: _Curve) -> int | None:
        """Return the sign that `a` has all over the piece, if that is certain."""
        low, high = a.value
        if a.is_line:  # It is zero at one point only, which an open piece leaves out.
            if low < 0 < high:
                raise _Cut(a.root)
            return 1 if high > 0 else -1
        return 1 if low > 0 else -1 if high < 0 else 0 if low == high else None

    def _made(self, value: Interval, slope: Interval, polynomial: Any, gate: Any = None) -> _Curve:
        if polynomial is None or len(polynomial) > _HIGHEST_DEGREE + 1:
            return _Curve(value, slope, None, gate)
        if len(polynomial) <= 2:  # A line's enclosure is exact.
            intercept, gradient = (*polynomial, 0)[:2]
            slope = gradient, gradient
            value = iv.plus((intercept, intercept), iv.times(slope, self.domain))
        return _Curve(value, slope, polynomial)

    def add(self, a: _Curve, b: _Curve) -> _Curve:
        a, b = (b, a) if b.gate else (a, b)
        polynomial = (
            a.polynomial and b.polynomial and iv.add_polynomials(a.polynomial, b.polynomial)
        )
        gate = (a.gate[0] + b.constant, *a.gate[1:]) if a.gate and b.constant is not None else None
        return self._made(iv.plus(a.value, b.value), iv.plus(a.slope, b.slope), polynomial, gate)

    def subtract(self, a: _Curve, b: _Curve) -> _Curve:
        return self.add(a, self.negate(b))

    def negate(self, a: _Curve) -> _Curve:
        return self.multiply(a, _flat(-1))

    def multiply(self, a: _Curve, b: _Curve) -> _Curve:
        a, b = (b, a) if b.gate else (a, b)
        value = iv.squared(a.value) if a is b else iv.times(a.value, b.value)
        slope = iv.plus(iv.times(a.slope, b.value), iv.times(a.value, b.slope))
        gate = None
        if a.gate and b.constant is not None:
            gate = (a.gate[0] * b.constant, a.gate[1] * b.constant, *a.gate[2:])
        elif a.gate and b.is_line and (steepest := _gate_slope(*a.gate[2:], b.root)):
            offset, scale = a.gate[:2]
            gated = iv.times((scale, scale), (1 - steepest, steepest))
            slope = iv.times(b.slope, iv.plus((offset, offset), gated))
        polynomial = a.polynomial and b.polynomial
        polynomial = polynomial and iv.multiply_polynomials(a.polynomial, b.polynomial)  # type: ignore[arg-type]
        return self._made(value, slope, polynomial, gate)

    def invert(self, a: _Curve) -> _Curve:
        value = iv.reciprocal(a.value)
        return _chained(value, iv.times((-1, -1), iv.squared(value)), a)

    def maximum(self, a: _Curve, b: _Curve) -> _Curve:
        difference = self.subtract(a, b)
        self.sign(difference)  # Cuts the piece if a line crosses zero.
        if difference.value[0] >= 0 or difference.value[1] <= 0:
            return a if difference.value[0] >= 0 else b
        value = max(a.value[0], b.value[0]), max(a.value[1], b.value[1])
        return _Curve(value, iv.hull(a.slope, b.slope))

    def minimum(self, a: _Curve, b: _Curve) -> _Curve:
        return self.negate(self.maximum(self.negate(a), self.negate(b)))

    def smooth(self, op: str, a: _Curve) -> _Curve:
        value, slope, at_zero = SMOOTH[op]
        if a.constant == 0:
            return _flat(at_zero)
        curve = _chained(value, slope, a)
        if op in _DISTRIBUTIONS and a.polynomial:
            *form, stretch = _DISTRIBUTIONS[op]
            gate: Any = (*form, tuple(stretch * c for c in a.polynomial))
            return dataclasses.replace(curve, gate=gate)
        return curve

    def exp(self, a: _Curve) -> _Curve:
        low, high = iv.image(math.exp, a.value, {0: 1})
        return _chained((max(low, 0), high), (max(low, 0), high), a)

    def log(self, a: _Curve) -> _Curve:
        if a.value[0] <= 0:
            raise UndefinedError
        return _chained(iv.image(math.log, a.value, {1: 0}), iv.reciprocal(a.value), a)

    def sqrt(self, a: _Curve) -> _Curve:
        if a.value[0] <= 0:
            raise UndefinedError
        value = iv.image(math.sqrt, a.value, {1: 1})
        return _chained(value, iv.times((_HALF, _HALF), iv.reciprocal(value)), a)


_OPERATIONS: dict[str, Callable[..., _Curve]] = {
    "abs": lambda on, a: on.maximum(a, on.negate(a)),
    "add": _Piece.add,
    "div": lambda on, a, b: on.multiply(a, on.invert(b)),
    "exp": _Piece.exp,
    "expm1": lambda on, a: on.add(on.exp(a), _flat(-1)),
    "log": _Piece.log,
    "log1p": lambda on, a: on.log(on.add(a, _flat(1))),
    "mul": _Piece.multiply,
    "neg": _Piece.negate,
    "reciprocal": _Piece.invert,
    "rsqrt": lambda on, a: on.invert(on.sqrt(a)),
    "sqrt": _Piece.sqrt,
    "square": lambda on, a: on.multiply(a, a),
    "sub": _Piece.subtract,
}

OPS = {*_OPERATIONS, *SMOOTH, *_COMPARISONS} | {
    *("and", "is_finite", "max", "min", "not", "or", "select_n")
}
"""The operations that a formula may hold."""


def _chained(value: Interval, slope: Interval, inner: _Curve) -> _Curve:
    """Apply the chain rule, given the outer function's values and slopes on `inner`'s values."""
    return _flat(value[0]) if value[0] == value[1] else _Curve(value, iv.times(slope, inner.slope))


def _gate_slope(kind: str, argument: Polynomial, centre: Fraction) -> Fraction | None:
    """Return the steepest slope of (x − centre) · F(argument(x)), if it is SiLU or GELU."""
    w = iv.centred(argument, centre)
    if w[0] != 0:
        return None
    if len(w) == 2:
        return _GATES[kind]
    is_odd_cubic = kind == "logistic" and len(w) == 4 and w[2] == 0 and w[1] != 0
    if is_odd_cubic and abs(w[3] / w[1] ** 3 / Fraction(_TANH_GELU_RATIO) - 1) < 1e-6:
        return _TANH_GELU_SLOPE
    return None


def _pieces(formula: Formula) -> list[_Piece]:
    """Cut the real line into pieces, from left to right, on which no branch changes."""
    done: list[_Piece] = []
    pending = [REALS]
    while pending:
        piece = _Piece(formula, pending.pop())
        try:
            piece.curve(len(formula) - 1)
            done.append(piece)
        except _Cut as cut:
            pending += [(cut.args[0], piece.domain[1]), (piece.domain[0], cut.args[0])]
        if len(done) > _MOST_CUTS:
            raise NoSlopeError(f"It switches branch at more than {_MOST_CUTS} points.")
    return done


def _check_continuous(left: _Piece, right: _Piece) -> None:
    point = _Piece(left.formula, (left.domain[1], left.domain[1]))
    point.curve(len(left.formula) - 1)
    for select, branch in [*left.taken.items(), *right.taken.items()]:
        value, limit = point.curve(select), point.curve(branch)
        if value is not limit and (value.constant is None or value.constant != limit.constant):
            raise NoSlopeError(
                f"This `where` is not provably continuous at {float(point.domain[0]):g}, where it "
                "switches, and a jump has no finite slope. Write it with maximum or minimum."
            )


@functools.lru_cache(maxsize=4096)
def prove_slopes(formula: Formula) -> Slopes:
    """Enclose the slopes of `formula`, or raise `NoSlopeError`.

    >>> prove_slopes((("x",), ("constant", 0.0), ("max", 0, 1)))
    Slopes(low=0.0, high=1.0, offset=0.0)
    """
    last = len(formula) - 1
    try:
        pieces = _pieces(formula)
        for left, right in itertools.pairwise(pieces):
            _check_continuous(left, right)
        origin = _Piece(formula, (0, 0))
        origin.curve(last)
    except UndefinedError:
        raise NoSlopeError("Its argument may reach a point where its slope is infinite.") from None
    low, high = functools.reduce(iv.hull, (piece.curve(last).slope for piece in pieces))
    low, high = iv.to_float(low, -1), iv.to_float(high, 1)
    if math.isinf(low) or math.isinf(high):
        raise NoSlopeError("No finite global Lipschitz constant is known for it.")
    ends = [
        abs(end)
        for line, curve in origin.curves.items()
        for end in curve.value
        if formula[line][0] != "constant" and abs(end) < math.inf
    ]
    return Slopes(low, high, iv.to_float(max(ends), 1))
