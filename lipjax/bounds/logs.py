"""Constants are kept as logarithms, so that no product overflows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Log = Any
"""The natural logarithm of a magnitude: a float, a NumPy array or a JAX array."""

ZERO = -1e9
"""Stands for log 0. Being finite, it gives no NaN in a difference."""
ROUNDOFF = 2.0**-52


def namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def log(magnitude: Any) -> Log:
    """Return the logarithm, with `ZERO` and a zero gradient at 0."""
    xp = namespace(magnitude)
    is_zero = magnitude == 0
    return xp.where(is_zero, ZERO, xp.log(xp.where(is_zero, 1.0, magnitude)))


def log_norm(logs: Sequence[Log], p: float = 1) -> Log:
    """Return log ‖(exp(logs[0]), exp(logs[1]), …)‖_p, elementwise.

    >>> round(math.exp(log_norm([math.log(3), math.log(4)], 2)), 12)
    5.0
    """
    if len(logs) <= 1:
        return logs[0] if len(logs) else ZERO
    xp = namespace(logs) if hasattr(logs, "shape") else namespace(*logs)
    is_array = hasattr(logs, "shape")
    stacked: Any = logs if is_array else xp.stack(xp.broadcast_arrays(*map(xp.asarray, logs)))
    largest = stacked.max(axis=0)
    if p == math.inf:
        return largest
    return largest + xp.log(xp.exp(p * (stacked - largest)).sum(axis=0)) / p


def least(a: Log, b: Log) -> Log:
    """Return the smaller of two bounds, elementwise."""
    return namespace(a, b).minimum(a, b)


def log_lengths(rows: Any, p: float) -> Log:
    """Return log ‖·‖_p along the last axis, whatever the size of the entries."""
    xp = namespace(rows)
    size = xp.abs(rows)
    largest = size.max(axis=-1)
    if p == math.inf:
        return log(largest)
    scale = frozen(xp.where(largest > 0, largest, 1))
    ratios = size / scale[..., None]
    total = xp.where(largest > 0, (ratios if p == 1 else ratios**p).sum(axis=-1), 1)
    return frozen(log(largest)) + xp.log(total) / p


def interpolate(at_one: Log, at_infinity: Log, p: float, at_two: Log | None = None) -> Log:
    """Bound an operator's ℓp norm by its ℓ1, ℓ∞ and perhaps ℓ2 norms (Riesz–Thorin)."""
    outer = at_one / p + at_infinity * (1 - 1 / p)
    if at_two is None:
        return outer
    weight = abs(2 / p - 1)
    inner = weight * (at_one if p < 2 else at_infinity) + (1 - weight) * at_two
    return least(outer, inner)


def normalised(array: Any) -> tuple[Any, Log]:
    """Split `array` into one whose largest entry is near 1 and a scale. NumPy's is exact."""
    if isinstance(array, jax.Array):
        largest = jnp.abs(frozen(array)).max()
        scale = jnp.where(largest > 0, largest, 1)
        return array / scale, jnp.log(scale)
    exponent = math.frexp(max(float(array.max(initial=0)), -float(array.min(initial=0))))[1]
    exponent = max(exponent, -1000)
    return np.multiply(array, 2.0**-exponent, dtype=np.float64), exponent * math.log(2)


def frozen(array: Any) -> Any:
    return jax.lax.stop_gradient(array) if isinstance(array, jax.Array) else array


def exp_upwards(logs: Log) -> Any:
    """Return exp(logs): infinite past the largest float, and zero only for a true zero."""
    with np.errstate(over="ignore", under="ignore"):
        smallest = np.finfo(np.float64).tiny
        return np.where(logs < ZERO / 1e3, 0.0, np.maximum(np.exp(logs), smallest))
