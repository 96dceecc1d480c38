"""Labelled images, and how to cut them."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from lipjax.errors import InputError


def unit_range(pixels: np.ndarray) -> np.ndarray:
    """Bytes 0..255 as float32 in [0, 1], without a float64 copy on the way."""
    return np.divide(pixels, np.float32(255), dtype=np.float32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Images with their labels. Index it with a slice or an array of rows to get a smaller one.

    Attributes:
        pixels: uint8, (n, height, width, channels).
        labels: int32, (n,).
    """

    pixels: np.ndarray
    labels: np.ndarray

    @functools.cached_property
    def images(self) -> np.ndarray:
        """`pixels / 255` as float32. Made on first use, as it takes four times the memory."""
        return unit_range(self.pixels)

    def hold_out(self, count: int) -> tuple[Split, Split]:
        """Cut off the last `count` rows, and return (the rest, those rows).

        >>> from lipjax import datasets
        >>> train, validation = datasets.load("mnist-sample").train.hold_out(1000)
        >>> len(train), len(validation)
        (9000, 1000)
        """
        if not isinstance(count, int | np.integer) or not 0 <= count < len(self):
            raise InputError(
                f"Cannot hold out {count} of {len(self)} examples: "
                f"give a whole number from 0 to {len(self) - 1}."
            )
        cut = len(self) - count
        return self[:cut], self[cut:]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        if isinstance(rows, int | np.integer):
            raise TypeError("Index a Split with a slice or an array; for one image use .images[i].")
        return Split(self.pixels[rows], self.labels[rows])

    def __repr__(self) -> str:
        return f"Split({len(self):,} images of {self.pixels.shape[1:]})"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A training and a test split. Label `i` stands for `class_names[i]`."""

    name: str
    train: Split
    test: Split
    class_names: tuple[str, ...]
