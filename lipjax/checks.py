"""Checks on the arguments that every entry point shares."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from lipjax.errors import InputError

Clip = tuple[float, float] | None


def check_inputs(x: Any, clip: Clip = None) -> np.ndarray:
    """Return the batch `x` as a NumPy array of finite floats that lie inside `clip`."""
    x = np.asarray(x)
    if x.ndim < 2:
        raise InputError(
            f"x must be a batch, of shape (examples, ...), but has shape {x.shape}. "
            "Pass x[None] for one example, or x[:, None] for one feature."
        )
    if x.size == 0:
        raise InputError(f"x is empty (shape {x.shape}). Pass at least one example.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            f"x must hold floats, not {x.dtype}. Convert integer images as the model expects "
            "them, usually with x.astype('float32') / 255."
        )
    low, high = x.min(), x.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        first = np.argwhere(~np.isfinite(x))[0, 0]
        raise InputError(f"x holds NaN or infinity, first in example {first}. Remove or fill them.")
    if clip is not None:
        if np.shape(clip) != (2,) or not clip[0] < clip[1]:
            raise InputError(f"clip must be (low, high) with low < high, or None; got {clip!r}.")
        if low < x.dtype.type(clip[0]) or high > x.dtype.type(clip[1]):
            raise InputError(
                f"x spans [{low:g}, {high:g}], outside clip={tuple(clip)}. Pass the valid range "
                "of the inputs as clip, or clip=None if they are unbounded."
            )
    return x


def check_labels(y: Any, count: int, classes: int) -> np.ndarray:
    """Return `y` as `count` int32 labels in [0, classes)."""
    y = np.asarray(y)
    if y.ndim != 1:
        raise InputError(
            f"y must hold one integer label per example, but has shape {y.shape}. "
            "Pass y.argmax(1) for one-hot labels, or y.ravel() for a column."
        )
    if len(y) != count:
        raise InputError(f"x has {count} examples but y has {len(y)} labels; lengths must match.")
    if y.dtype.kind not in "iub":
        raise InputError(f"y must hold integer labels, not {y.dtype}. Pass y.astype(int).")
    if y.min() < 0 or y.max() >= classes:
        raise InputError(
            f"Labels are out of range: y spans {y.min()} to {y.max()}, but the model has "
            f"{classes} classes. Number them from 0 to {classes - 1}."
        )
    return y.astype(np.int32)


def check_radius(eps: Any) -> float:
    """Return the radius `eps` as a finite float that is not negative."""
    value = np.asarray(eps)
    if value.ndim or value.dtype.kind not in "iuf" or not math.isfinite(value):
        raise InputError(f"The radius eps must be one finite number; got {eps!r}.")
    if value < 0:
        raise InputError(f"The radius eps is negative ({eps}). Pass a radius of 0 or more.")
    return float(value)


def check_norm(p: Any, *, searchable: bool = False) -> float:
    """Return the order `p` of a norm. A search (attack, estimate) needs 1, 2 or infinity."""
    if not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise InputError(f"norm must be a number p >= 1 or math.inf; got {p!r}.")
    if searchable and p not in (1, 2, math.inf):
        raise InputError(f"Attacks and estimates work in norm 1, 2 or math.inf; got {p!r}.")
    return float(p)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value`, a number of steps, runs or the like, as an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)
