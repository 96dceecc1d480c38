"""The ensembles paper's bounds, as arithmetic on the members' constants.

A result is what its arguments are: proved constants give a bound, estimates give an estimate.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from lipjax.checks import check_norm
from lipjax.errors import InputError


def stacking_bound(meta_constant: float, constants: Any, output_norm: float = 1) -> float:
    """Theorem 1: a stack's constant is at most `L_g · ‖(L_1, …, L_n)‖_r`, rounded up.

    r is the norm on the members' outputs. The paper prints the case r = 2, which is too small
    for r = 1: n copies of the identity, summed, have the ℓ1 constant n.

    >>> stacking_bound(0.5, [3, 4]), round(stacking_bound(0.5, [3, 4], output_norm=2), 9)
    (3.5, 2.5)
    """
    (factor,) = check_numbers("meta_constant", [meta_constant])
    return _rounded_up(Fraction(factor) * _length(constants, output_norm))


def stacking_budget(constants: Any, output_norm: float = 1) -> float:
    """Eq. 8: the largest `L_g` with which Theorem 1 stays within the best member's constant.

    It is `L_min / ‖(L_1, …, L_n)‖_r`, rounded down.

    >>> stacking_budget([2, 2, 4])
    0.25
    """
    least = check_numbers("constants", constants, positive=True).min()
    return -_rounded_up(-Fraction(least) / _length(constants, output_norm))


def bagging_bound(weights: Any, constants: Any) -> float:
    """Theorem 2: a bag's constant is at most `Σ |w_i| L_i`, rounded up.

    >>> bagging_bound([0.75, 0.25], [2, 10])
    4.0
    """
    limits = check_numbers("constants", constants)
    sizes = check_numbers("weights", np.abs(weights), len(limits))
    return _rounded_up(_exact_dot(sizes, limits))


def check_numbers(
    name: str, values: Any, count: int | None = None, positive: bool = False
) -> np.ndarray:
    """Return one finite float64 per member, none negative."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or array.ndim != 1 or not array.size:
        raise InputError(
            f"{name} must be a list of numbers, one per member; got {values!r}. "
            "From an estimate take .mean, from a bound .value."
        )
    if count not in (None, len(array)):
        raise InputError(f"There are {count} members but {len(array)} {name}; give one for each.")
    if not np.all(np.isfinite(array) & (array > 0 if positive else array >= 0)):
        sign = "positive" if positive else "not negative"
        raise InputError(f"{name} must be finite and {sign}; got {array.tolist()}.")
    return array.astype(np.float64)


def _length(constants: Any, order: float) -> Fraction:
    """Return `‖constants‖_order` exactly in ℓ1 and ℓ∞, and otherwise just above it."""
    values, order = check_numbers("constants", constants), check_norm(order)
    if order == 1:
        return _exact_dot(values, np.ones_like(values))
    largest = values.max()
    if order == math.inf or largest == 0:
        return Fraction(largest)
    relative = math.fsum((values / largest) ** order) ** (1 / order)
    return Fraction(largest) * Fraction(relative * (1 + 2.0**-48))


def _exact_dot(a: Iterable[float], b: Iterable[float]) -> Fraction:
    return sum((Fraction(u) * Fraction(v) for u, v in zip(a, b, strict=True)), Fraction(0))


def _rounded_up(exact: Fraction) -> float:
    nearest = float(exact)
    return nearest if nearest >= exact else math.nextafter(nearest, math.inf)
