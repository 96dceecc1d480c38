"""The numbers that objectives take: their checks, and their growth early in training."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array

from lipjax.errors import InputError
from lipjax.training.objectives import Step


def check_setting(objective: Any, name: str, most: float = math.inf) -> None:
    """Require a finite field from 0 to `most`, and make it a float, which never recompiles."""
    value = getattr(objective, name)
    if not isinstance(value, numbers.Real | str | None):  # Inside the step it is a tracer.
        return
    if isinstance(value, str | None) or not (0 <= float(value) <= most and math.isfinite(value)):
        limit = f"from 0 to {most:g}" if most < math.inf else "of 0 or more"
        kind = type(objective).__name__
        raise InputError(f"{kind}'s {name} must be a finite number {limit}; got {value!r}.")
    object.__setattr__(objective, name, float(value))


def warmed_up(value: float, warm_up: float, step: Step) -> Array:
    """Return `value`, reached in a line from 0 over the fraction `warm_up` of training."""
    return value * jnp.where(step.progress < warm_up, step.progress / warm_up, 1)
