"""Convolution and pooling for XLA's CPU back end, which is fast at matrix products only.

Images here are laid out (rows, columns, examples, channels): a spatial transform is then one
product from the left, and mixing channels is one product from the right.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy._core._multiarray_umath import __cpu_features__

from lipjax.execution import devices
from lipjax.execution.transforms import Axis, Transform

Product = Callable[[Array, Array, bool], Array]
"""`product(x, weights, from_left)`: `weights @ x` or `x @ weights`, over stacks of matrices."""


def exact_product(x: Array, weights: Array, from_left: bool) -> Array:
    """Multiply, with derivatives at full precision."""
    return _multiply(x, weights, from_left, x.dtype)


def search_product(x: Array, weights: Array, from_left: bool) -> Array:
    """Multiply at full precision, with a derivative in bfloat16, for `x` alone."""
    return _rough_backwards(x, weights, weights.mT.astype(jnp.bfloat16), from_left)


def _multiply(x: Array, weights: Array, from_left: bool, dtype: np.dtype) -> Array:
    weights = jnp.broadcast_to(weights, x.shape[:-2] + weights.shape[-2:])
    operands = (weights, x) if from_left else (x, weights)
    return jnp.matmul(*operands, preferred_element_type=dtype)


def _multiply_roughly(x: Array, weights: Array, from_left: bool) -> Array:
    def settled(array: Array) -> Array:
        """XLA has bfloat16 kernels for row-major arrays only: keep transposes from folding in."""
        return lax.optimization_barrier(array.ravel()).reshape(array.shape)

    left, right = (settled(array.astype(jnp.bfloat16)) for array in (x, weights))
    return lax.optimization_barrier(_multiply(left, right, from_left, x.dtype))


def has_fast_bfloat16() -> bool:
    """Say whether this CPU multiplies bfloat16 faster than float32."""
    return devices.on_cpu() and __cpu_features__.get("AVX512BF16", False)


@jax.custom_vjp
def rough_matmul(a: Array, b: Array) -> Array:
    """Multiply two matrices in bfloat16 where that is faster, derivatives included."""
    return _multiply_roughly(a, b, False) if has_fast_bfloat16() else a @ b


rough_matmul.defvjp(
    lambda a, b: (rough_matmul(a, b), (a, b)),
    lambda saved, g: (rough_matmul(g, saved[1].T), rough_matmul(saved[0].T, g)),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _rough_backwards(x: Array, weights: Array, transposed: Array, from_left: bool) -> Array:
    return exact_product(x, weights, from_left)


def _rough_forward(x: Array, weights: Array, transposed: Array, left: bool) -> tuple[Array, Array]:
    return exact_product(x, weights, left), transposed


def _rough_backward(left: bool, transposed: Array, g: Array) -> tuple[Array, None, None]:
    result = _multiply(g.astype(transposed.dtype), transposed, left, g.dtype)
    return lax.optimization_barrier(result), None, None  # See `_multiply_roughly`.


_rough_backwards.defvjp(_rough_forward, _rough_backward)


def transformed_convolution(
    x: Array, kernel: Array, axes: Sequence[Axis], product: Product, transform: Transform
) -> Array:
    """Convolve plane by plane, between a transform and its inverse."""
    examples, (channels, features) = x.shape[2], kernel.shape[2:]

    def apply(stages: Sequence[tuple[np.ndarray, int]], x: Array) -> Array:
        for matrix, blocks in stages:
            shape = (blocks, matrix.shape[1], -1)
            x = product(x.reshape(shape[blocks == 1 :]), jnp.asarray(matrix, x.dtype), True)
        return x

    planes = jnp.asarray(transform.kernel, x.dtype) @ kernel.reshape(-1, channels * features)
    planes = planes.reshape(-1, channels, features)
    x = apply(transform.analysis, x).reshape(len(planes), -1, channels)
    x = apply(transform.synthesis, product(x, planes, False))
    return x.reshape(*(axis.outputs for axis in axes), examples, features)


def dense_convolution(x: Array, kernel: Array, axes: Sequence[Axis], product: Product) -> Array:
    """Convolve a tiny map as one dense layer."""
    rows, columns = (axis.incidence() for axis in axes)
    incidence = jnp.asarray(np.einsum("hia,wjb->hwijab", rows, columns), x.dtype)
    matrix = jnp.einsum("hwijab,abco->hwcijo", incidence, kernel)
    flat = x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)
    result = product(flat, matrix.reshape(flat.shape[1], -1), False)
    return result.reshape(-1, *matrix.shape[3:]).transpose(1, 2, 0, 3)


def patch_convolution(x: Array, kernel: Array, axes: Sequence[Axis], product: Product) -> Array:
    """Convolve an image of few channels by copying out its patches."""
    # The barrier keeps the derivative's sum of shifted copies in a layout that vectorises.
    x = lax.optimization_barrier(_padded(x, axes).transpose(3, 0, 1, 2))
    for position, axis in enumerate(axes):  # One axis at a time: k + k slices, not k².
        x = jnp.stack(_shifts(x, axis, 2 * position + 1))
    matrix = kernel.transpose(1, 0, 2, 3).reshape(-1, kernel.shape[3])
    return product(x.reshape(len(matrix), -1).T, matrix, False).reshape(*x.shape[3:], -1)


def narrow_convolution(x: Array, kernel: Array, axes: Sequence[Axis], product: Product) -> Array:
    """Convolve few channels into few, pixel by pixel, with the examples in the vector lanes."""
    x = lax.optimization_barrier(_padded(x, axes).mT)
    for position in (1, 0):
        x = jnp.stack(_shifts(x, axes[position], position), 2)
    matrix = kernel.reshape(-1, kernel.shape[3]).T
    result = product(x.reshape(-1, matrix.shape[1], x.shape[-1]), matrix, True)
    return lax.optimization_barrier(result).mT.reshape(*x.shape[:2], x.shape[-1], -1)


def widening_convolution(x: Array, kernel: Array, axes: Sequence[Axis], product: Product) -> Array:
    """Convolve few channels into many. XLA does this well, but not the input's derivative."""
    spare = (0, int(x.shape[3] == 3))  # Four channels are four times faster than three.
    value = lax.conv_general_dilated(
        jnp.pad(lax.stop_gradient(x), [(0, 0), (0, 0), (0, 0), spare]),
        jnp.pad(kernel, [(0, 0), (0, 0), spare, (0, 0)]),
        [axis.stride for axis in axes],
        [axis.padding for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=("HWNC", "HWIO", "HWNC"),
    )
    return _plus_slope_of(value, patch_convolution(x, lax.stop_gradient(kernel), axes, product))


@jax.custom_jvp
def _plus_slope_of(value: Array, other: Array) -> Array:
    return value


_plus_slope_of.defjvps(lambda slope, *_: slope, lambda slope, *_: slope)


def pointwise_convolution(x: Array, kernel: Array, axes: Sequence[Axis], product: Product) -> Array:
    """Convolve with a 1×1 kernel."""
    (x,) = _shifts(_shifts(_padded(x, axes), axes[0], 0)[0], axes[1], 1)
    return product(x.reshape(-1, x.shape[3]), kernel[0, 0], False).reshape(*x.shape[:3], -1)


def depthwise_convolution(x: Array, kernel: Array, axes: Sequence[Axis], _: Product) -> Array:
    """Convolve each channel by itself, as a sum of shifted copies."""
    terms = (
        shifted * kernel[a, b, 0]
        for a, rows in enumerate(_shifts(_padded(x, axes), axes[0], 0))
        for b, shifted in enumerate(_shifts(rows, axes[1], 1))
    )
    return functools.reduce(jnp.add, terms)


def _padded(x: Array, axes: Sequence[Axis]) -> Array:
    padding = [*((*axis.padding, 0) for axis in axes), (0, 0, 0), (0, 0, 0)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


def _shifts(padded: Array, axis: Axis, position: int) -> list[Array]:
    """Return what each tap reads along one axis."""
    span = (axis.outputs - 1) * axis.stride + 1
    starts = range(0, axis.taps * axis.dilation, axis.dilation)
    return [lax.slice_in_dim(padded, s, s + span, axis.stride, position) for s in starts]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(x: Array, window: tuple[int, int]) -> Array:
    """Pool windows that tile the image. As in JAX, a tie's first element takes the gradient."""
    return functools.reduce(jnp.maximum, _corners(x, window)).reshape(_pooled_shape(x, window))


def _pooled_shape(x: Array, window: tuple[int, int]) -> tuple[int, ...]:
    return x.shape[0] // window[0], x.shape[1] // window[1], *x.shape[2:]


def _corners(x: Array, window: tuple[int, int]) -> list[Array]:
    rows, columns = _pooled_shape(x, window)[:2]
    tiled = x.reshape(rows, window[0], columns, window[1], -1)
    return [tiled[:, i, :, j] for i, j in itertools.product(*map(range, window))]


def _max_pool_forward(x: Array, window: tuple[int, int]) -> tuple[Array, Array]:
    best, *others = _corners(x, window)
    winner = jnp.zeros(best.shape, jnp.int8)
    for index, corner in enumerate(others, 1):
        winner, best = jnp.where(corner > best, np.int8(index), winner), jnp.maximum(best, corner)
    return best.reshape(_pooled_shape(x, window)), winner


def _max_pool_backward(window: tuple[int, int], winner: Array, g: Array) -> tuple[Array]:
    winner, g = lax.optimization_barrier((winner, g))  # Or XLA finds them again for each corner.
    index = np.arange(math.prod(window), dtype=np.int8).reshape(window[0], 1, window[1], 1)
    spread = jnp.where(
        winner[:, None, :, None] == index, g.reshape(winner.shape)[:, None, :, None], 0
    )
    return (spread.reshape(g.shape[0] * window[0], g.shape[1] * window[1], *g.shape[2:]),)


max_pool.defvjp(_max_pool_forward, _max_pool_backward)


@jax.custom_vjp
def permute(x: Array, order: Array, inverse: Array) -> Array:
    """Reorder axis 1. The derivative is then another gather, where JAX's is a slow scatter."""
    moved = lax.optimization_barrier(x).at[:, order].get(mode="promise_in_bounds")
    return lax.optimization_barrier(moved)


permute.defvjp(
    lambda x, order, inverse: (permute(x, order, inverse), (inverse, order)),
    lambda orders, g: (permute(g, *orders), None, None),
)
