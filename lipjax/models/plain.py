"""The feed-forward and convolutional networks of the ensembles paper, from stock Flax layers."""

from collections.abc import Callable, Sequence

import flax.linen as nn
from jax import Array

from lipjax.errors import InputError


class MLP(nn.Module):
    """Dense layers on the flattened input: one per width in `hidden`, then the logits.

    With no hidden width it is a linear classifier.

    >>> from lipjax.models import initialise
    >>> initialise(MLP(hidden=(32, 16), classes=10), input_shape=(28, 28, 1))
    Network(MLP, input_shape=(28, 28, 1), 25,818 parameters)
    """

    hidden: Sequence[int] = ()
    classes: int = 10
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.classes)(x)


class CNN(nn.Module):
    """Convolutions, each with 2×2 max-pooling and a ReLU, then dense layers as in `MLP`.

    The input, channels last, is first standardised to `(x - mean) / std`.

    >>> from lipjax.models import initialise
    >>> initialise(CNN(channels=(8, 16), hidden=(32,)), input_shape=(28, 28, 1))
    Network(CNN, input_shape=(28, 28, 1), 26,698 parameters)
    """

    channels: Sequence[int] = (32, 64)
    hidden: Sequence[int] = ()
    classes: int = 10
    kernel_size: int = 3
    padding: str = "SAME"
    mean: float = 0.0
    std: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[1:]
        if x.ndim != 4:
            raise InputError(
                f"A CNN takes images of shape (height, width, channels), not {shape}. "
                "Pass x[..., None] for grey images."
            )
        if (self.mean, self.std) != (0, 1):
            x = (x - self.mean) / self.std
        for width in self.channels:
            x = nn.Conv(width, (self.kernel_size,) * 2, padding=self.padding)(x)
            if min(x.shape[1:3]) < 2:
                raise InputError(
                    f"Images of shape {shape} are too small for {len(self.channels)} "
                    "convolutions with pooling. Use fewer, or smaller kernels."
                )
            # Pooling commutes with the ReLU, and leaves it a quarter of the work.
            x = nn.relu(nn.max_pool(x, (2, 2), strides=(2, 2)))
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.classes)(x)
