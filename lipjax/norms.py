"""p-norms of one array, their duals, steepest directions and projections. `vmap` them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Number = Array | float

_BISECTIONS = 30  # Halvings of an interval, enough to exhaust float32.


def dual(p: float) -> float:
    """Return q with 1/p + 1/q = 1.

    >>> dual(1), dual(2), dual(math.inf)
    (inf, 2.0, 1.0)
    """
    return math.inf if p == 1 else 1.0 if p == math.inf else p / (p - 1)


def length(v: Array, p: float) -> Array:
    """Return ‖v‖_p over all of `v`'s elements."""
    if p == 1:
        return jnp.sum(jnp.abs(v))
    largest = jnp.max(jnp.abs(v))
    if p == math.inf:
        return largest
    # Powers of tiny or huge entries would leave the range of a float.
    scale = jax.lax.stop_gradient(jnp.where(largest > 0, largest, 1))
    total = jnp.sum(jnp.abs(v / scale) ** p if p != 2 else jnp.square(v / scale))
    return jnp.where(largest == 0, 0, scale * jnp.where(largest == 0, 1, total) ** (1 / p))


def steepest(gradient: Array, p: float) -> Array:
    """Return the direction of unit ℓp length along which a linear function rises fastest.

    A zero gradient gives zero, and a tiny one still gives a full step.

    >>> [steepest(jnp.array([3e-30, -4e-30]), p).round(3).tolist() for p in (1, math.inf)]
    [[0.0, -1.0], [1.0, -1.0]]
    """
    if p == math.inf:
        return jnp.sign(gradient)
    if p == 1:
        size = jnp.abs(gradient)
        gradient = jnp.where(size == size.max(), jnp.sign(gradient), 0)
    total = length(gradient, p)
    return gradient / jnp.where(total > 0, total, 1)


def project(
    delta: Array, eps: Number, p: float, low: Number = -jnp.inf, high: Number = jnp.inf
) -> Array:
    """Move `delta` into the ℓp ball of radius `eps` and the box [low, high], which holds 0.

    In ℓ1 and ℓ∞ this is the Euclidean projection on their intersection. In ℓ2 it scales and
    then clips, as PGD does by convention.

    >>> project(jnp.array([3.0, 2.0, 0.5]), 2.0, 1, high=1.0).round(3).tolist()
    [1.0, 1.0, 0.0]
    """
    if p == math.inf:
        return jnp.clip(delta, jnp.maximum(low, -eps), jnp.minimum(high, eps))
    if p == 2:
        size = length(delta, 2)
        return jnp.clip(delta * jnp.where(size > eps, eps / size, 1), low, high)
    size, room = jnp.abs(delta), jnp.where(delta > 0, high, -low)

    def shrunk(threshold: Array) -> Array:
        return jnp.clip(size - threshold, 0, room)

    threshold = _least_threshold(lambda t: jnp.sum(shrunk(t)) <= eps, size.max())[1]
    return jnp.sign(delta) * shrunk(threshold)


def best_corner(gradient: Array, eps: Number, room: Array) -> Array:
    """Return the δ that maximises gradient·δ with ‖δ‖₁ ≤ eps and each |δ_i| ≤ room_i.

    The steepest coordinates fill up first.

    >>> best_corner(jnp.array([3.0, -2.0, 1.0]), 1.5, jnp.ones(3)).tolist()
    [1.0, -0.5, 0.0]
    """
    size, room = jnp.abs(gradient), jnp.minimum(room, eps)

    def filled(threshold: Array) -> Array:
        return jnp.where(size > threshold, room, 0)

    below, above = _least_threshold(lambda t: jnp.sum(filled(t)) <= eps, size.max())
    full, partial = filled(above), filled(below) - filled(above)
    share = (eps - full.sum()) / jnp.where(partial.sum() > 0, partial.sum(), 1)
    return jnp.sign(gradient) * (full + share * partial)


def _least_threshold(fits: Callable[[Array], Array], largest: Array) -> tuple[Array, Array]:
    """Bracket the least threshold in [0, largest] that `fits`. The upper end does fit."""

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        enough = fits(middle)
        return jnp.where(enough, bracket[0], middle), jnp.where(enough, middle, bracket[1])

    zero = jnp.zeros_like(largest)
    return jax.lax.fori_loop(0, _BISECTIONS, halve, (zero, jnp.where(fits(zero), zero, largest)))
