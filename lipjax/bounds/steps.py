"""The few kinds of step into which every supported model is translated.

A step maps the flattened results of its operands to one flat array, for a batch of two examples.
Each kind says which elements it `reads` to produce the `needed` ones, and gives its `gain`: the
logarithm of its Lipschitz constant from the former to the latter.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.logs import Log
from lipjax.bounds.terms import Constant
from lipjax.bounds.windows import Window, along_axes

Mask = np.ndarray
"""One boolean for each element of a step's result."""

MOST_GROUPS = 128
"""The most groups of a dense step, such as members under `vmap`, that are bounded one by one."""


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Step:
    """The input, and the base of the other steps. `offset` bounds the constants that it adds."""

    operands: tuple["Step", ...]
    size: int
    layer: str
    operation: str
    offset: float = 0.0

    def reads(self, needed: Mask) -> list[Mask]:
        return [needed] * len(self.operands)

    def gain(self, needed: Mask, p: float) -> Log:
        raise NotImplementedError


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Move(Step):
    """Copies element `index[i]` of the concatenated operands, or a constant where that is −1."""

    index: np.ndarray

    def copies(self, needed: Mask) -> list[np.ndarray]:
        """Count how often each element of each operand is copied."""
        ends = np.cumsum([operand.size for operand in self.operands])
        counts = np.bincount(self.index[needed & (self.index >= 0)], minlength=ends[-1])
        return np.split(counts, ends[:-1])

    def reads(self, needed: Mask) -> list[Mask]:
        return [count > 0 for count in self.copies(needed)]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Sum(Step):
    """Adds its two operands, each with its sign."""

    signs: tuple[int, int]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Scale(Step):
    """Multiplies each element by a constant, and adds one."""

    factor: Constant

    def gain(self, needed: Mask, p: float) -> Log:
        array = self.factor.values
        shape = (1,) * (len(self.factor.shape) - array.ndim) + array.shape
        repeated = tuple(axis for axis, size in enumerate(shape) if size == 1)
        used = np.flatnonzero(needed.reshape(self.factor.shape).any(repeated))
        return logs.log(abs(array.reshape(-1)[used]).max())


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Activation(Step):
    """Applies to each element a function whose slopes are at most `steepest` in size."""

    steepest: Any
    monotone: bool

    def gain(self, needed: Mask, p: float) -> Log:
        return logs.log(self.steepest)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Grouped(Step):
    """Applies one function, of constant `constant(p)`, to each of `groups` runs of elements."""

    groups: int
    constant: Callable[[float], float]

    def reads(self, needed: Mask) -> list[Mask]:
        width = self.operands[0].size // self.groups
        return [needed.reshape(self.groups, -1).any(axis=1).repeat(width)]

    def gain(self, needed: Mask, p: float) -> Log:
        return logs.log(self.constant(p))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Pool(Step):
    """Takes the sum or an extreme of each window, and multiplies it by `weight`.

    Each of `incidence` is a sparse (outputs, inputs) matrix of ones, for one axis.
    """

    incidence: tuple[Any, ...]
    sums: bool
    weight: Any = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(matrix.shape[0] for matrix in self.incidence)

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """Add each window's weight to the elements in it."""
        return along_axes([matrix.T for matrix in self.incidence], weights.reshape(self.shape))

    def reads(self, needed: Mask) -> list[Mask]:
        return [self.spread(needed.astype(float)).ravel() > 0]

    def gain(self, needed: Mask, p: float) -> Log:
        weights = needed * np.abs(self.weight)
        counts = [matrix.sum(axis=1) for matrix in self.incidence]
        terms = functools.reduce(np.multiply.outer, counts).ravel() if self.sums else 1
        at_one, at_infinity = self.spread(weights).max(), (weights * terms).max()
        return logs.interpolate(logs.log(at_one), logs.log(at_infinity), p)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Linear(Step):
    """A convolution, or a dense map, which is one with no spatial axes.

    Attributes:
      kernel: (groups, taps, channels in, channels out), to be multiplied by `exp(scale)`.
      windows: one for each spatial axis.
      inputs: the operand's element at each (repeat, position, group, channel).
      outputs: the same for this step's own elements.
      parts: the steps that were folded into this one, if any, in order.
    """

    kernel: Any
    windows: tuple[Window, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    scale: Log = 0.0
    parts: tuple[Step, ...] = ()

    def reads(self, needed: Mask) -> list[Mask]:
        read = np.zeros(self.operands[0].size, bool)
        read[self.inputs] = needed[self.outputs].any(axis=(1, 3), keepdims=True)
        return [read]

    def selection(self, needed: Mask) -> tuple[np.ndarray, np.ndarray]:
        """Return which groups, and which output channels within a group, are needed."""
        used = needed[self.outputs].any(axis=(0, 1))
        return used.any(axis=1), used.any(axis=0)

    def selected(self, needed: Mask) -> Any:
        """Return the part of the kernel that is needed."""
        groups, channels = self.selection(needed)
        kernel = self.kernel if groups.all() else self.kernel[np.flatnonzero(groups)]
        return kernel if channels.all() else kernel[..., np.flatnonzero(channels)]


def in_order(output: Step) -> list[Step]:
    """Return the steps that `output` depends on, each after its operands."""
    ordered: dict[Step, None] = {}
    pending = [output]
    while pending:
        missing = [step for step in pending[-1].operands if step not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def needs(steps: Sequence[Step], wanted: Mask) -> dict[Step, Mask]:
    """Return the elements of each step on which the `wanted` elements of the last depend."""
    needed = {steps[-1]: wanted}
    for step in reversed(steps):
        if step in needed:
            for operand, read in zip(step.operands, step.reads(needed[step]), strict=True):
                if read.any():
                    needed[operand] = needed[operand] | read if operand in needed else read
    return needed


def positions(shape: Sequence[int]) -> np.ndarray:
    """Return an array of `shape` that holds each element's place in the flat order."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
