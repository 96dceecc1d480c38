"""The largest models that are imported. A small file can describe a huge computation."""

import math
from collections.abc import Iterable

from lipjax.errors import InputError

FILE_BYTES = 2**31  # Protocol Buffers' own limit.
WEIGHT_BYTES = 2**33
NODES = 50_000
ELEMENTS = 2**30


def check_shape(shape: Iterable[int]) -> tuple[int, ...]:
    """Return `shape` as Python integers, unless an array of it would be past the limit."""
    sizes = tuple(int(size) for size in shape)
    if math.prod(sizes) > ELEMENTS:
        raise InputError(f"an array of shape {sizes} is past the limit of {ELEMENTS:,} elements")
    return sizes
