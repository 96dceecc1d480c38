"""Exact arithmetic on intervals and polynomials with rational coefficients."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Number = Any
"""A `Fraction` or an integer, or a float if it is infinite."""
Interval = tuple[Number, Number]
Polynomial = tuple[Fraction, ...]
"""Coefficients from the constant upwards, with no trailing zero beyond the first."""

REALS: Interval = (-math.inf, math.inf)
_LIBM_ERROR = Fraction(1, 2**46)  # Relative; the C library's functions err by a few 2⁻⁵³.


class UndefinedError(ArithmeticError):
    """An operation's argument may leave its domain."""


def _infinite(a: Number) -> bool:
    return isinstance(a, float)


def _sum(a: Number, b: Number) -> Number:
    return a if _infinite(a) else b if _infinite(b) else a + b


def _product(a: Number, b: Number) -> Number:
    if a == 0 or b == 0:  # An infinite end is never attained, so zero wins.
        return 0
    if _infinite(a) or _infinite(b):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def plus(a: Interval, b: Interval) -> Interval:
    return _sum(a[0], b[0]), _sum(a[1], b[1])


def times(a: Interval, b: Interval) -> Interval:
    products = [_product(u, v) for u in a for v in b]
    return min(products), max(products)


def hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def squared(a: Interval) -> Interval:
    ends = [_product(u, u) for u in a]
    return 0 if a[0] <= 0 <= a[1] else min(ends), max(ends)


def reciprocal(a: Interval) -> Interval:
    if a[0] <= 0 <= a[1]:
        raise UndefinedError
    low, high = (0 if _infinite(u) else 1 / Fraction(u) for u in reversed(a))
    return low, high


def image(increasing: Callable[[float], float], a: Interval, exact: dict[int, int]) -> Interval:
    """Enclose the image of `a`. `exact` holds the function's rational values."""

    def end(u: Number, outwards: int) -> Number:
        if u in exact:
            return exact[u]
        try:
            value = increasing(u if _infinite(u) else math.nextafter(u, outwards * math.inf))
        except (OverflowError, ValueError):
            return outwards * math.inf
        if math.isinf(value):
            return outwards * math.inf
        if _infinite(u):
            return Fraction(value)
        return Fraction(value) + outwards * (abs(Fraction(value)) * _LIBM_ERROR + Fraction(5e-324))

    return end(a[0], -1), end(a[1], 1)


def to_float(a: Number, outwards: int) -> float:
    """Round up if `outwards` is 1, and down if it is −1."""
    if abs(a) > 1e300:
        return outwards * math.inf
    value = float(a)
    return value if value == a else math.nextafter(value, outwards * math.inf)


def _trimmed(coefficients: list[Any]) -> Polynomial:
    while len(coefficients) > 1 and coefficients[-1] == 0:
        coefficients.pop()
    return tuple(map(Fraction, coefficients))


def add_polynomials(a: Polynomial, b: Polynomial) -> Polynomial:
    return _trimmed([u + v for u, v in itertools.zip_longest(a, b, fillvalue=0)])


def multiply_polynomials(a: Polynomial, b: Polynomial) -> Polynomial:
    result = [Fraction(0)] * (len(a) + len(b) - 1)
    for (i, u), (j, v) in itertools.product(enumerate(a), enumerate(b)):
        result[i + j] += u * v
    return _trimmed(result)


def centred(a: Polynomial, centre: Fraction) -> Polynomial:
    """Return t ↦ a(centre + t)."""
    result: Polynomial = (Fraction(0),)
    for coefficient in reversed(a):
        result = multiply_polynomials(result, (centre, Fraction(1)))
        result = add_polynomials(result, (coefficient,))
    return result
