"""Converters for dense layers, normalisation, reductions and softmax.

Scales stay apart from the weights that they multiply: a product formed here would be rounded,
and the proofs are about the numbers in the file.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from lipjax.importers.operators.roles import Array, Known, inference_only, integers, one_of
from lipjax.importers.operators.shapes import flatten
from lipjax.importers.operators.windows import per_channel
from lipjax.importers.tensors import is_float


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Array:
    y = jnp.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else (alpha * y).astype(y.dtype)
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else jnp.multiply(beta, c).astype(y.dtype))


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    outputs: int,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> Array:
    inference_only(training_mode or outputs > 1)  # Before opset 14, more outputs mean training.
    del momentum  # It acts in training only.
    gain = lax.rsqrt(jnp.add(variance, epsilon)) * scale
    return (x - per_channel(mean, x)) * per_channel(gain, x) + per_channel(bias, x)


def _standardise(x: Array, first_axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    axes = tuple(range(normalize_axis_index(first_axis, x.ndim), x.ndim))
    mean = jnp.mean(x, axes, keepdims=True)
    centred = x - mean
    inverse_deviation = lax.rsqrt(jnp.mean(jnp.square(centred), axes, keepdims=True) + epsilon)
    return centred * inverse_deviation, mean, inverse_deviation


def layer_norm(
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Array, ...]:
    one_of("stash_type", stash_type, [1])
    y, *statistics = _standardise(x, axis, epsilon)
    return (y * scale if bias is None else y * scale + bias), *statistics


def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return _standardise(x, 2, epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


def reduction(name: str) -> Callable[..., Array]:
    """Return the converter that reduces by NumPy's function `name`."""

    def convert(
        x: Array, axes: Known = None, *, xp: Any, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Array:
        if noop_with_empty_axes and not integers(axes):
            return x
        empty = (
            {"initial": _extreme(name, x.dtype)} if name in ("max", "min") and not x.size else {}
        )
        y = getattr(xp, name)(x, integers(axes) or None, keepdims=bool(keepdims), **empty)
        return y.astype(x.dtype)

    return convert


def _extreme(name: str, dtype: np.dtype) -> Any:
    """Return the maximum or the minimum of no values."""
    if is_float(dtype):
        return -np.inf if name == "max" else np.inf
    if dtype == np.bool_:
        return name == "min"
    return np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max


def softmax(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return the converter for `function`, which is softmax or its logarithm."""

    def convert(x: Array, *, opset: int, axis: int) -> Array:
        axis = normalize_axis_index(axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Older opsets normalise over all axes from `axis` on.
        return function(flatten(x, axis=axis), 1).reshape(x.shape)

    return convert
