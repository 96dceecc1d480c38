"""Converters that move data or compute with shapes. They work on NumPy and JAX arrays alike."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from lipjax.errors import InputError
from lipjax.importers.limits import check_shape
from lipjax.importers.operators.roles import Array, Known, Like, integers, one_of


def identity(x: Array) -> Array:
    return x


def shape(x: Like, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def size(x: Like) -> Array:
    return np.array(x.size, np.int64)


def constant_of_shape(shape: Known, *, xp: Any, value: Array = None) -> Array:
    fill = np.float32(0) if value is None else value.reshape(())
    return xp.broadcast_to(fill, check_shape(shape))


def arange(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Array:
    one_of("stash_type", stash_type, [1])
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return (start + np.arange(*check_shape([count])) * delta).astype(start.dtype)


def reshape(x: Array, shape: Known, *, allowzero: int = 0) -> Array:
    sizes = integers(shape)
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


def flatten(x: Array, *, axis: int) -> Array:
    one_of("axis", axis, range(-x.ndim, x.ndim + 1))
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Array, axes: Known = None) -> Array:
    return x.squeeze(integers(axes) or None)


def unsqueeze(x: Array, axes: Known, *, xp: Any) -> Array:
    return xp.expand_dims(x, integers(axes))


def transpose(x: Array, *, perm: Sequence[int] = ()) -> Array:
    return x.transpose(perm or range(x.ndim)[::-1])


def concat(*parts: Array, xp: Any, axis: int) -> Array:
    if xp is np:
        check_shape([sum(part.size for part in parts)])
    return xp.concatenate(parts, axis)


def split(
    x: Array, split: Known = None, *, outputs: int, axis: int, num_outputs: int | None = None
) -> tuple[Array, ...]:
    one_of("num_outputs", num_outputs, (None, outputs))
    length = x.shape[axis]
    sizes = integers(split) or [-(-length // outputs)] * outputs
    if integers(split) and (sum(sizes), len(sizes)) != (length, outputs):
        raise InputError(f"the sizes {sizes} do not split {length} into {outputs} parts")
    cuts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(_cut(x, axis, range(length)[start:end]) for start, end in cuts)


def _cut(x: Array, axis: int, kept: range) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(x, np.ndarray):
        return x.take(np.array(kept, int), axis)
    if not kept:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    first, last = sorted([kept[0], kept[-1]])
    x = lax.slice_in_dim(x, first, last + 1, abs(kept.step) if len(kept) > 1 else 1, axis)
    return x if kept.step > 0 else lax.rev(x, [axis])


def slice_ranges(
    x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> dict[int, range]:
    """Return the indices that a Slice keeps, for each axis that it changes."""
    count = len(starts)
    axes = normalize_axis_tuple(integers(axes) or range(count), x.ndim)
    steps = integers(steps) or [1] * count
    rows = list(zip(axes, integers(starts), integers(ends), steps, strict=True))
    if any(step < 0 and end in (2**31 - 1, 2**63 - 1) for _, _, end, step in rows):
        raise InputError(
            "it steps back towards the largest integer, which keeps nothing in ONNX's reference "
            "and everything in onnxruntime. Export it with the least integer as the end"
        )
    # Unlike Python, ONNX clamps a start before the first element to it when stepping back.
    kept = {a: range(x.shape[a])[max(i, -x.shape[a]) : j : step] for a, i, j, step in rows}
    return {axis: indices for axis, indices in kept.items() if indices != range(x.shape[axis])}


def slice_(x: Array, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Array:
    for axis, kept in slice_ranges(x, starts, ends, axes, steps).items():
        x = _cut(x, axis, kept)
    return x


def gather(x: Array, indices: Known, *, xp: Any, axis: int) -> Array:
    length = x.shape[axis]
    if indices.size and not -length <= indices.min() <= indices.max() < length:
        raise InputError(f"an index is out of range for an axis of length {length}")
    indices = indices.astype(np.int64) % max(length, 1)
    if indices.ndim == 0:
        return _cut(x, axis, range(indices, indices + 1)).squeeze(axis)
    if xp is np:
        check_shape([x.size // max(length, 1), indices.size])
    return xp.take(x, indices, axis, mode="clip")


def expand(x: Array, shape: Known, *, xp: Any) -> Array:
    target = np.broadcast_shapes(x.shape, integers(shape))
    return xp.broadcast_to(x, check_shape(target) if xp is np else target)


def tile(x: Array, repeats: Known, *, xp: Any) -> Array:
    if xp is np:
        check_shape([x.size, *integers(repeats)])
    return xp.tile(x, integers(repeats))


def pad_widths(x: Array, pads: Any, axes: Any = None) -> list[tuple[int, int]]:
    """Return what a Pad adds before and after each axis; a negative width crops."""
    axes = normalize_axis_tuple(integers(axes) or range(x.ndim), x.ndim)
    pairs = zip(integers(pads[: len(axes)]), integers(pads[len(axes) :]), strict=True)
    widths = dict(zip(axes, pairs, strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(x.ndim)]


def pad(
    x: Array,
    pads: Known,
    value: Known = None,
    axes: Known = None,
    *,
    xp: Any,
    mode: str = "constant",
) -> Array:
    one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    widths = pad_widths(x, pads, axes)
    added = [(max(low, 0), max(high, 0)) for low, high in widths]
    if xp is np:
        check_shape(n + sum(width) for n, width in zip(x.shape, added, strict=True))
    if mode != "constant":
        return xp.pad(_crop(x, widths), added, mode)
    fill = 0 if value is None else np.asarray(value).item()
    return _crop(xp.pad(x, added, constant_values=fill), widths)  # It may crop its own padding.


def _crop(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    for axis, (low, high) in enumerate(widths):
        if min(low, high) < 0:
            x = _cut(x, axis, range(max(-low, 0), x.shape[axis] + min(high, 0)))
    return x


def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    one_of("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return blocks.reshape(n, c * b * b, h // b, w // b)


def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    one_of("mode", mode, ("DCR", "CRD"))
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)
