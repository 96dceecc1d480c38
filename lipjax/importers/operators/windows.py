"""Converters for convolution and pooling, on (batch, channel, *space) arrays."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lipjax.errors import InputError
from lipjax.importers.operators.roles import Array, one_of
from lipjax.importers.tensors import is_float


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How a window slides along one spatial axis of length `size`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, ceil_mode: int) -> int:
        room = self.size + self.low + self.high - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        # A window that would start in the padding at the end is left out.
        return count - ((count - 1) * self.stride >= self.size + self.low)

    def padding(self, ceil_mode: int) -> tuple[int, int]:
        """Return the padding with which rounding down gives the positions of `ceil_mode`."""
        if not ceil_mode:
            return self.low, self.high
        reach = (self.positions(ceil_mode) - 1) * self.stride + self.span
        return self.low, max(reach - self.size - self.low, 0)

    def counts(self, ceil_mode: int, include_pad: int) -> np.ndarray:
        """Return the number of elements that each position of the window averages."""
        starts = np.arange(self.positions(ceil_mode)) * self.stride - self.low
        taps = starts[:, None] + np.arange(self.kernel) * self.dilation
        first, end = (-self.low, self.size + self.high) if include_pad else (0, self.size)
        return ((first <= taps) & (taps < end)).sum(axis=1)


def _axes(
    x: Array,
    kernel: Sequence[int],
    auto_pad: str,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: int = 0,
) -> list[_Axis]:
    one_of("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if auto_pad != "NOTSET" and any(pads):
        raise InputError(f"pads and auto_pad={auto_pad!r} contradict each other")
    rank = len(kernel)
    pads, strides, dilations = (
        pads or [0] * 2 * rank,
        strides or [1] * rank,
        dilations or [1] * rank,
    )
    if min(pads) < 0 or min(*kernel, *strides, *dilations) < 1:
        raise InputError("the window's sizes must be positive, and its padding not negative")
    rows = zip(x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    axes = [_Axis(*row) for row in rows]
    if auto_pad.startswith("SAME"):
        axes = [_same(axis, extra_first=auto_pad == "SAME_LOWER") for axis in axes]
    if any(axis.positions(ceil_mode) < 1 for axis in axes):
        raise InputError(f"its input is smaller than its window of {tuple(kernel)}")
    return axes


def _shortfall(axis: _Axis) -> int:
    """Return the padding that SAME needs; negative if the last window stops short of the end."""
    return (axis.size - 1) // axis.stride * axis.stride + axis.span - axis.size


def _same(axis: _Axis, extra_first: bool) -> _Axis:
    total = max(_shortfall(axis), 0)
    low = (total + extra_first) // 2
    return dataclasses.replace(axis, low=low, high=total - low)


def _check_pool_padding(axes: Sequence[_Axis], auto_pad: str) -> None:
    """Refuse negative automatic padding, which ONNX leaves open and onnxruntime takes as a crop."""
    for axis in axes if auto_pad.startswith("SAME") else ():
        if _shortfall(axis) + (auto_pad == "SAME_LOWER") <= -2:
            raise InputError(
                f"onnxruntime and ONNX's reference disagree on auto_pad={auto_pad!r} for a window "
                "that is shorter than its stride. Export it with explicit pads"
            )


def conv(
    x: Array,
    kernel: Array,
    bias: Array = None,
    *,
    auto_pad: str,
    dilations: Sequence[int] = (),
    group: int,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    one_of("kernel_shape", tuple(kernel_shape) or kernel.shape[2:], [kernel.shape[2:]])
    axes = _axes(x, kernel.shape[2:], auto_pad, pads, strides, dilations)
    dtype = jnp.result_type(x, kernel)
    y = lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        window_strides=[axis.stride for axis in axes],
        padding=[(axis.low, axis.high) for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        feature_group_count=group,
    )
    return y if bias is None else y + per_channel(bias, y)


def per_channel(vector: Array, x: Array) -> Array:
    """Shape `vector` to broadcast along the channels of `x`."""
    return vector.reshape(1, -1, *[1] * (x.ndim - 2))


def _pool(x: Array, start: Any, combine: Callable, axes: list[_Axis], ceil_mode: int) -> Array:
    return lax.reduce_window(
        x,
        np.array(start, x.dtype),
        combine,
        window_dimensions=(1, 1, *(axis.kernel for axis in axes)),
        window_strides=(1, 1, *(axis.stride for axis in axes)),
        padding=((0, 0), (0, 0), *(axis.padding(ceil_mode) for axis in axes)),
        window_dilation=(1, 1, *(axis.dilation for axis in axes)),
    )


def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int,
    strides: Sequence[int] = (),
) -> Array:
    del storage_order  # It concerns the second output, the indices, which is refused.
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    _check_pool_padding(axes, auto_pad)
    least = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    if all(axis.dilation == 1 for axis in axes):
        return _pool(x, least, lax.max, axes, ceil_mode)
    # JAX cannot differentiate a dilated max-pool, so take each axis as a maximum of slices.
    padding = [(0, 0), (0, 0), *(axis.padding(ceil_mode) for axis in axes)]
    x = jnp.pad(x, padding, constant_values=least)
    for index, axis in enumerate(axes, start=2):
        length = (axis.positions(ceil_mode) - 1) * axis.stride + 1
        starts = range(0, axis.span, axis.dilation)
        taps = [lax.slice_in_dim(x, s, s + length, axis.stride, index) for s in starts]
        x = functools.reduce(jnp.maximum, taps)
    return x


def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    count_include_pad: int,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    _check_pool_padding(axes, auto_pad)
    per_axis = [axis.counts(ceil_mode, count_include_pad) for axis in axes]
    counts = functools.reduce(np.multiply.outer, per_axis).astype(x.dtype)
    if count_include_pad and any(axis.dilation > 1 for axis in axes):
        # Where ceil_mode overhangs the padding, PyTorch and onnxruntime leave the overhang out of
        # the count and ONNX's reference does not. ONNX's tests settle it for dilated windows only.
        counts = np.full_like(counts, np.prod(kernel_shape))
    divisor = counts.flat[0] if counts.min() == counts.max() else counts[None, None]
    return _pool(x, 0, lax.add, axes, ceil_mode) / divisor


def global_average_pool(x: Array) -> Array:
    return jnp.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


def global_max_pool(x: Array) -> Array:
    return jnp.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)
