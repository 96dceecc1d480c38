"""Which inputs a sliding window reads along one axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse


@dataclasses.dataclass(frozen=True)
class Window:
    """One axis of a convolution or a pooling, in XLA's terms.

    Attributes:
      size: the length of the array over which the window slides.
      outputs: the number of its positions.
      width: the number of its taps.
      low: the padding before the array; negative for a crop.
      spacing: the distance between the array's elements; above 1 in a transposed convolution.
      sources: if the array was padded with copies of its own elements, the original of each
        element, and −1 for a constant.
    """

    size: int
    outputs: int
    width: int
    stride: int
    low: int
    dilation: int = 1
    spacing: int = 1
    sources: tuple[int, ...] | None = None

    @property
    def inputs(self) -> int:
        return self.size if self.sources is None else max(self.sources) + 1

    @functools.cached_property
    def taps(self) -> np.ndarray:
        """The input that each (output, tap) reads, and −1 in the padding."""
        starts = np.arange(self.outputs)[:, None] * self.stride - self.low
        index, between = np.divmod(starts + np.arange(self.width) * self.dilation, self.spacing)
        index = np.where((between == 0) & (index >= 0) & (index < self.size), index, -1)
        return index if self.sources is None else np.array([*self.sources, -1])[index]

    @property
    def incidence(self) -> Any:
        """The sparse (outputs, inputs) matrix that sums each window."""
        rows, taps = np.nonzero(self.taps >= 0)
        entries = np.ones(len(rows)), (rows, self.taps[rows, taps])
        return sparse.csr_array(entries, shape=(self.outputs, self.inputs))

    @functools.cached_property
    def row_patterns(self) -> np.ndarray:
        """The distinct sets of taps that an output uses, as (pattern, tap) counts."""
        return np.unique(self.taps >= 0, axis=0).astype(float)

    @functools.cached_property
    def column_patterns(self) -> np.ndarray:
        """The distinct sets of taps through which an input passes, as (pattern, tap) counts."""
        counts = np.zeros((self.inputs + 1, self.width))
        np.add.at(counts, (self.taps, np.arange(self.width)), 1)
        return np.unique(counts[:-1], axis=0)


def along_axes(matrices: Sequence[Any], array: Any) -> Any:
    """Multiply each of the last axes of `array` by its matrix."""
    for axis, matrix in enumerate(matrices, array.ndim - len(matrices)):
        moved = array.swapaxes(axis, 0)
        product = matrix @ moved.reshape(len(moved), -1)
        array = product.reshape(-1, *moved.shape[1:]).swapaxes(axis, 0)
    return array
