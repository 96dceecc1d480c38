"""Converters for arithmetic, casts and activations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.importers.limits import check_shape
from lipjax.importers.operators.roles import Array, Known, Like, inference_only, one_of
from lipjax.importers.tensors import is_float, numpy_type, widened


def unary(name: str) -> Callable[..., Array]:
    """Return the converter that calls NumPy's function `name`."""
    return lambda x, *, xp: getattr(xp, name)(x)


def chained(name: str) -> Callable[..., Array]:
    """Return the converter that combines its inputs, in order, by NumPy's function `name`."""

    def convert(*operands: Array, xp: Any) -> Array:
        if xp is np:
            check_shape(np.broadcast_shapes(*(operand.shape for operand in operands)))
        return functools.reduce(getattr(xp, name), operands)

    return convert


def activation(function: Callable[[Array], Array]) -> Callable[..., Array]:
    """Return the converter that calls `function`, and takes none of its options for attributes."""
    return lambda x: function(x)


def mean(*operands: Array, xp: Any) -> Array:
    return chained("add")(*operands, xp=xp) / len(operands)


def divide(a: Array, b: Array, *, xp: Any) -> Array:
    if is_float(a.dtype):
        return chained("divide")(a, b, xp=xp)
    return (a - mod(a, b, xp=xp, fmod=1)) // b  # Integers round towards zero.


def mod(a: Array, b: Array, *, xp: Any, fmod: int) -> Array:
    one_of("fmod", fmod, (0, 1))
    return chained("fmod" if fmod else "mod")(a, b, xp=xp)


def power(x: Array, exponent: Known, *, xp: Any) -> Array:
    if exponent.ndim == 0 and float(exponent).is_integer():
        exponent = int(exponent)  # An integer power has a derivative at negative x too.
    return xp.power(x, exponent).astype(x.dtype)


def where(condition: Array, a: Array, b: Array, *, xp: Any) -> Array:
    return xp.where(condition, a, b)


def clip(x: Array, min: Array = None, max: Array = None, *, xp: Any) -> Array:
    return x if min is None and max is None else xp.clip(x, min, max)


def cast(x: Array, *, xp: Any, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast_like(
        x, np.zeros((), numpy_type(to)), xp=xp, saturate=saturate, round_mode=round_mode
    )


def cast_like(x: Array, like: Like, *, xp: Any, saturate: int = 1, round_mode: str = "up") -> Array:
    del saturate, round_mode  # They concern 8-bit floats, which are refused.
    dtype = like.dtype if xp is np else jax.dtypes.canonicalize_dtype(like.dtype)
    return xp.asarray(x).astype(dtype).astype(widened(dtype))


def dropout(
    x: Array, ratio: Like = None, training_mode: Known = False, *, outputs: int, seed: int = 0
) -> Array:
    inference_only(training_mode)
    del ratio, seed  # They act in training only.
    return (x, jnp.ones(x.shape, bool)) if outputs > 1 else x


def leaky_relu(x: Array, *, alpha: float) -> Array:
    return jax.nn.leaky_relu(x, alpha)


def prelu(x: Array, slope: Array) -> Array:
    return jax.nn.leaky_relu(x, slope)


def elu(x: Array, *, alpha: float) -> Array:
    return jax.nn.elu(x, alpha)


def celu(x: Array, *, alpha: float) -> Array:
    return jax.nn.celu(x, alpha)


def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * jax.nn.elu(x, alpha)


def gelu(x: Array, *, approximate: str) -> Array:
    one_of("approximate", approximate, ("none", "tanh"))
    return jax.nn.gelu(x, approximate == "tanh")


def swish(x: Array, *, alpha: float) -> Array:
    return jax.nn.silu(x) if alpha == 1 else x * jax.nn.sigmoid(alpha * x)


def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)
