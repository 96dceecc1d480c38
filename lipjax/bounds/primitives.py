"""JAX's primitives in NumPy, for constants and index arrays: nothing here needs compiling."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Params = Mapping[str, Any]


def aligned(operand: Any, params: Params) -> Any:
    """Return `broadcast_in_dim`'s operand with its axes in the result's order, and the new ones."""
    axes = params["broadcast_dimensions"]
    sizes = dict(zip(axes, operand.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(len(params["shape"]))]
    return operand.transpose(np.argsort(axes).tolist()).reshape(shape)


def _pad(params: Params, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        size = x.shape[axis]
        positions = low + np.arange(size) * (gap + 1)
        length = low + high + size + max(size - 1, 0) * gap
        kept = (positions >= 0) & (positions < length)
        padded = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), fill, x.dtype)
        np.moveaxis(padded, axis, 0)[positions[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = padded
    return x


def _slice(params: Params, x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _reshape(params: Params, x: np.ndarray) -> np.ndarray:
    order = params["dimensions"]
    return (x if order is None else x.transpose(order)).reshape(params["new_sizes"])


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    which = np.clip(which.astype(int), 0, len(cases) - 1)
    return np.select([which == i for i in range(1, len(cases))], cases[1:], cases[0])


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda p, x: np.broadcast_to(aligned(x, p), p["shape"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "slice": _slice,
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
"""Primitives that only rearrange their operands. Those with several results return a list."""

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "exp": np.exp,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
"""Elementwise primitives, valid for floats only: integers divide and overflow differently."""

LOGIC: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,
    "select_n": _select,
}
"""Elementwise primitives, valid for every type."""
