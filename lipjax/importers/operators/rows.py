"""Tests of whether a node treats each row (index of axis 0) of its inputs on its own.

Such a node, exported for one batch size, is right for any. Each test sees a `Call` with the
shapes of the exported batch size. A false answer is always safe.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lipjax.importers.operators import shapes
from lipjax.importers.operators.roles import integers


@dataclasses.dataclass(frozen=True)
class Call:
    """A node's inputs, which of them depend on the model's input, and its arguments by name."""

    inputs: Sequence[Any]
    varies: Sequence[bool]
    named: Mapping[str, Any]


Test = Callable[[Call], bool]


def never(call: Call) -> bool:
    return False


def first(call: Call) -> bool:
    """The first input holds the rows, and the others are settings or weights."""
    return not any(call.varies[1:])


def broadcast(call: Call) -> bool:
    """Broadcasting lines up the rows of the varying inputs, and the others have none."""
    rank = max(map(np.ndim, call.inputs))
    return all(
        x.ndim == rank if varies else np.ndim(x) < rank or x.shape[0] == 1
        for x, varies in zip(call.inputs, call.varies, strict=True)
        if x is not None
    )


def _spares_rows(call: Call, axes: Any) -> bool:
    return all(axis % call.inputs[0].ndim for axis in integers(axes))


def along_axis(call: Call) -> bool:
    return first(call) and _spares_rows(call, call.named["axis"])


def concat(call: Call) -> bool:
    return all(call.varies) and _spares_rows(call, call.named["axis"])


def layer_norm(call: Call) -> bool:
    return along_axis(call) and broadcast(call)


def reduction(call: Call) -> bool:
    axes = integers(call.named["axes"])
    return _spares_rows(call, axes) if axes else bool(call.named["noop_with_empty_axes"])


def matmul(call: Call) -> bool:
    return first(call) and call.inputs[0].ndim >= 2 >= call.inputs[1].ndim


def gemm(call: Call) -> bool:
    # The third input is added to the product: a bias, or from tf2onnx a residual branch too.
    product = Call(call.inputs[:2], call.varies[:2], call.named)
    addition = Call(call.inputs[::2], call.varies[::2], call.named)
    return call.varies[0] and matmul(product) and broadcast(addition) and not call.named["transA"]


def transpose(call: Call) -> bool:
    return tuple(call.named["perm"][:1]) == (0,)


def slice_(call: Call) -> bool:
    # Even a slice that keeps every exported row would cut a longer batch, unless it is open.
    x, starts, ends, axes, steps = call.named.values()
    longest = np.broadcast_to(np.False_, (2**31 - 1, *x.shape[1:]))
    return 0 not in shapes.slice_ranges(longest, starts, ends, axes, steps)


def pad(call: Call) -> bool:
    return shapes.pad_widths(call.inputs[0], call.named["pads"], call.named["axes"])[0] == (0, 0)


def tile(call: Call) -> bool:
    return integers(call.named["repeats"])[0] == 1
