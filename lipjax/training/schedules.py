"""Learning-rate schedules: a factor on the rate, given the fraction of training that is done."""

import jax.numpy as jnp
from jax import Array


def constant(progress: Array) -> Array:
    """Return 1 throughout."""
    return jnp.ones_like(progress)


def one_cycle(progress: Array, warm_up: float = 0.1) -> Array:
    """Rise in a line from 0.04 to 1 over the fraction `warm_up`, then fall to 0 on a half cosine.

    >>> [round(float(one_cycle(t)), 3) for t in (0.0, 0.1, 0.55, 1.0)]
    [0.04, 1.0, 0.5, 0.0]
    """
    falling = 0.5 + 0.5 * jnp.cos(jnp.pi * (progress - warm_up) / (1 - warm_up))
    return jnp.where(progress < warm_up, 0.04 + 0.96 * progress / warm_up, falling)
