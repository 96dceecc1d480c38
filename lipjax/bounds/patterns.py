"""Functions of a group of elements that reach the jaxpr as products and quotients.

Each is recognised by what it computes on which elements, never by its name or its shapes.
"""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.steps import positions
from lipjax.bounds.terms import Constant, Term
from lipjax.bounds.views import origin, runs

Arg = Term | Constant


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A term that is elements `index` of a function applied to each row of `source[members]`.

    The function has `width` results and Lipschitz constant `constant(p)`. The term multiplies
    them by `factors`.
    """

    name: str
    source: Term
    members: np.ndarray
    index: np.ndarray
    width: int
    constant: Callable[[float], float]
    offset: float = 0.0
    factors: tuple[Constant, ...] = ()


@dataclasses.dataclass(frozen=True)
class _Statistic:
    """Element i is a + b·Σz + c·(Σz)² + d·Σz², over the elements z of row `row[i]`."""

    source: Term
    members: np.ndarray
    row: np.ndarray
    coefficients: tuple[Fraction, ...]

    def combined(self, *coefficients: Fraction | int) -> "_Statistic":
        return dataclasses.replace(self, coefficients=tuple(map(Fraction, coefficients)))

    def shares_rows(self, other: "_Statistic") -> bool:
        return self.source is other.source and np.array_equal(self.members, other.members)

    @property
    def is_variance(self) -> bool:
        """Whether it is a + d·‖z − mean z‖², with a, d ≥ 0."""
        a, b, c, d = self.coefficients
        return a >= 0 and b == 0 and d >= 0 and c == -d / self.members.shape[1]

    @property
    def is_energy(self) -> bool:
        """Whether it is a + d·‖z‖², with a, d ≥ 0."""
        a, b, c, d = self.coefficients
        return a >= 0 and b == 0 and d >= 0 and c == 0


def _number(arg: Arg) -> Fraction | None:
    value = arg.scalar if isinstance(arg, Constant) else None
    return Fraction(value) if value is not None and math.isfinite(value) else None


def _squared(term: Term) -> Term | None:
    """Return the term of which `term` is the square."""
    is_square = (
        term.op == "square"
        or (term.op == "integer_pow" and term.params["y"] == 2)
        or (term.op == "pow" and _number(term.args[1]) == 2)
        or (term.op == "mul" and term.args[0] is term.args[1])
    )
    # `pow` may broadcast its base, whose elements then stand in other places.
    return term.variables[0] if is_square and term.variables[0].shape == term.shape else None


def _statistic(arg: Arg, depth: int = 12) -> _Statistic | None:
    if isinstance(arg, Constant) or depth == 0:
        return None
    term, index = origin(arg)
    found = _reduction(term, depth) if term.op == "reduce_sum" else _arithmetic(term, depth)
    return found and dataclasses.replace(found, row=found.row[index])


def _reduction(total: Term, depth: int) -> _Statistic | None:
    summed, index = origin(total.variables[0])
    members = index[runs(total.variables[0].shape, total.params["axes"])]
    rows, root = np.arange(len(members)), _squared(summed)
    if members.size == 0:
        return None
    if root is None:
        return _Statistic(summed, members, rows, ()).combined(0, 1, 0, 0)
    source, index = origin(root.variables[0] if root.op == "abs" else root)
    members = index[members]
    if deviation := _deviation(source, depth - 1):
        mean, elements = deviation
        own_rows = (mean.row[members] == rows[:, None]).all()
        if own_rows and np.array_equal(elements[members], mean.members):
            variance = _Statistic(mean.source, mean.members, rows, ())
            return variance.combined(0, 0, Fraction(-1, members.shape[1]), 1)
    return _Statistic(source, members, rows, ()).combined(0, 0, 0, 1)


def _deviation(term: Term, depth: int = 12) -> tuple[_Statistic, np.ndarray] | None:
    """Match z[elements] − mean, where each element is in the row whose mean it loses."""
    if term.op != "sub" or not isinstance(term.args[0], Term):
        return None
    mean = _statistic(term.args[1], depth)
    if mean is None or mean.coefficients != (0, Fraction(1, mean.members.shape[1]), 0, 0):
        return None
    source, elements = origin(term.args[0])
    return (mean, elements) if source is mean.source else None


def _arithmetic(term: Term, depth: int) -> _Statistic | None:
    if root := _squared(term):
        inner = _statistic(root, depth - 1)
        if inner is None or any(inner.coefficients[i] for i in (0, 2, 3)):
            return None
        return inner.combined(0, 0, inner.coefficients[1] ** 2, 0)
    if term.op not in {"add", "sub", "mul", "div", "max"}:
        return None
    left, right = term.args
    if isinstance(left, Constant) and term.op in {"add", "mul", "max"}:
        left, right = right, left
    first, sign = _statistic(left, depth - 1), -1 if term.op == "sub" else 1
    if first is None:
        return None
    if (number := _number(right)) is not None:
        if term.op == "max":  # Guards against rounding: over the reals it changes nothing.
            return first if number == 0 and (first.is_variance or first.is_energy) else None
        if term.op in {"add", "sub"}:
            return first.combined(first.coefficients[0] + sign * number, *first.coefficients[1:])
        if number == 0:
            return None
        factor = number if term.op == "mul" else 1 / number
        return first.combined(*(factor * c for c in first.coefficients))
    second = _statistic(right, depth - 1) if term.op in {"add", "sub"} else None
    if second and first.shares_rows(second) and np.array_equal(first.row, second.row):
        pairs = zip(first.coefficients, second.coefficients, strict=True)
        return first.combined(*(a + sign * b for a, b in pairs))
    return None


def _places(members: np.ndarray, elements: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return where each of `elements` stands in `members`, if each is in its row of `rows`."""
    place = np.full(max(members.max(), elements.max()) + 1, -1)
    place[members.ravel()] = np.arange(members.size)
    index = place[elements]
    return index if np.array_equal(index // members.shape[1], rows) else None


def _euclidean_pooling(term: Term) -> Pattern | None:
    """Match √(a + d·‖z‖²), whose gradient is at most √d long."""
    inner = _statistic(term.args[0]) if term.op == "sqrt" else None
    if inner is None or not (inner.is_energy or inner.is_variance):
        return None
    a, d, count = inner.coefficients[0], inner.coefficients[3], inner.members.shape[1]

    def constant(p: float) -> float:
        return math.sqrt(d) * count ** max(0, 1 / 2 - 1 / p)

    return Pattern("l2_pool", inner.source, inner.members, inner.row, 1, constant, math.sqrt(a))


def _normalisation(term: Term) -> Pattern | None:
    """Match u / √(ε + d·‖u‖²), with u = z or z − mean z. Its Jacobian is at most 1/√ε."""
    if len(term.variables) != 2 or term.op not in {"mul", "div"}:
        return None
    orders = [term.variables, term.variables[::-1]][: 2 if term.op == "mul" else 1]
    for numerator, scale in orders:
        root, spread = origin(scale)
        factors = []
        while term.op == root.op == "mul" and len(root.variables) == 1:
            (factor,) = (arg for arg in root.args if isinstance(arg, Constant))
            factors.append(_gathered(factor, root, spread, term))
            root, earlier = origin(root.variables[0])
            spread = earlier[spread]
        if root.op != ("rsqrt" if term.op == "mul" else "sqrt"):
            continue
        inner = _statistic(root.args[0])
        if inner is None or inner.coefficients[0] <= 0:
            continue
        rows, (source, elements) = inner.row[spread], origin(numerator)
        if inner.is_variance and (deviation := _deviation(source)):
            mean, centred = deviation
            if not (mean.shares_rows(inner) and np.array_equal(mean.row[elements], rows)):
                continue
            elements = centred[elements]
        elif not (inner.is_energy and source is inner.source):
            continue
        if (index := _places(inner.members, elements, rows)) is not None:
            width = inner.members.shape[1]
            constant = _euclidean(1 / math.sqrt(inner.coefficients[0]), width)
            return Pattern(
                "normalise", inner.source, inner.members, index, width, constant, 0, tuple(factors)
            )
    return None


def _gathered(factor: Constant, product: Term, index: np.ndarray, term: Term) -> Constant:
    """Return, for each element of `term`, the `factor` of element `index` of `product`."""
    places = np.broadcast_to(positions(factor.array.shape), product.shape).ravel()[index]
    places = places.reshape(term.shape)
    for axis in range(places.ndim):  # Keep it small along the axes where it only repeats.
        first = places.take([0], axis)
        places = first if (places == first).all() else places
    return Constant(factor.values.reshape(-1)[places], term.shape)


def _euclidean(constant: float, width: int) -> Callable[[float], float]:
    """Turn an ℓ2 constant on `width` elements into one for any p."""
    return lambda p: constant * width ** abs(1 / 2 - 1 / p)


def _exponentials(total: Term) -> tuple[Term, Term, np.ndarray] | None:
    """Match Σ exp(z). Return the term exp(z), the term z, and z's elements in each sum."""
    if total.op != "reduce_sum":
        return None
    exp, summed = origin(total.variables[0])
    if exp.op != "exp":
        return None
    source, exponents = origin(exp.variables[0])
    return exp, source, exponents[summed[runs(total.variables[0].shape, total.params["axes"])]]


def _shift(source: Term, members: np.ndarray) -> tuple[Term, np.ndarray] | None:
    """Match z − m, where all of a row loses one element of m. Return m and those elements."""
    if source.op != "sub" or len(source.variables) != 2:
        return None
    shift, index = origin(source.variables[1])
    index = index[members]
    return (shift, index[:, 0]) if (index == index[:, :1]).all() else None


def _log_sum_exp(term: Term) -> Pattern | None:
    """Match log Σ exp(z), and log Σ exp(z − m) + m. Its gradient is a softmax."""
    is_shifted = term.op == "add" and len(term.variables) == 2
    log, rows = origin(term.variables[0]) if is_shifted else (term, None)
    if log.op != "log":
        return None
    total, index = origin(log.variables[0])
    if total.op == "abs":
        total, earlier = origin(total.variables[0])
        index = earlier[index]
    if (found := _exponentials(total)) is None:
        return None
    _, source, members = found
    if rows is not None:
        index, shift, (added, elements) = (
            index[rows],
            _shift(source, members),
            origin(term.variables[1]),
        )
        if shift is None or shift[0] is not added or not np.array_equal(shift[1][index], elements):
            return None
        source = source.variables[0]
    return Pattern(
        "logsumexp", source, members, index, 1, lambda _: 1.0, math.log(members.shape[1])
    )


def _softmax(term: Term) -> Pattern | None:
    """Match exp(z) / Σ exp(z) and z − log Σ exp(z)."""
    if term.op not in {"div", "sub"} or len(term.variables) != 2:
        return None
    total, rows = origin(term.variables[1])
    if term.op == "sub":
        if total.op != "log":
            return None
        total, earlier = origin(total.variables[0])
        rows = earlier[rows]
    if (found := _exponentials(total)) is None:
        return None
    (exp, source, members), (first, elements) = found, origin(term.variables[0])
    if first is not (exp if term.op == "div" else source):
        return None
    if term.op == "div":
        elements = origin(exp.variables[0])[1][elements]
    if (index := _places(members, elements, rows)) is None:
        return None
    if _shift(source, members):  # Whatever a whole row is shifted by cancels.
        source = source.variables[0]
    width = members.shape[1]
    if term.op == "div":
        return Pattern("softmax", source, members, index, width, lambda _: 0.5, 1.0)

    def constant(p: float) -> float:  # The Jacobian is I − 1·softmaxᵀ.
        at_one, at_two = math.log(max(width - 1, 1)), math.log(width) / 2
        return math.exp(logs.interpolate(at_one, math.log(2), p, at_two))

    return Pattern("log_softmax", source, members, index, width, constant, math.log(width))


def recognise(term: Term) -> Pattern | None:
    """Return the pattern that ends in `term`, if there is one."""
    return _softmax(term) or _log_sum_exp(term) or _normalisation(term) or _euclidean_pooling(term)
