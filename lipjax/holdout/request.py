"""What a reader is asked for, what it hands back, and how much it will read."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lipjax.errors import InputError

MAX_VALUES = 2**30  # 4 GiB as float32.
MAX_EXAMPLES = 5_000_000


@dataclasses.dataclass(frozen=True)
class Request:
    """What the model takes, and the user's word on what a file cannot say for itself.

    Every field after `classes` holds one of the command line's options.
    """

    input_shape: tuple[int, ...]
    classes: int
    class_names: Sequence[str] | None = None
    clip: tuple[float, float] | Literal["auto"] | None = "auto"
    scale: float | None = None
    flat_order: Literal["chw", "hwc"] | None = None
    keys: Sequence[str] | None = None
    label_column: str | None = None
    features: Sequence[str] | None = None
    resize: bool = False
    limit: int | None = None
    seed: int = 0

    def sample(self, count: int) -> np.ndarray:
        """The rows to audit. Random, because files are often sorted by class."""
        if self.limit is None or self.limit >= count:
            return np.arange(count)
        return np.sort(np.random.default_rng(self.seed).choice(count, self.limit, replace=False))


@dataclasses.dataclass(frozen=True)
class Raw:
    """Examples as a file holds them: any layout, any scale, labels as numbers or names."""

    values: np.ndarray
    labels: np.ndarray
    notes: tuple[str, ...] = ()
    class_names: Sequence[str] | None = None
    files: Sequence[str] | None = None
    rows: np.ndarray | None = None  # Set by a reader that has drawn the sample itself.
    is_table: bool = False


def check_size(shape: Sequence[int], source: object, remedy: str) -> None:
    """Refuse a batch of this shape if it is past the limits."""
    if shape[0] > MAX_EXAMPLES or math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{source} holds {shape[0]:,} examples of {math.prod(shape[1:]):,} values, past the "
            f"limit of {MAX_EXAMPLES:,} examples and {MAX_VALUES:,} values in all. {remedy}"
        )


def listed(names: Sequence[object], most: int = 12) -> str:
    """The first few names, for a message."""
    return ", ".join(map(str, names[:most])) + (", ..." if len(names) > most else "")
