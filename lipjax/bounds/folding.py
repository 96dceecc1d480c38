"""Merging neighbouring linear steps: the norm of a product is at most the product of the norms.

A step is merged only into the one step that reads it. Two convolutions are never composed, as
padding and cropping between them make the composed kernel another operator.
"""

import collections
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.steps import Linear, Move, Pool, Scale, Step, in_order, positions


def fold(output: Step, *, products: bool = True) -> Step:
    """Return `output` with its steps merged. Without `products`, only padding is merged."""
    steps = in_order(output)
    readers = collections.Counter(operand for step in steps for operand in step.operands)
    folded: dict[Step, Step] = {}
    for original in steps:
        step = dataclasses.replace(original, operands=tuple(folded[s] for s in original.operands))
        while len(step.operands) == 1 and readers[step.operands[0]] == 1:
            merged: Step | None = _padded(step.operands[0], step)
            if merged is None and products:
                merged = _multiplied(step.operands[0], step)
            if merged is None:
                break
            step = merged
        folded[original], readers[step] = step, readers[original]
    return folded[output]


def _multiplied(first: Step, second: Step) -> Step | None:
    if isinstance(first, Linear) and isinstance(second, Scale):
        factor = _per_channel(second, first.outputs)
        return None if factor is None else _rescaled(first, second, first, factor[:, None, None])
    if isinstance(first, Scale) and isinstance(second, Linear):
        factor = _per_channel(first, second.inputs)
        if factor is None or second.inputs.size != first.size:
            return None
        return _rescaled(first, second, second, factor[:, None, :, None])
    if isinstance(first, Linear) and isinstance(second, Linear):
        return _composed(first, second)
    if isinstance(first, Pool) and isinstance(second, Scale) and second.factor.known:
        # An average that leaves the padding out divides each window by its own count.
        weight = first.weight * np.broadcast_to(second.factor.values, second.factor.shape).ravel()
        is_safe = np.isscalar(first.weight) and second.offset == 0
        return dataclasses.replace(first, weight=weight) if is_safe else None
    return None


def _per_channel(scale: Scale, layout: np.ndarray) -> Any:
    """Return the factors as (group, channel), if they do not change with repeat or position."""
    array = scale.factor.values
    if math.prod(array.shape) == 1:
        return array.reshape(1, 1)
    index = np.broadcast_to(positions(array.shape), scale.factor.shape).ravel()[layout]
    labels = array.ravel()[index] if scale.factor.known else index
    return array.reshape(-1)[index[0, 0]] if (labels == labels[0, 0]).all() else None


def _merged(first: Step, second: Step, linear: Linear, **fields: Any) -> Linear:
    parts = tuple(part for step in (first, second) for part in getattr(step, "parts", ()) or [step])
    layer = " + ".join(dict.fromkeys(filter(None, [linear.layer, first.layer, second.layer])))
    layer = " + ".join(dict.fromkeys(layer.split(" + ")))
    return dataclasses.replace(
        linear, operands=first.operands, size=second.size, layer=layer, parts=parts, **fields
    )


def _rescaled(first: Step, second: Step, linear: Linear, factor: Any) -> Linear | None:
    if isinstance(factor, np.ndarray) and (factor == 1).all():
        return _merged(first, second, linear)
    if math.prod(factor.shape) == 1:  # Only the sign need touch the kernel.
        sign, size = logs.namespace(factor).sign(factor), logs.log(abs(factor)).reshape(())
        is_positive = isinstance(sign, np.ndarray) and sign.item() > 0
        kernel = linear.kernel if is_positive else linear.kernel * sign
        return _merged(first, second, linear, kernel=kernel, scale=linear.scale + size)
    (kernel, scale), (factor, size) = logs.normalised(linear.kernel), logs.normalised(factor)
    if _may_underflow(kernel, factor):
        return None
    return _merged(first, second, linear, kernel=kernel * factor, scale=linear.scale + scale + size)


def _may_underflow(*arrays: Any) -> bool:
    known = [np.abs(array) for array in arrays if isinstance(array, np.ndarray)]
    return any(np.min(size, where=size > 0, initial=1) < 1e-140 for size in known)


def _composed(first: Linear, second: Linear) -> Linear | None:
    if first.windows or second.windows or not np.array_equal(first.outputs, second.inputs):
        return None
    (left, a), (right, b) = logs.normalised(first.kernel), logs.normalised(second.kernel)
    if _may_underflow(left, right):
        return None
    scale = first.scale + second.scale + a + b
    return _merged(first, second, second, kernel=left @ right, scale=scale, inputs=first.inputs)


def _padded(move: Step, convolution: Step) -> Linear | None:
    """See circular, reflecting or any other padding, axis by axis, as part of the convolution."""
    if not (isinstance(move, Move) and isinstance(convolution, Linear) and convolution.windows):
        return None
    if len(move.operands) > 1 or move.offset or any(w.sources for w in convolution.windows):
        return None
    repeats, _, groups, channels = convolution.inputs.shape
    sizes = [window.size for window in convolution.windows]
    padded = move.index[convolution.inputs].reshape(repeats, *sizes, groups * channels)
    plane = padded[0, ..., 0]
    if plane.max() < 0:
        return None
    # Guess each axis's sources from one line through the array, then check the whole array.
    corner = np.unravel_index(plane.argmax(), plane.shape)
    originals, sources = [], []
    for axis in range(len(sizes)):
        line = plane[(*corner[:axis], slice(None), *corner[axis + 1 :])]
        distinct, first = np.unique(line, return_index=True)
        originals.append(first[distinct >= 0])
        sources.append(np.where(line < 0, -1, np.searchsorted(distinct[distinct >= 0], line)))
    core = padded[np.ix_(np.arange(repeats), *originals, np.arange(groups * channels))]
    rebuilt = core[np.ix_(np.arange(repeats), *sources, np.arange(groups * channels))]
    inside = functools.reduce(np.logical_and.outer, [source >= 0 for source in sources])
    is_padding = np.array_equal(np.where(inside[..., None], rebuilt, -1), padded)
    if not is_padding or core.min() < 0 or np.bincount(core.ravel()).max() > 1:
        return None
    windows = tuple(
        window
        if np.array_equal(source, np.arange(window.size))
        else dataclasses.replace(window, sources=tuple(source.tolist()))
        for window, source in zip(convolution.windows, sources, strict=True)
    )
    inputs = core.reshape(repeats, -1, groups, channels)
    return dataclasses.replace(convolution, operands=move.operands, windows=windows, inputs=inputs)
