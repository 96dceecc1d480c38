"""Layers whose ℓ2 constant is 1 by construction, and networks made of them.

Nothing here is trusted because of its name: certificates come from `upper_bound` on the weights.
Train with `lipjax.training.train_certified`, which keeps those weights orthogonal.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lipjax.errors import InputError

ORTHOGONAL = "orthogonal_kernel"
"""The name by which the optimiser knows a matrix that it must keep orthogonal."""

_MOVES = ((0, 1), (0, -1), (1, 0), (-1, 0), (0, 0), (0, 0), (0, 0), (0, 0))
_SMOOTHING = 1e-6  # Gives ℓ2 pooling a derivative at zero.


class OrthogonalDense(nn.Module):
    """A dense layer on the last axis, whose kernel has all its singular values equal to 1.

    Attributes:
        features: the number of outputs.
        positional: give each position of an image a bias of its own.
    """

    features: int
    positional: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param(ORTHOGONAL, nn.initializers.orthogonal(), (x.shape[-1], self.features))
        positions = x.shape[1:-1] if self.positional else ()
        return x @ kernel + self.param("bias", nn.initializers.zeros, (*positions, self.features))


class ShiftMix(nn.Module):
    """A norm-preserving spatial layer: roll some channels by one position, then mix them all.

    An eighth of the channels moves in each of the four directions, round the image's edges.
    """

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _require(x, "ShiftMix", channels=len(_MOVES))
        places = np.arange(x.shape[1] * x.shape[2] * len(_MOVES)).reshape(*x.shape[1:3], -1)
        rolled = [np.roll(places[..., i], move, (0, 1)) for i, move in enumerate(_MOVES)]
        # One gather is much faster than slices, rolls and a concatenation.
        moved = lax.gather(
            x.reshape(len(x), places.size, -1),
            np.stack(rolled, -1).reshape(-1, 1).astype(np.int32),
            lax.GatherDimensionNumbers((0, 2), (1,), (1,)),
            (len(x), 1, x.shape[3] // len(_MOVES)),
            mode="promise_in_bounds",
        )
        return OrthogonalDense(self.features)(moved.reshape(x.shape))


class MaxMin(nn.Module):
    """Sort each channel of the first half with its partner in the second (Anil et al. 2019)."""

    def __call__(self, x: Array) -> Array:
        if x.shape[-1] % 2:
            raise InputError(f"MaxMin needs an even number of channels, not {x.shape[-1]}.")
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([jnp.maximum(a, b), jnp.minimum(a, b)], axis=-1)


class HalfAbs(nn.Module):
    """Take the absolute value of every other channel: `MaxMin` up to a rotation, and faster."""

    def __call__(self, x: Array) -> Array:
        return jnp.where(np.arange(x.shape[-1]) % 2 == 0, jnp.abs(x), x)


class SpaceToDepth(nn.Module):
    """Downsample without loss: each `size`×`size` patch becomes the channels of one position."""

    size: int = 2

    def __call__(self, x: Array) -> Array:
        patches = _patches(x, self.size, "SpaceToDepth").swapaxes(2, 3)
        return patches.reshape(*patches.shape[:3], -1)


class L2Pool(nn.Module):
    """Downsample to each patch's length, channel by channel, which keeps the norm."""

    size: int = 2

    def __call__(self, x: Array) -> Array:
        return jnp.sqrt(jnp.square(_patches(x, self.size, "L2Pool")).sum((2, 4)) + _SMOOTHING)


class OrthogonalMLP(nn.Module):
    """Orthogonal layers on the flattened input, then an unconstrained one for the logits.

    Attributes:
        hidden: the widths. Keep them equal or falling.
        classes: the number of logits.
        mean: taken off the input.

    >>> from lipjax.models import initialise
    >>> initialise(OrthogonalMLP(hidden=(16, 16), classes=3), input_shape=(20,))
    Network(OrthogonalMLP, input_shape=(20,), 659 parameters)
    """

    hidden: Sequence[int] = (256,) * 4
    classes: int = 10
    mean: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1) - self.mean if self.mean else x.reshape(len(x), -1)
        for width in self.hidden:
            x = HalfAbs()(OrthogonalDense(width)(x))
        return nn.Dense(self.classes)(x)


class OrthogonalCNN(nn.Module):
    """Stages of `ShiftMix` layers on patches, then ℓ2 pooling and an `OrthogonalMLP`.

    Attributes:
        stages: for each stage, (patch size, channels, number of `ShiftMix` layers). A stage
            starts with `SpaceToDepth` and an `OrthogonalDense`. Channels are a multiple of 8.
        pool: the side of the ℓ2 pooling's patches after the last stage; 1 for none.
        hidden: the widths of the dense layers.
        classes: the number of logits.
        mean: taken off the input, whose channels come last.

    >>> from lipjax.models import initialise
    >>> initialise(OrthogonalCNN(((4, 16, 1),), pool=2, hidden=(8,)), input_shape=(8, 8, 1))
    Network(OrthogonalCNN, input_shape=(8, 8, 1), 818 parameters)
    """

    stages: Sequence[Sequence[int]] = ((4, 128, 3), (2, 256, 1))
    pool: int = 1
    hidden: Sequence[int] = (256, 256)
    classes: int = 10
    mean: float = 0.5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x - self.mean
        for number, (patch, channels, depth) in enumerate(self.stages):
            x = OrthogonalDense(channels, positional=number == 0)(SpaceToDepth(patch)(x))
            x = HalfAbs()(x)
            for _ in range(depth):
                x = HalfAbs()(ShiftMix(channels)(x))
        x = L2Pool(self.pool)(x) if self.pool > 1 else x
        return OrthogonalMLP(self.hidden, self.classes)(x)


def _patches(x: Array, size: int, layer: str) -> Array:
    _require(x, layer, side=size)
    return x.reshape(len(x), x.shape[1] // size, size, x.shape[2] // size, size, -1)


def _require(x: Array, layer: str, side: int = 1, channels: int = 1) -> None:
    if x.ndim != 4 or x.shape[1] % side or x.shape[2] % side or x.shape[3] % channels:
        raise InputError(
            f"{layer} takes images of shape (height, width, channels), with sides divisible by "
            f"{side} and channels by {channels}, not {x.shape[1:]}. Change the sizes or pad."
        )
