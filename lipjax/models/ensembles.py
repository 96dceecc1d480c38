"""Bagging and stacking as Flax modules."""

import functools
import operator
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from lipjax.errors import InputError

SETTINGS = "ensemble"
"""The collection that holds a bag's weights and a stack's budget. Training leaves it alone."""


def member_name(index: int) -> str:
    """Return the name under which a member's variables are kept."""
    return f"member_{index}"


class Pretrained:
    """Any model as a member. Flax neither looks inside it nor needs to hash it."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, x: Array) -> Array:
        return self.function(x)


class Bagging(nn.Module):
    """The weighted average `Σ w_i f_i(x)` of the members' outputs.

    Attributes:
        members: Flax modules, or any other functions of a batch.
        weights: the first value of the variable `ensemble/weights`; equal by default. As a
            variable, they change with no new compilation.
    """

    members: Sequence[Callable[[Array], Array]]
    weights: Sequence[float] | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        outputs = _outputs(self.members, x)
        shapes = [output.shape[1:] for output in outputs]
        if len(set(shapes)) > 1:
            raise InputError(f"A bag's members must have outputs of one shape, but give {shapes}.")
        first = [1 / len(outputs)] * len(outputs) if self.weights is None else self.weights
        weights = self.variable(SETTINGS, "weights", jnp.array, first, jnp.float32).value
        if len(weights) != len(outputs):
            raise InputError(f"A bag of {len(outputs)} members has {len(weights)} weights.")
        return functools.reduce(operator.add, (weights[i] * z for i, z in enumerate(outputs)))


class Stacking(nn.Module):
    """A meta-learner on the members' outputs, side by side: `g([f_1(x); …; f_n(x)])`.

    Attributes:
        members: Flax modules, or any other functions of a batch.
        meta: the meta-learner g.
    """

    members: Sequence[Callable[[Array], Array]]
    meta: nn.Module

    @nn.compact
    def __call__(self, x: Array) -> Array:
        outputs = [z.reshape(x.shape[0], -1) for z in _outputs(self.members, x)]
        return self.meta(jnp.concatenate(outputs, axis=1))


def _outputs(members: Sequence[Callable[[Array], Array]], x: Array) -> list[Array]:
    if not members:
        raise InputError("An ensemble needs at least one member.")
    # Without a copy, Flax would give a module that is listed twice one set of weights.
    return [
        (f.copy(name=member_name(i)) if isinstance(f, nn.Module) else f)(x)
        for i, f in enumerate(members)
    ]
